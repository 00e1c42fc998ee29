"""The public products, for every kind of weight. Eager calls pass the dispatcher by, which costs as much again."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _matmul, _qqq_matmul, _rotate
from ._bundle import AnyWeight, Bundle
from ._launch import TYPES, check_input, is_traced, needs_gradient
from ._paro_weight import ParoWeight
from ._qqq_weight import QqqWeight
from ._weight import Weight


def _parts(y: torch.Tensor, widths: Sequence[int]) -> list[torch.Tensor]:
    rows = y.numel() // y.shape[-1]
    parts = y.view(-1).unsafe_split_with_sizes([rows * width for width in widths])  # each may be changed in place
    return [part.view(*y.shape[:-1], width) for part, width in zip(parts, widths, strict=True)]


def matmul(x: torch.Tensor, weight: AnyWeight) -> torch.Tensor:
    """`x @ W + bias` for `x` of shape `[..., in]`, with 32-bit sums and in `x`'s dtype."""
    is_seen = is_traced(x) or needs_gradient(x)
    run: Any
    if isinstance(weight, QqqWeight):
        run = torch.ops.quant_machete.qqq_matmul if is_seen else _qqq_matmul.product
        return run(x, weight.items, weight.channel_scales, weight.bias, weight.form)
    is_rotated = isinstance(weight, ParoWeight)
    if isinstance(weight, ParoWeight):
        run = torch.ops.quant_machete.rotate if is_seen else _rotate.rotate
        x, weight = run(x, weight.table, weight.in_features, weight.inner.in_features), weight.inner
    run = torch.ops.quant_machete.matmul if is_seen else _matmul.product
    return run(x, weight.items, weight.order, weight.bias, weight.form, (), is_rotated)


def _rotated(x: torch.Tensor, bundle: Bundle, choices: torch.Tensor | None) -> list[tuple[torch.Tensor, Bundle]]:
    """Each inner bundle, with its input."""
    run = torch.ops.quant_machete.rotate if is_traced(x) else _rotate.rotate
    inputs = run(x, bundle.tables, bundle.in_features, bundle.inner[0].in_features, choices)
    return [(inputs[part], inner) for part, inner in enumerate(bundle.inner)]


def _joined(x: torch.Tensor, bundle: Bundle, is_rotated: bool) -> list[torch.Tensor]:
    run: Any
    if bundle.kind is QqqWeight:
        run = torch.ops.quant_machete.qqq_matmul if is_traced(x) else _qqq_matmul.product
        return _parts(run(x, *bundle.first, bundle.form, bundle.cuts), bundle.widths)
    run = torch.ops.quant_machete.matmul if is_traced(x) else _matmul.product
    return _parts(run(x, *bundle.first, bundle.form, bundle.cuts, is_rotated), bundle.widths)


def matmul_many(x: torch.Tensor, bundle: Bundle) -> list[torch.Tensor]:
    """`matmul` with each weight of a bundle of one expert, in one launch."""
    if len(bundle.weights) != 1:
        raise ValueError(f"the bundle has {len(bundle.weights)} experts; choose among them with matmul_grouped")
    if needs_gradient(x):
        return [matmul(x, weight) for weight in bundle.weights[0]]
    if bundle.kind is ParoWeight:
        return [y for own, inner in _rotated(x, bundle, None) for y in _joined(own, inner, True)]
    return _joined(x, bundle, False)


def matmul_grouped(x: torch.Tensor, bundle: Bundle, choices: torch.Tensor) -> list[torch.Tensor]:
    """For 16-bit `x [groups, rows, in]`, `matmul` of each group with the weights of the expert that it chooses.

    `choices` is int64 `[groups]`, and the host never reads it. One that is no expert gives zeros. It
    passes no gradients.
    """
    if x.ndim != 3 or x.dtype not in (torch.float16, torch.bfloat16) or needs_gradient(x):
        raise ValueError(
            f"the input is {x.dtype} {list(x.shape)}; "
            "it must be float16 or bfloat16 [groups, rows, in], and need no gradient"
        )
    if (choices.dtype, choices.shape, choices.device) != (torch.int64, x.shape[:1], x.device):
        raise ValueError(
            f"choices is {choices.dtype} {list(choices.shape)} on {choices.device}; "
            f"it must be int64 [{len(x)}] on {x.device}"
        )
    if bundle.kind is ParoWeight:
        return [y for own, inner in _rotated(x, bundle, choices) for y in matmul_grouped(own, inner, choices)]
    run: Any
    if bundle.kind is QqqWeight:
        run = torch.ops.quant_machete.qqq_matmul if is_traced(x) else _qqq_matmul.product
        y = run(x, bundle.items, bundle.channel_scales, bundle.bias, bundle.form, bundle.cuts, choices)
        return _parts(y, bundle.widths)
    if bundle.order is not None:
        check_input(x, bundle.items, bundle.in_features)
        x = x.gather(2, bundle.order[choices.clamp(0, len(bundle.order) - 1), None].long().expand_as(x))
    run = torch.ops.quant_machete.grouped if is_traced(x) else _matmul.grouped
    return _parts(run(x, choices, bundle.items, bundle.bias, bundle.form, bundle.cuts), bundle.widths)


def dequantize(weight: AnyWeight, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """The weight as `[out, in]`, like `torch.nn.Linear`'s. A `Weight`'s is exact in float32."""
    if dtype not in TYPES:
        raise ValueError(f"dtype is {dtype}; it must be float16, bfloat16 or float32")
    operators = torch.ops.quant_machete
    if isinstance(weight, Weight):
        return operators.dequantize(weight.items, weight.order, weight.form, dtype)
    if isinstance(weight, QqqWeight):
        return operators.qqq_dequantize(weight.items, weight.channel_scales, weight.form, dtype)
    inner = dequantize(weight.inner, torch.float32)
    return operators.rotate(inner, weight.table, weight.inner.in_features, weight.in_features, None, True).to(dtype)
