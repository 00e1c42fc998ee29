"""Allocates a GPU product's outputs and workspace, and launches it."""

from collections.abc import Sequence

import torch

from . import _devices, _native, _schedule
from ._format import DTYPE_CODES
from ._weight import Weight

_ROTATED_BYTES = 1 << 28


def product(
    x: torch.Tensor, rows: int, weights: Sequence[Weight], choices: torch.Tensor | None = None, experts: int = 1
) -> list[torch.Tensor] | None:
    """None if no kernel suits. With `choices`, `x` is groups of `rows`, and each weight the first of its stack."""
    k, device = weights[0]._k, x.device
    # Each matrix in a launch has its own rotated copy of x.
    if len(weights) > (most := max(1, min(_native.cuda_max_segments, _ROTATED_BYTES // (2 * x.numel())))):
        first = product(x, rows, weights[:most], choices, experts)
        return first and first + (product(x, rows, weights[most:], choices, experts) or [])
    groups = None if choices is None else len(choices)
    plan = _schedule.plan(rows, k, sum([weight._n for weight in weights]), _devices.gpu(device), groups)
    if plan is None:
        return None
    if x.shape[-1] % 4:
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 4)).contiguous()
    elif x.data_ptr() % 16 or (groups and x.stride(0) % 4):
        x = x.clone(memory_format=torch.contiguous_format)
    outputs = [x.new_empty((*x.shape[:-1], weight.out_features)) for weight in weights]
    segments = [weight._segment(y) for weight, y in zip(weights, outputs, strict=True)]
    grouping = (0, 1, 1, 0) if choices is None else (choices.data_ptr(), len(choices), experts, x.stride(0))
    job = (x.data_ptr(), rows, k, x.shape[-1], DTYPE_CODES[x.dtype], *grouping), segments, plan
    workspace = x.new_empty(_native.cuda_matmul(*job, 0, 0), dtype=torch.uint8)
    _native.cuda_matmul(*job, workspace.data_ptr(), _devices.stream_of(device))
    return outputs
