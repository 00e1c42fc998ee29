"""QQQ's product: checks, launches, and the operators that autograd and compilers see."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _devices, _native, _qqq_plan
from ._launch import LIBRARY, TYPES, all_cuts, check_input, check_rows, expanded_shape, product_shape, stream_of
from ._layout import CHUNK

_FINISHING = 0, 0, 0, 0, 0


def _widened(items: torch.Tensor, form: Sequence[int]) -> torch.Tensor:
    """int8 `[out, whole chunks]`."""
    matrix = items.new_empty((form[1], items.shape[1] * CHUNK), dtype=torch.int8)
    _native.qqq_widen(items.data_ptr(), form, matrix.data_ptr(), stream_of(items.device))
    return matrix


def _expanded(items: torch.Tensor, scales: torch.Tensor, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    _devices.gpu(items.device)
    with torch.cuda.device(items.device):
        matrix = items.new_empty((form[1], form[0]), dtype=dtype)
        return torch.mul(_widened(items, form)[:, : form[0]], scales[:, None], out=matrix)


def _aligned_rows(x: torch.Tensor, inputs: int) -> tuple[torch.Tensor, int]:
    """Gives x or a copy, and the stride of its rows."""
    stride, step = inputs, 1
    if not x.is_contiguous():
        x = x.reshape(-1, inputs)
        stride, step = x.stride()
    if step != 1 or (x.data_ptr() | stride * x.itemsize) % 16:
        return x.clone(memory_format=torch.contiguous_format), inputs
    return x, stride


def product(
    x: torch.Tensor,
    items: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    form: Sequence[int],
    cuts: Sequence[int] = (),
    choices: torch.Tensor | None = None,
) -> torch.Tensor:
    """With `cuts`, the memory of the result holds each part after the last. With `choices`, the weight is a stack."""
    device, inputs, outputs = x.device, form[0], form[1]
    check_input(x, items, inputs)
    gpu, total, kind = _devices.gpu(device), x.numel() // inputs, TYPES[x.dtype]
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return product(x, items, scales, bias, form, cuts, choices)
    groups, rows = (None, total) if choices is None else x.shape[:2]
    check_rows(groups, rows)
    y, stream = x.new_empty((*x.shape[:-1], outputs)), stream_of(device)
    if not total:
        return y
    x, stride = _aligned_rows(x, inputs)
    if choices is None:
        plan, grouping = _qqq_plan.plan(rows, inputs, outputs, form[2], kind != 2, gpu), (0, 1, 1, 0)
    else:
        plan, choices = _qqq_plan.grouped(len(y), rows, inputs, outputs, form[2], gpu), choices.contiguous()
        grouping = choices.data_ptr(), len(y), len(items), rows * stride
    source = x.data_ptr(), stride, 0
    if plan is None or plan.rows != _qqq_plan.ROUNDS_ITSELF:
        width = items.shape[-3] * CHUNK
        rounded = x.new_empty((total * (width + 4),), dtype=torch.int8)  # the rows, and then their scales
        source = rounded.data_ptr(), width, rounded.data_ptr() + total * width
        how = _qqq_plan.rounding(total, inputs, plan is not None and not plan.outputs)
        _native.round_rows(x.data_ptr(), stride, kind, total, inputs, source[0], source[2], how, stream)
        if plan is None:
            sums = torch._int_mm(rounded[: total * width].view(total, width), _widened(items, form).T)
            source = sums.data_ptr(), outputs, source[2]
    weight = items.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr(), form
    _native.qqq_product(
        *weight, *source, rows, kind, y.data_ptr(), plan or _FINISHING, stream, all_cuts(cuts, outputs), grouping
    )
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.items, ctx.scales, _, ctx.form, cuts, choices = inputs
    if cuts or choices is not None:
        raise RuntimeError("a product in several parts passes no gradients; trace matmul_many with them enabled")


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Straight through the rounding of x."""
    matrix = torch.ops.quant_machete.qqq_dequantize(ctx.items, ctx.scales, ctx.form, gradient.dtype)
    return gradient @ matrix, *[None] * (len(ctx.needs_input_grad) - 1)


LIBRARY.define(
    "qqq_matmul(Tensor x, Tensor items, Tensor scales, Tensor? bias, int[] form, int[] cuts=[], Tensor? choices=None)"
    " -> Tensor"
)
LIBRARY.define("qqq_dequantize(Tensor items, Tensor scales, int[] form, ScalarType dtype) -> Tensor")
LIBRARY.impl("qqq_matmul", product, "CompositeExplicitAutograd")
LIBRARY.impl("qqq_dequantize", _expanded, "CompositeExplicitAutograd")
torch.library.register_fake("quant_machete::qqq_matmul", product_shape)
torch.library.register_fake("quant_machete::qqq_dequantize", expanded_shape)
torch.library.register_autograd("quant_machete::qqq_matmul", _gradient, setup_context=_remember)
