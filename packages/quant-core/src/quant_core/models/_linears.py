"""One view of `nn.Linear` and GPT-2's transposed `Conv1D`."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own, such as some routers, is not one."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def matrix_of(linear: Any) -> torch.Tensor:
    """The weight as `[in, out]`."""
    weight: torch.Tensor = linear.weight.detach()
    return weight if isinstance(linear, Conv1D) else weight.T


def bias_of(linear: Any) -> torch.Tensor | None:
    return None if linear.bias is None else linear.bias.detach().float()


def set_matrix(linear: Any, matrix: torch.Tensor) -> None:
    """Gives the linear a new weight. The old tensor, which may be shared, is left as it is."""
    weight = matrix if isinstance(linear, Conv1D) else matrix.T
    linear.weight = nn.Parameter(weight.to(linear.weight.dtype).contiguous(), requires_grad=False)


def linears_in(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules(prefix=prefix) if is_linear(child)}
