"""The product: its checks, its launch, and the operator that autograd and compilers see."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import _devices, _layout, _operators
from ._config import Config

Tensors = Sequence[torch.Tensor | None]
NAMES = ("qweight", "scales", "zeros", "bias")


@functools.cache
def _described(name: str) -> tuple[Config, torch.dtype, torch.dtype, list[tuple[tuple[int, ...], torch.dtype] | None]]:
    config = Config.from_name(name)
    return config, getattr(torch, config.A_dtype), config.output_type, list(map(config.tensors().get, NAMES))


def _check(name: str, x: torch.Tensor, tensors: Tensors) -> None:
    config, dtype, _, forms = _described(name)
    if x.dtype != dtype or x.ndim == 0 or x.shape[-1] != config.in_features:
        raise ValueError(f"the input is {x.dtype} {list(x.shape)}; it must be {dtype} [..., {config.in_features}]")
    device = x.device
    for label, tensor, form in zip(NAMES, tensors, forms, strict=True):
        if tensor is None and form is None:
            continue
        if tensor is None or (tensor.shape, tensor.dtype) != form:
            found = None if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"{label} is {found}; it must be {form and f'{form[1]} {list(form[0])}'}")
        if tensor.device != device:
            raise ValueError(f"the input is on {device}, but {label} is on {tensor.device}")


def check_output(output: torch.Tensor, x: torch.Tensor, width: int, dtype: torch.dtype) -> None:
    shape = (*x.shape[:-1], width)
    if (output.shape, output.dtype, output.device) != (shape, dtype, x.device):
        raise ValueError(
            f"output is {output.dtype} {list(output.shape)} on {output.device}; "
            f"it must be {dtype} {list(shape)} on {x.device}"
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() & 15


def _product(
    x: torch.Tensor, name: str, tensors: Tensors, buckets: Sequence[int], tune: bool, output: torch.Tensor | None = None
) -> torch.Tensor:
    _check(name, x, tensors)
    (config, _, dtype, _), device = _described(name), x.device
    y = output
    if y is not None:
        check_output(y, x, config.out_features, dtype)
    operator = _operators.loaded(config, device, buckets, tune)
    if y is None or not _is_plain(y) or y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        y = x.new_empty((*x.shape[:-1], config.out_features), dtype=dtype)
    held = [t if t is None or _is_plain(t) else t.clone(memory_format=torch.contiguous_format) for t in (x, *tensors)]
    addresses, rows = [0 if t is None else t.data_ptr() for t in (*held, y)], x.numel() // config.in_features
    operator.kernel(rows).launch(addresses, rows, _devices.stream(device))
    return y if output is None or output is y else output.copy_(y)


def _flat_product(x: torch.Tensor, name: str, *rest: Any) -> torch.Tensor:
    return _product(x, name, rest[:4], *rest[4:])


def _shape(x: torch.Tensor, name: str, *rest: Any) -> torch.Tensor:
    _check(name, x, rest[:4])
    config, _, dtype, _ = _described(name)
    return x.new_empty((*x.shape[:-1], config.out_features), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.name = inputs[1]
    ctx.save_for_backward(*inputs[2:5])


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    config, dtype, _, _ = _described(ctx.name)
    matrix = _layout.dequantize(config, *ctx.saved_tensors)
    return gradient.to(dtype) @ matrix.to(dtype), *[None] * (len(ctx.needs_input_grad) - 1)


_LIBRARY = torch.library.Library("quant_bitblas_bridge", "DEF")
_LIBRARY.define(
    "matmul(Tensor x, str name, Tensor qweight, Tensor? scales, Tensor? zeros, Tensor? bias, int[] buckets, bool tune)"
    " -> Tensor"
)
_LIBRARY.impl("matmul", _flat_product, "CompositeExplicitAutograd")
torch.library.register_fake("quant_bitblas_bridge::matmul", _shape)
torch.library.register_autograd("quant_bitblas_bridge::matmul", _gradient, setup_context=_remember)


def product(
    x: torch.Tensor,
    config: Config,
    tensors: Tensors,
    output: torch.Tensor | None,
    buckets: Sequence[int] = (),
    tune: bool = False,
) -> torch.Tensor:
    """With `buckets`, an operator that is not at hand is generated."""
    if not (
        torch.compiler.is_compiling() or type(x) is not torch.Tensor or (x.requires_grad and torch.is_grad_enabled())
    ):
        return _product(x, config.name, tensors, buckets, tune, output)  # the dispatcher costs as much again
    if output is not None:
        check_output(output, x, config.out_features, config.output_type)
    y = torch.ops.quant_bitblas_bridge.matmul(x, config.name, *tensors, list(buckets), tune)
    return y if output is None else output.copy_(y)


def matmul(
    A: torch.Tensor,
    config: Config,
    qweight: torch.Tensor,
    scales: torch.Tensor | None = None,
    zeros: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output: torch.Tensor | None = None,
) -> torch.Tensor:
    """`A @ W.T + bias` for any `[..., in]`, on the current stream of the tensors' GPU. The operator must be at hand."""
    return product(A, config, (qweight, scales, zeros, bias), output)
