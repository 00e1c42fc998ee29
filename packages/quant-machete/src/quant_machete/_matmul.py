"""The product and the expansion: checks, launches, and the operators that autograd and compilers see."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _devices, _native, _plan
from ._layout import CHUNK
from ._weight import Weight

_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_MOST_ROWS = 1 << 30


def _stream(device: torch.device) -> int:
    # The public route builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


def _check(x: torch.Tensor, items: torch.Tensor, form: Sequence[int]) -> None:
    if x.dtype not in _TYPES:
        raise ValueError(f"the input is {x.dtype}; it must be float16, bfloat16 or float32")
    if x.ndim == 0 or x.shape[-1] != form[0]:
        raise ValueError(f"the input has shape {list(x.shape)}; its last dimension must be {form[0]}")
    if x.device != items.device:
        raise ValueError(f"the input is on {x.device}, but the weight is on {items.device}")


def _expanded(items: torch.Tensor, order: torch.Tensor | None, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    _devices.gpu(items.device)
    matrix = items.new_empty((form[1], items.shape[1] * CHUNK), dtype=dtype)
    with torch.cuda.device(items.device):
        _native.dequantize(items.data_ptr(), form, matrix.data_ptr(), _TYPES[dtype], _stream(items.device))
    return (matrix[:, : form[0]] if order is None else matrix[:, order.argsort()]).contiguous()


def _product(
    x: torch.Tensor, items: torch.Tensor, order: torch.Tensor | None, bias: torch.Tensor | None, form: Sequence[int]
) -> torch.Tensor:
    _check(x, items, form)
    device, inputs, outputs = x.device, form[0], form[1]
    gpu, rows = _devices.gpu(device), x.numel() // inputs
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return _product(x, items, order, bias, form)
    if not 0 < rows <= _MOST_ROWS:
        if rows:
            raise ValueError(f"the input has {rows} rows, and the limit is {_MOST_ROWS}")
        return x.new_empty((*x.shape[:-1], outputs))
    plan = _plan.plan(rows, inputs, outputs, items.shape[3], gpu)
    if plan is None or x.dtype is torch.float32:
        with torch.autocast("cuda", enabled=False):
            return torch.nn.functional.linear(
                x, _expanded(items, order, form, x.dtype), None if bias is None else bias.to(x.dtype)
            )
    y, stream = x.new_empty((*x.shape[:-1], outputs)), _stream(device)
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
    _native.product(
        *weight, address, stride, order_address, rows, width, x.dtype is torch.bfloat16, y.data_ptr(), plan, stream
    )
    return y


_LIBRARY = torch.library.Library("quant_machete", "DEF")
_LIBRARY.define("matmul(Tensor x, Tensor items, Tensor? order, Tensor? bias, int[] form) -> Tensor")
_LIBRARY.define("dequantize(Tensor items, Tensor? order, int[] form, ScalarType dtype) -> Tensor")
_LIBRARY.impl("matmul", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("dequantize", _expanded, "CompositeExplicitAutograd")


def _product_shape(x: torch.Tensor, items: torch.Tensor, order: Any, bias: Any, form: Sequence[int]) -> torch.Tensor:
    _check(x, items, form)
    return x.new_empty((*x.shape[:-1], form[1]))


def _expanded_shape(items: torch.Tensor, order: Any, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return items.new_empty((form[1], form[0]), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.items, ctx.order, _, ctx.form = inputs


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None, None]:
    matrix = torch.ops.quant_machete.dequantize(ctx.items, ctx.order, ctx.form, gradient.dtype)
    return gradient @ matrix, None, None, None, None


torch.library.register_fake("quant_machete::matmul", _product_shape)
torch.library.register_fake("quant_machete::dequantize", _expanded_shape)
torch.library.register_autograd("quant_machete::matmul", _gradient, setup_context=_remember)


def matmul(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """`x @ W + bias` for `x` of shape `[..., in]`, with float32 sums and in `x`'s dtype."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or (x.requires_grad and torch.is_grad_enabled()):
        return torch.ops.quant_machete.matmul(x, weight.items, weight.order, weight.bias, weight.form)
    return _product(x, weight.items, weight.order, weight.bias, weight.form)  # the dispatcher costs as much again


def dequantize(weight: Weight, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """The weight as `[out, in]`, like `torch.nn.Linear`'s. It is exact in float32."""
    if dtype not in _TYPES:
        raise ValueError(f"dtype is {dtype}; it must be float16, bfloat16 or float32")
    return torch.ops.quant_machete.dequantize(weight.items, weight.order, weight.form, dtype)
