"""ParoQuant's rotation: checks, the launch, and the operator that autograd and compilers see."""

import functools
from typing import Any, NamedTuple

import torch

from . import _devices, _native
from ._launch import LIBRARY, TYPES, check_input, check_rows, stream_of
from ._plan import count


class Rotating(NamedTuple):
    """As native/api.h describes it."""

    rows_at_once: int
    warps: int
    down: int


@functools.lru_cache(4096)
def plan(rows: int, tables: int, is_back: bool, multiprocessors: int) -> Rotating:
    """`tables` counts the chunks of all groups and parts. A warp's rows share each round's reading of its table."""
    if rows <= 4 and not is_back:
        return Rotating(1, rows, 1)
    at_once = 0 if is_back else 4 if rows * tables <= 64 * multiprocessors else 8
    turns = count(rows, 4 * max(at_once, 1))
    each = count(turns, max(8 * multiprocessors // tables, 1))
    return Rotating(at_once, 4, count(turns, each))


def rotate(
    x: torch.Tensor,
    tables: torch.Tensor,
    inputs: int,
    outputs: int,
    choices: torch.Tensor | None = None,
    is_back: bool = False,
) -> torch.Tensor:
    """One table gives `[..., outputs]`. A stack `[experts, parts, ...]` gives `[parts, ..., outputs]`."""
    device, y = x.device, _rotated_shape(x, tables, inputs, outputs)
    gpu = _devices.gpu(device)
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return rotate(x, tables, inputs, outputs, choices, is_back)
    *stack, chunks, records, _ = tables.shape
    experts, parts = stack or (1, 1)
    groups, rows = (1, x.numel() // inputs) if choices is None else x.shape[:2]
    check_rows(None if choices is None else groups, rows)
    if not groups * rows:
        return y
    group_stride, stride = rows * inputs, inputs
    if not x.is_contiguous():
        x = (x if x.stride(-1) == 1 else x.contiguous()).reshape(groups, rows, inputs)
        group_stride, stride, _ = x.stride()
    choices = None if choices is None else choices.contiguous()
    _native.rotate(
        tables.data_ptr(),
        x.data_ptr(),
        stride,
        group_stride,
        y.data_ptr(),
        0 if choices is None else choices.data_ptr(),
        (inputs, outputs, records - 1, experts, parts, groups, rows),
        TYPES[x.dtype],
        plan(rows, chunks * groups * parts, is_back, gpu.multiprocessors),
        stream_of(device),
    )
    return y


def _rotated_shape(x: torch.Tensor, tables: torch.Tensor, inputs: int, outputs: int, *_: Any) -> torch.Tensor:
    check_input(x, tables, inputs)
    return x.new_empty((*tables.shape[1:-3], *x.shape[:-1], outputs))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.table, ctx.inputs, ctx.outputs, _, ctx.is_back = inputs
    if ctx.table.ndim > 3:
        raise RuntimeError("a product in several parts passes no gradients; trace matmul_many with them enabled")


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    back = torch.ops.quant_machete.rotate(gradient, ctx.table, ctx.outputs, ctx.inputs, None, not ctx.is_back)
    return back, *[None] * (len(ctx.needs_input_grad) - 1)


LIBRARY.define(
    "rotate(Tensor x, Tensor tables, int inputs, int outputs, Tensor? choices=None, bool is_back=False) -> Tensor"
)
LIBRARY.impl("rotate", rotate, "CompositeExplicitAutograd")
torch.library.register_fake("quant_machete::rotate", _rotated_shape)
torch.library.register_autograd("quant_machete::rotate", _gradient, setup_context=_remember)
