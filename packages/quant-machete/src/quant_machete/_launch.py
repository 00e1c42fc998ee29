"""What every launch needs: the input's checks, the stream, and the library of operators."""

from collections.abc import Sequence
from typing import Any

import torch

LIBRARY = torch.library.Library("quant_machete", "DEF")
TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
MOST_PARTS = 4
MOST_ROWS = 1 << 30
MOST_GROUPS = 65535


def stream_of(device: torch.device) -> int:
    # The public route builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


def check_input(x: torch.Tensor, items: torch.Tensor, inputs: int) -> None:
    if x.dtype not in TYPES:
        raise ValueError(f"the input is {x.dtype}; it must be float16, bfloat16 or float32")
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise ValueError(f"the input has shape {list(x.shape)}; its last dimension must be {inputs}")
    if x.device != items.device:
        raise ValueError(f"the input is on {x.device}, but the weight is on {items.device}")


def product_shape(
    x: torch.Tensor, items: torch.Tensor, beside: Any, bias: Any, form: Sequence[int], *_: Any
) -> torch.Tensor:
    check_input(x, items, form[0])
    return x.new_empty((*x.shape[:-1], form[1]))


def expanded_shape(items: torch.Tensor, beside: Any, form: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return items.new_empty((form[1], form[0]), dtype=dtype)


def check_rows(groups: int | None, rows: int) -> None:
    if groups is None:
        if rows > MOST_ROWS:
            raise ValueError(f"the input has {rows} rows, and the limit is {MOST_ROWS}")
    elif groups > MOST_GROUPS or rows > MOST_GROUPS or groups * rows > MOST_ROWS:
        raise ValueError(
            f"the input has {groups} groups of {rows} rows, "
            f"and the limit is {MOST_GROUPS} of either and {MOST_ROWS} in all"
        )


def all_cuts(cuts: Sequence[int], outputs: int) -> tuple[int, ...]:
    return (*cuts, outputs, outputs, outputs)[: MOST_PARTS - 1]


def is_traced(x: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or type(x) is not torch.Tensor


def needs_gradient(x: torch.Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()
