"""The product and the expansion: checks, launches, and the operators that autograd and compilers see."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _devices, _native, _plan
from ._bundle import MOST_PARTS, Bundle
from ._layout import CHUNK
from ._weight import Weight

_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
_MOST_ROWS = 1 << 30
_MOST_GROUPS = 65535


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
    x: torch.Tensor,
    items: torch.Tensor,
    order: torch.Tensor | None,
    bias: torch.Tensor | None,
    form: Sequence[int],
    cuts: Sequence[int] = (),
) -> torch.Tensor:
    """With `cuts`, the memory of the result holds each part of the outputs after the last."""
    _check(x, items, form)
    device, inputs, outputs = x.device, form[0], form[1]
    gpu, rows = _devices.gpu(device), x.numel() // inputs
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return _product(x, items, order, bias, form, cuts)
    if not 0 < rows <= _MOST_ROWS:
        if rows:
            raise ValueError(f"the input has {rows} rows, and the limit is {_MOST_ROWS}")
        return x.new_empty((*x.shape[:-1], outputs))
    plan = _plan.plan(rows, inputs, outputs, items.shape[3], gpu)
    if plan is None or x.dtype is torch.float32:
        with torch.autocast("cuda", enabled=False):
            matrix = _expanded(items, order, form, x.dtype)
            y = torch.nn.functional.linear(x, matrix, None if bias is None else bias.to(x.dtype))
        return torch.cat([part.flatten() for part in y.tensor_split(list(cuts), -1)]).view_as(y) if cuts else y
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
    source = address, stride, order_address, rows, width
    _native.product(
        *weight, *source, x.dtype is torch.bfloat16, y.data_ptr(), plan, stream, _all_cuts(cuts, outputs), (0, 1, 1, 0)
    )
    return y


def _all_cuts(cuts: Sequence[int], outputs: int) -> tuple[int, ...]:
    return (*cuts, outputs, outputs, outputs)[: MOST_PARTS - 1]


def _grouped(
    x: torch.Tensor,
    choices: torch.Tensor,
    items: torch.Tensor,
    bias: torch.Tensor | None,
    form: Sequence[int],
    cuts: Sequence[int],
) -> torch.Tensor:
    _check(x, items, form)
    (groups, rows, inputs), outputs = x.shape, form[1]
    if groups > _MOST_GROUPS or rows > _MOST_GROUPS or groups * rows > _MOST_ROWS:
        raise ValueError(
            f"the input has {groups} groups of {rows} rows, "
            f"and the limit is {_MOST_GROUPS} of either and {_MOST_ROWS} in all"
        )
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
            _stream(x.device),
            _all_cuts(cuts, outputs),
            grouping,
        )
    return y


_LIBRARY = torch.library.Library("quant_machete", "DEF")
_LIBRARY.define("matmul(Tensor x, Tensor items, Tensor? order, Tensor? bias, int[] form, int[] cuts=[]) -> Tensor")
_LIBRARY.define("grouped(Tensor x, Tensor choices, Tensor items, Tensor? bias, int[] form, int[] cuts) -> Tensor")
_LIBRARY.define("dequantize(Tensor items, Tensor? order, int[] form, ScalarType dtype) -> Tensor")
_LIBRARY.impl("matmul", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("grouped", _grouped, "CompositeExplicitAutograd")
_LIBRARY.impl("dequantize", _expanded, "CompositeExplicitAutograd")


def _product_shape(
    x: torch.Tensor, items: torch.Tensor, order: Any, bias: Any, form: Sequence[int], cuts: Any = ()
) -> torch.Tensor:
    _check(x, items, form)
    return x.new_empty((*x.shape[:-1], form[1]))


def _expanded_shape(items: torch.Tensor, order: Any, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return items.new_empty((form[1], form[0]), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.items, ctx.order, _, ctx.form, *cuts = inputs
    if any(cuts):
        raise RuntimeError("a product in several parts passes no gradients; trace matmul_many with them enabled")


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    matrix = torch.ops.quant_machete.dequantize(ctx.items, ctx.order, ctx.form, gradient.dtype)
    return gradient @ matrix, *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_fake("quant_machete::matmul", _product_shape)
torch.library.register_fake(
    "quant_machete::grouped", lambda x, _, items, bias, form, cuts: _product_shape(x, items, None, bias, form)
)
torch.library.register_fake("quant_machete::dequantize", _expanded_shape)
torch.library.register_autograd("quant_machete::matmul", _gradient, setup_context=_remember)


def _is_traced(x: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or type(x) is not torch.Tensor


def _needs_gradient(x: torch.Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _parts(y: torch.Tensor, widths: Sequence[int]) -> list[torch.Tensor]:
    rows = y.numel() // y.shape[-1]
    parts = y.view(-1).unsafe_split_with_sizes([rows * width for width in widths])  # each may be changed in place
    return [part.view(*y.shape[:-1], width) for part, width in zip(parts, widths, strict=True)]


def matmul(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """`x @ W + bias` for `x` of shape `[..., in]`, with float32 sums and in `x`'s dtype."""
    if _is_traced(x) or _needs_gradient(x):
        return torch.ops.quant_machete.matmul(x, weight.items, weight.order, weight.bias, weight.form)
    return _product(x, weight.items, weight.order, weight.bias, weight.form)  # the dispatcher costs as much again


def matmul_many(x: torch.Tensor, bundle: Bundle) -> list[torch.Tensor]:
    """`matmul` with each weight of a bundle of one expert, in one launch."""
    if len(bundle.weights) != 1:
        raise ValueError(f"the bundle has {len(bundle.weights)} experts; choose among them with matmul_grouped")
    if _needs_gradient(x):
        return [matmul(x, weight) for weight in bundle.weights[0]]
    product = torch.ops.quant_machete.matmul if _is_traced(x) else _product
    return _parts(product(x, *bundle.first, bundle.form, bundle.cuts), bundle.widths)


def matmul_grouped(x: torch.Tensor, bundle: Bundle, choices: torch.Tensor) -> list[torch.Tensor]:
    """For 16-bit `x [groups, rows, in]`, `matmul` of each group with the weights of the expert that it chooses.

    `choices` is int64 `[groups]`, and the host never reads it. One that is no expert gives zeros. It
    passes no gradients.
    """
    if x.ndim != 3 or x.dtype not in (torch.float16, torch.bfloat16) or _needs_gradient(x):
        raise ValueError(
            f"the input is {x.dtype} {list(x.shape)}; "
            "it must be float16 or bfloat16 [groups, rows, in], and need no gradient"
        )
    if (choices.dtype, choices.shape, choices.device) != (torch.int64, x.shape[:1], x.device):
        raise ValueError(
            f"choices is {choices.dtype} {list(choices.shape)} on {choices.device}; "
            f"it must be int64 [{len(x)}] on {x.device}"
        )
    if bundle.order is not None:
        _check(x, bundle.items, bundle.form)
        x = x.gather(2, bundle.order[choices.clamp(0, len(bundle.order) - 1), None].long().expand_as(x))
    product = torch.ops.quant_machete.grouped if _is_traced(x) else _grouped
    return _parts(product(x, choices, bundle.items, bundle.bias, bundle.form, bundle.cuts), bundle.widths)


def dequantize(weight: Weight, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """The weight as `[out, in]`, like `torch.nn.Linear`'s. It is exact in float32."""
    if dtype not in _TYPES:
        raise ValueError(f"dtype is {dtype}; it must be float16, bfloat16 or float32")
    return torch.ops.quant_machete.dequantize(weight.items, weight.order, weight.form, dtype)
