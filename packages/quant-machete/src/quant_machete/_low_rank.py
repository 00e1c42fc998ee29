"""Adds a LoRA's update to the outputs of a product with few rows."""

from collections.abc import Sequence

import torch

from . import _devices, _native
from ._launch import MOST_GROUPS, MOST_PARTS, is_traced, needs_gradient, stream_of

# Each row reads the matrices again, and few lanes share a rank. Past these, it gains little on cuBLAS, or loses.
_MOST_ROWS, _MOST_RANK, _MOST_ROWS_TIMES_RANK = 8, 128, 256


def _is_aligned(tensor: torch.Tensor) -> bool:
    *others, last = tensor.stride()
    is_regular = tensor.is_contiguous() or (last == 1 and not any(stride % 8 for stride in others))
    return is_regular and tensor.shape[-1] % 8 == 0 and tensor.data_ptr() % 16 == 0


def _grouped(x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return x if a.ndim == 3 else x.reshape(1, -1, x.shape[-1])


def low_rank_obstacle(x: torch.Tensor, a: torch.Tensor, b: Sequence[torch.Tensor]) -> str | None:
    """Why `add_low_rank` cannot take these, or None. The device itself is for `unavailable_reason` to judge."""
    tensors = x, a, *b
    if is_traced(x) or any(map(needs_gradient, tensors)):
        return "it cannot be traced, and passes no gradients"
    if not 0 < len(b) <= MOST_PARTS or a.ndim not in (2, 3) or not all(tensor.numel() for tensor in tensors):
        return f"it needs 1 to {MOST_PARTS} parts, matrices or stacks of them, and no empty tensor"
    groups, rows = x.shape[:2] if x.ndim == a.ndim == 3 else (1, x.numel() // a.shape[-1])
    if rows > _MOST_ROWS or groups * rows > MOST_GROUPS:
        return f"x has {rows} rows a group, and the limit is {_MOST_ROWS}, and {MOST_GROUPS} in all"
    fit = x.shape[-1:] == a.shape[-1:] and all(own.ndim == a.ndim and own.shape[:-2] == a.shape[:-2] for own in b)
    if not fit or sum(own.shape[-1] for own in b) != a.shape[-2] or (a.ndim == 3 and x.ndim != 3):
        return f"the shapes of x, a and b do not fit together: {[list(tensor.shape) for tensor in tensors]}"
    if (rank := max(own.shape[-1] for own in b)) > (most := min(_MOST_RANK, _MOST_ROWS_TIMES_RANK // rows)):
        return f"a rank is {rank}, and the limit for {rows} rows is {most}"
    dtype, device = x.dtype, x.device
    if dtype not in (torch.float16, torch.bfloat16) or any(t.dtype != dtype or t.device != device for t in tensors):
        return "x, a and b must be on one device, and all float16 or all bfloat16"
    if not all(map(_is_aligned, (_grouped(x, a), a, *b))):
        return "the inputs and each rank must be multiples of 8, in contiguous rows that are aligned to 16 bytes"
    return None


def _rows(tensor: torch.Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.stride(0), tensor.stride(-2)


def add_low_rank(
    outputs: Sequence[torch.Tensor],
    x: torch.Tensor,
    a: torch.Tensor,
    b: Sequence[torch.Tensor],
    choices: torch.Tensor | None = None,
) -> None:
    """Adds `x @ a_p.T @ b[p].T` to each `outputs[p]`, in place. `a` holds the parts' rows one after another.

    With `choices`, as for `matmul_grouped`, the matrices are stacks of experts. A choice of no expert adds nothing.
    """
    if obstacle := low_rank_obstacle(x, a, b):
        raise ValueError(obstacle)
    device, shapes = x.device, [(*x.shape[:-1], own.shape[-2]) for own in b]
    if [y.shape for y in outputs] != shapes or not all(
        y.dtype == x.dtype and y.device == device and y.is_contiguous() and not needs_gradient(y) for y in outputs
    ):
        raise ValueError(
            f"the outputs must be contiguous {x.dtype} on {device} of shapes {shapes}, and need no gradient"
        )
    given = None if choices is None else (choices.dtype, choices.shape, choices.device)
    if given != ((torch.int64, x.shape[:1], device) if a.ndim == 3 else None):
        raise ValueError(f"stacks of experts, and nothing else, need choices: int64 [groups] on {device}")
    _devices.gpu(device)
    x, choices = _grouped(x, a), None if choices is None else choices.contiguous()
    inner = x.new_empty((*x.shape[:2], a.shape[-2]), dtype=torch.float32)
    parts = [(_rows(own), y.data_ptr(), *own.shape[-2:]) for own, y in zip(b, outputs, strict=True)]
    grouping = (0, 1) if choices is None else (choices.data_ptr(), len(a))
    with torch.cuda.device(device):
        _native.add_low_rank(
            _rows(x),
            x.shape,
            _rows(a),
            parts,
            inner.data_ptr(),
            *grouping,
            x.dtype is torch.bfloat16,
            stream_of(device),
        )
