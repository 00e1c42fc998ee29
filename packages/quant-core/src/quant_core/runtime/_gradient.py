"""The gradient of a product that torch computes from a decoded weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Forward = Callable[[torch.Tensor], torch.Tensor]


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: Forward, matrix: Callable[[], torch.Tensor]) -> torch.Tensor:
        ctx.matrix = matrix
        return forward(x.detach()).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        with torch.autocast(gradient.device.type, enabled=False):
            return (gradient.float() @ ctx.matrix().T).to(gradient.dtype), None, None


def frozen_product(x: torch.Tensor, forward: Forward, matrix: Callable[[], torch.Tensor]) -> torch.Tensor:
    """`forward(x)`, whose backward pass decodes the `[in, out]` matrix again. Autograd would keep it in float32.

    Any rounding of `x` passes the gradient straight through.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    if torch.compiler.is_compiling():  # `matrix` may check values, which cannot be traced
        return checkpoint(forward, x, use_reentrant=False)
    return _Frozen.apply(x, forward, matrix)
