"""Adjusts a solved block's scales so that its output comes nearer the original's, if held-out rows agree."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..calibration._importance import in_panels, position_weights
from ..methods._base import Method
from ..models._linears import bias_of, matrix_of
from ..models._streams import Batch, backward, intercepted
from ._ranks import Ranks

STEPS = 14
HELD_OUT = 8
"""One batch in so many."""
_PACE = 0.02  # Adam's step, as a share of the weights' relative error
Factors = dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]
"""For each linear's inputs and outputs."""


def _scaled(linear: nn.Module, inputs: torch.Tensor, outputs: torch.Tensor, _forward: Any, x: torch.Tensor) -> Any:
    """In float32 throughout: a value that is bfloat16 already would round back to itself after a small factor."""
    y, bias = (x.float() * inputs) @ matrix_of(linear).float() * outputs, bias_of(linear)
    return (y if bias is None else y + bias).to(x.dtype)


def tuned_factors(
    run: Callable[[Batch], torch.Tensor],
    methods: Mapping[nn.Module, tuple[Method, int, int]],
    pairs: list[tuple[Batch, Batch]],
    fisher: torch.Tensor,
    ranks: Ranks,
) -> Factors | None:
    """`pairs` hold the quantized stream's input and the original stream's output. None if tuning does not help."""
    held_out = pairs[len(pairs) // 2 % HELD_OUT :: HELD_OUT][:4] if len(pairs) > 1 else []
    training = [pair for pair in pairs if pair not in held_out]
    fisher = fisher.to(ranks.device, torch.float32)
    sizes = [size for _, *own in methods.values() for size in own]
    paces = [math.sqrt(method.relative_error()) * _PACE for method, *_ in methods.values() for _ in range(2)]
    pace = fisher.new_tensor(paces).repeat_interleave(torch.tensor(sizes, device=ranks.device))
    moves = torch.zeros_like(pace, requires_grad=True)

    def factors() -> Factors:
        parts = (1 + moves * pace).split(sizes)
        return {
            linear: (inputs if method.scales_inputs else torch.ones_like(inputs), outputs)
            for (linear, (method, *_)), inputs, outputs in zip(methods.items(), parts[::2], parts[1::2], strict=True)
        }

    def loss(batch: Batch, original: Batch) -> torch.Tensor:
        """A token's error counts in proportion to its size, since norms come next."""
        with torch.enable_grad():
            scaled = {linear: functools.partial(_scaled, linear, *own) for linear, own in factors().items()}
        wanted = original.hidden.float()
        with intercepted(scaled):
            miss = (run(batch).float() - wanted) / wanted.norm(dim=-1, keepdim=True).clamp_min(1e-20)
        miss = miss * position_weights(batch.ids.shape[1], miss.device).sqrt()[:, None]
        miss = in_panels(miss.reshape(-1, miss.shape[-1]), fisher)
        return (miss @ fisher * miss).sum()

    def held_out_loss() -> float:
        total = sum((loss(*pair) for pair in held_out), fisher.new_zeros(()))
        ranks.add_up([total])
        return float(total)

    if not (before := held_out_loss()):
        return None
    optimizer = torch.optim.Adam([moves], betas=(0.8, 0.95))
    for step in range(STEPS):
        with torch.enable_grad():
            error = loss(*training[step * max(len(training) // STEPS, 1) % len(training)]) * (1024 / before)
        moves.grad = backward(error, [moves], None)[0].nan_to_num_(0, 0, 0)
        ranks.add_up([moves.grad])
        optimizer.param_groups[0]["lr"] = 1 - step / STEPS
        optimizer.step()
    return factors() if held_out_loss() < before else None
