"""Searches for factors that move size between a linear's inputs and its weights, as AWQ (Lin et al., 2023) does."""

import itertools
from collections.abc import Callable

import torch
from torch.nn.functional import pad

_ACTIVITY_POWERS = [step / 16 for step in range(13)]
_WEIGHT_POWERS = [0, 0.25, 0.5, 0.75, 1]
_LIMIT = 32.0  # the factors' reach, which leaves room in float16
_COLUMNS = 512


def some_columns(weight: torch.Tensor) -> torch.Tensor:
    return weight[:, :: -(-weight.shape[1] // _COLUMNS)].float().contiguous()


def in_groups(rows: torch.Tensor, group_size: int) -> torch.Tensor:
    """`[in, n]` -> `[groups, size, n]`, filled up with zeros."""
    size = len(rows) if group_size == -1 else group_size
    return pad(rows, (0, 0, 0, -len(rows) % size)).unflatten(0, (-1, size))


def left_by_feedback(energies: torch.Tensor) -> torch.Tensor:
    """About how much each input's rounding error still counts. Feedback repairs that of the largest inputs best."""
    return (energies * energies.median()).sqrt() / 2


def weight_noise(weight: torch.Tensor, energies: torch.Tensor, group_size: int, sym: bool) -> torch.Tensor:
    """The squared error that 4-bit rounding adds to the outputs, where each input has so much energy."""
    low, high = in_groups(weight, group_size).aminmax(dim=1)
    steps = (2 * torch.maximum(high, -low) if sym else high - low) / 15
    return steps.square().sum(1) @ in_groups(energies[:, None], group_size).sum((1, 2)) / 12


def best_factors(
    weight: torch.Tensor, energies: torch.Tensor, ties: torch.Tensor, cost: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """For the weight's rows: a power of the inputs' size over a power of the weights', with the least cost."""
    ties = ties.cpu()

    def log_size(squares: torch.Tensor) -> torch.Tensor:
        pooled = (ties.bincount(squares.cpu()) / ties.bincount())[ties]  # a CPU adds in a fixed order
        logs = (pooled + 1e-2 * pooled.median() + 1e-30).log() / 2
        return (logs - logs.mean()).to(weight.device)

    activity, size = log_size(energies), log_size(weight.square().mean(1))
    candidates = [
        (up * activity - down * size).exp().clamp(1 / _LIMIT, _LIMIT)
        for up, down in itertools.product(_ACTIVITY_POWERS, _WEIGHT_POWERS)
    ]
    # The first changes nothing, and so wins where no cost is finite.
    return candidates[int(torch.stack([cost(factors) for factors in candidates]).nan_to_num(torch.inf).argmin())]
