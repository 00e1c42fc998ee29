"""The weight-only product and the expansion: checks, launches, and the operators that autograd and compilers see."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _devices, _native, _plan
from ._launch import (
    LIBRARY,
    MOST_ROWS,
    TYPES,
    all_cuts,
    check_input,
    check_rows,
    expanded_shape,
    product_shape,
    stream_of,
)
from ._layout import CHUNK


def _expanded(items: torch.Tensor, order: torch.Tensor | None, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    _devices.gpu(items.device)
    matrix = items.new_empty((form[1], items.shape[1] * CHUNK), dtype=dtype)
    with torch.cuda.device(items.device):
        _native.dequantize(items.data_ptr(), form, matrix.data_ptr(), TYPES[dtype], stream_of(items.device))
    return (matrix[:, : form[0]] if order is None else matrix[:, order.argsort()]).contiguous()


def product(
    x: torch.Tensor,
    items: torch.Tensor,
    order: torch.Tensor | None,
    bias: torch.Tensor | None,
    form: Sequence[int],
    cuts: Sequence[int] = (),
    is_rotated: bool = False,
) -> torch.Tensor:
    """With `cuts`, the memory of the result holds each part of the outputs after the last."""
    check_input(x, items, form[0])
    device, inputs, outputs = x.device, form[0], form[1]
    gpu, rows = _devices.gpu(device), x.numel() // inputs
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return product(x, items, order, bias, form, cuts, is_rotated)
    if not 0 < rows <= MOST_ROWS:
        check_rows(None, rows)
        return x.new_empty((*x.shape[:-1], outputs))
    plan = (_plan.behind_rotation if is_rotated else _plan.plan)(rows, inputs, outputs, items.shape[3], gpu)
    if plan is None or x.dtype is torch.float32:
        with torch.autocast("cuda", enabled=False):
            matrix = _expanded(items, order, form, x.dtype)
            y = torch.nn.functional.linear(x, matrix, None if bias is None else bias.to(x.dtype))
        return torch.cat([part.flatten() for part in y.tensor_split(list(cuts), -1)]).view_as(y) if cuts else y
    y, stream = x.new_empty((*x.shape[:-1], outputs)), stream_of(device)
    width, stride, step = inputs, inputs, 1
    if not x.is_contiguous():
        x = x.reshape(rows, inputs)
        stride, step = x.stride()
    address, order_address = x.data_ptr(), 0 if order is None else order.data_ptr()
    unaligned = step != 1 or stride < inputs or (address | 2 * stride | 2 * inputs) % 16
    if unaligned or (order_address and not _plan.gathers_itself(plan, rows, inputs, gpu)):
        width = -(-inputs // 8) * 8
        gathered = x.new_empty((rows, width))
        how = _plan.gathering(plan, rows, inputs, not unaligned)
        _native.gather(address, stride, step, order_address, inputs, gathered.data_ptr(), rows, width, how, stream)
        address, stride, order_address = gathered.data_ptr(), width, 0
    weight = items.data_ptr(), 0 if bias is None else bias.data_ptr(), form
    source = address, stride, order_address, rows, width
    _native.product(
        *weight, *source, x.dtype is torch.bfloat16, y.data_ptr(), plan, stream, all_cuts(cuts, outputs), (0, 1, 1, 0)
    )
    return y


def grouped(
    x: torch.Tensor,
    choices: torch.Tensor,
    items: torch.Tensor,
    bias: torch.Tensor | None,
    form: Sequence[int],
    cuts: Sequence[int],
) -> torch.Tensor:
    check_input(x, items, form[0])
    (groups, rows, inputs), outputs = x.shape, form[1]
    check_rows(groups, rows)
    y, choices = x.new_empty((groups, rows, outputs)), choices.contiguous()
    if not y.numel():
        return y
    plan = _plan.grouped(groups, rows, inputs, outputs, items.shape[4], _devices.gpu(x.device))
    if inputs % 8:
        x = torch.nn.functional.pad(x, (0, -inputs % 8))
    is_shared = not plan.outputs and x.stride(0) == 0 and x[0].is_contiguous()
    if not (is_shared or x.is_contiguous()) or x.data_ptr() % 16:
        x, is_shared = x.clone(memory_format=torch.contiguous_format), False
    width, weight = x.shape[2], (items.data_ptr(), 0 if bias is None else bias.data_ptr(), form)
    source = x.data_ptr(), width, 0, rows, width
    grouping = choices.data_ptr(), groups, len(items), 0 if is_shared else rows * width
    with torch.cuda.device(x.device):
        _native.product(
            *weight,
            *source,
            x.dtype is torch.bfloat16,
            y.data_ptr(),
            plan,
            stream_of(x.device),
            all_cuts(cuts, outputs),
            grouping,
        )
    return y


LIBRARY.define(
    "matmul(Tensor x, Tensor items, Tensor? order, Tensor? bias, int[] form, int[] cuts=[], bool is_rotated=False)"
    " -> Tensor"
)
LIBRARY.define("grouped(Tensor x, Tensor choices, Tensor items, Tensor? bias, int[] form, int[] cuts) -> Tensor")
LIBRARY.define("dequantize(Tensor items, Tensor? order, int[] form, ScalarType dtype) -> Tensor")
LIBRARY.impl("matmul", product, "CompositeExplicitAutograd")
LIBRARY.impl("grouped", grouped, "CompositeExplicitAutograd")
LIBRARY.impl("dequantize", _expanded, "CompositeExplicitAutograd")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.items, ctx.order, _, ctx.form, *more = inputs
    if any(more[:1]):
        raise RuntimeError("a product in several parts passes no gradients; trace matmul_many with them enabled")


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    matrix = torch.ops.quant_machete.dequantize(ctx.items, ctx.order, ctx.form, gradient.dtype)
    return gradient @ matrix, *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_fake("quant_machete::matmul", product_shape)
torch.library.register_fake(
    "quant_machete::grouped", lambda x, _, items, bias, form, cuts: product_shape(x, items, None, bias, form)
)
torch.library.register_fake("quant_machete::dequantize", expanded_shape)
torch.library.register_autograd("quant_machete::matmul", _gradient, setup_context=_remember)
