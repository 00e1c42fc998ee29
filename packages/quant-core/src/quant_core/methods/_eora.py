"""EoRA (Liu et al., 2024): the low-rank matrix that repairs the most of a quantized linear's error."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from ..calibration._statistics import Statistics
from ._objective import objectives

MOST_RANK = 1024
DRIFT = 0.5
"""For a method that has no such setting."""


@dataclass(frozen=True)
class Repair:
    down: torch.Tensor
    """float16 `[rank, in]`."""
    up: torch.Tensor
    """float16 `[out, rank]`."""
    share: float
    """Of the squared error of the output, that it removes."""


def repair(weight: torch.Tensor, quantized: torch.Tensor, statistics: Statistics, drift: float, rank: int) -> Repair:
    """The error is projected onto the outputs' directions in which it is largest, which needs no inverse."""
    objective = next(objectives(weight, statistics, drift))
    error = objective.target - quantized
    whitened = torch.linalg.cholesky(objective.hessian).T @ (error / error.abs().max().clamp_min(1e-30))
    is_wide = error.shape[1] > len(error)
    energies, vectors = torch.linalg.eigh(whitened @ whitened.T if is_wide else whitened.T @ whitened)
    vectors = vectors[:, -rank:].flip(1)
    up = torch.linalg.qr(whitened.T @ vectors).Q if is_wide else vectors
    down = error @ up
    balance = down.norm(dim=0).sqrt()  # equal norms keep both within float16
    filler = (0, rank - up.shape[1])
    return Repair(
        pad(down / balance.clamp_min(1e-30), filler).T.half().contiguous(),
        pad(up * balance, filler).half().contiguous(),
        float(energies[-rank:].sum() / energies.sum().clamp_min(1e-30)),
    )


def working_bytes(inputs: int, outputs: int) -> int:
    return 4 * (3 * inputs**2 + 8 * inputs * outputs + 5 * min(inputs, outputs) ** 2)
