"""One view of `nn.Linear` and GPT-2's transposed `Conv1D`."""

import copy
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    return isinstance(module, nn.Linear) and isinstance(module.weight, torch.Tensor) and _acts_as_linear(module)


def _acts_as_linear(module: nn.Linear) -> bool:
    """Whether a subclass's own forward is just the product. Falcon's is, and some routers' is not."""
    x, weight, bias = torch.arange(-12.0, 12.0, dtype=torch.float32, device="cpu").view(6, 4).split([1, 4, 1])
    twin = copy.copy(module)
    vars(twin)["_parameters"] = {"weight": weight, "bias": bias[0]}
    try:
        y = type(module).forward(twin, x)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError):
        return False
    return isinstance(y, torch.Tensor) and torch.equal(y, x @ weight.T + bias)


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


def routers_in(model: nn.Module) -> dict[str, torch.Tensor]:
    """The `[out, in]` weights of the modules beside experts that are no linears, since they also choose."""
    return {
        f"{parent}.{name}": weight
        for parent, module in model.named_modules()
        if hasattr(module, "experts")
        for name, child in module.named_children()
        if isinstance(weight := getattr(child, "weight", None), nn.Parameter)
        and weight.ndim == 2
        and not is_linear(child)
    }


def linears_in(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules(prefix=prefix) if is_linear(child)}
