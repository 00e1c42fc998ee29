"""The problem that every calibrated method solves: a target matrix, and a Hessian to measure by.

The target is corrected for drift. It is fitted to the original model's output, so that each layer
repairs some of the error of those before it. GPTAQ, Qronos and QEP publish this idea.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._errors import QuantError
from ..calibration._statistics import Statistics

DAMPING = 0.025
_ATTEMPTS = 6


@dataclass(frozen=True)
class Objective:
    target: torch.Tensor
    hessian: torch.Tensor
    """Scaled to a mean diagonal of 1, and then damped."""
    damping: float
    fallback: str | None

    def error(self, matrix: torch.Tensor) -> float:
        """The squared error of the layer's output, as a share of the target's output."""

        def energy(weights: torch.Tensor) -> torch.Tensor:
            return (weights * torch.addmm(weights, self.hessian, weights, beta=-self.damping)).sum().clamp_min(0)

        unit = self.target.abs().max().clamp_min(1e-30)
        return float(energy((matrix - self.target) / unit) / energy(self.target / unit).clamp_min(1e-30))


def require_finite(weight: torch.Tensor, bias: torch.Tensor | None, statistics: Statistics) -> None:
    if not weight.isfinite().all() or (bias is not None and not bias.isfinite().all()):
        raise QuantError("its weights hold NaN or infinity")
    if not statistics.hessian.isfinite().all() or (
        statistics.drift is not None and not statistics.drift.isfinite().all()
    ):
        raise QuantError("its inputs on the calibration data hold NaN or infinity, or overflow")


def objectives(weight: torch.Tensor, statistics: Statistics, drift: float) -> Iterator[Objective]:
    """Ever more damped objectives, for a solver to try until one factors. The last always does."""
    size, energy = len(weight), float(statistics.hessian.diagonal().mean())
    identity = torch.eye(size, dtype=weight.dtype, device=weight.device)
    if energy < 1e-30:
        cause = "saw only zeros" if statistics.tokens else "saw no token"
        yield Objective(weight, identity, 0.0, f"{cause}: quantized without calibration")
        return
    # Few tokens say little about the directions that they miss, so those keep more weight.
    first = max(DAMPING, 0.1 * size / statistics.tokens)
    fallback = "saw fewer tokens than input channels: more damping" if statistics.tokens < size else None
    for attempt in range(_ATTEMPTS):
        damping = first * 4**attempt
        hessian = statistics.hessian / energy + damping * identity
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            target = weight
            if drift and statistics.drift is not None:
                target = weight + drift * torch.cholesky_solve(statistics.drift / energy, factor)
            yield Objective(target, hessian, damping, fallback)
        fallback = "had a Hessian that did not factor: more damping"
    yield Objective(weight, identity, 0.0, "had a Hessian that did not factor: quantized without calibration")
