"""The problem that every calibrated method solves: a target matrix, and a Hessian to measure by.

The target is corrected for drift. It is fitted to the original model's output, so that each layer
repairs some of the error of those before it. GPTAQ, Qronos and QEP publish this idea.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._errors import QuantError
from ..calibration._statistics import Statistics
from ._base import Problem, Solution

DAMPING = 0.025
_ATTEMPTS = 6


@dataclass(frozen=True)
class Objective:
    target: torch.Tensor
    hessian: torch.Tensor
    """Scaled to a mean diagonal of 1, and then damped. Empty if all inputs count alike."""
    damping: float
    fallback: str | None

    def solution(self, tensors: dict[str, torch.Tensor], matrix: torch.Tensor) -> Solution:
        """For stored tensors that decode to `matrix`."""

        def energy(weights: torch.Tensor) -> torch.Tensor:
            if not len(self.hessian):
                return weights.square().sum()
            return torch.addmm(weights, self.hessian, weights, beta=-self.damping).mul_(weights).sum().clamp_min(0)

        largest = self.target.abs().max()
        unit = largest.clamp_min(1e-30)
        sums = energy((matrix - self.target).div_(unit)), energy(self.target / unit)
        error, whole, size = torch.stack([*sums, largest]).tolist()
        return Solution(tensors, error / max(whole, 1e-30), whole * max(size, 1e-30) ** 2, self.damping, self.fallback)


def require_finite(problem: Problem) -> None:
    def finite(*tensors: torch.Tensor | None) -> bool:
        extremes = [each for tensor in tensors if tensor is not None and tensor.numel() for each in tensor.aminmax()]
        return not extremes or all(map(math.isfinite, torch.stack(extremes).tolist()))

    if not finite(problem.weight, problem.bias):
        raise QuantError(f"{problem.name}: its weights hold NaN or infinity")
    if not finite(problem.statistics.hessian, problem.statistics.drift):
        raise QuantError(f"{problem.name}: its inputs on the calibration data hold NaN or infinity, or overflow")


def objectives(weight: torch.Tensor, statistics: Statistics, drift: float) -> Iterator[Objective]:
    """Ever more damped objectives, for a solver to try until one factors. The last always does."""
    size, energy = len(weight), float(statistics.hessian.diagonal().mean())
    identity = functools.partial(torch.eye, size, dtype=weight.dtype, device=weight.device)
    if energy < 1e-30:
        cause = "saw only zeros" if statistics.tokens else "saw no token"
        yield Objective(weight, identity(), 0.0, f"{cause}: quantized without calibration")
        return
    # Few tokens say little about the directions that they miss, so those keep more weight.
    first = max(DAMPING, 0.1 * size / statistics.tokens)
    fallback = "saw fewer tokens than input channels: more damping" if statistics.tokens < size else None
    for attempt in range(_ATTEMPTS):
        damping = first * 4**attempt
        hessian = statistics.hessian / energy
        hessian.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            target = weight
            if drift and statistics.drift is not None:
                target = weight + drift * torch.cholesky_solve(statistics.drift / energy, factor)
            del factor
            yield Objective(target, hessian, damping, fallback)
        fallback = "had a Hessian that did not factor: more damping"
    yield Objective(weight, identity(), 0.0, "had a Hessian that did not factor: quantized without calibration")
