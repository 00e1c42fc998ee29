"""Sums over tokens, for the linears that share one input."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

_PANEL = 256


@dataclass(frozen=True)
class Statistics:
    """What a method knows about one linear's inputs. `X` is the quantized model's, `X0` the original's."""

    tokens: int
    hessian: torch.Tensor
    """`X^T X / tokens`."""
    drift: torch.Tensor | None
    """`X^T R / tokens`, where `R = (X0 - X) W + (r0 - r)` is what the output lacks of the original's."""


class Accumulator:
    """Adds up batches. `weights` are the original `[in, out]` matrices by name."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        first = next(iter(weights.values()))
        size = first.shape[0]
        self._tokens = 0
        self._gram = first.new_zeros((size, size), dtype=torch.float32)
        # X^T (X0 - X) serves every weight at once, but costs more when the outputs are narrow.
        shared = size <= 2 * sum(weight.shape[1] for weight in weights.values())
        self._cross = torch.zeros_like(self._gram) if shared else None
        self._drifts: dict[str, torch.Tensor] = {}

    def add(
        self, x: torch.Tensor, original: torch.Tensor | None = None, residuals: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """`residuals` holds `r0 - r` for a linear whose output is added to the residual stream."""
        size = len(self._gram)
        x = x.reshape(-1, size).float()
        self._tokens += len(x)
        step = _PANEL if x.is_cpu else size  # a CPU gains by computing only the upper triangle
        for start in range(0, size, step):
            self._gram[start : start + step, start:].addmm_(x[:, start : start + step].T, x[:, start:])
        if original is None:
            return
        gap = original.reshape(-1, size).float() - x
        if self._cross is not None:
            self._cross.addmm_(x.T, gap)
        for name, weight in self._weights.items():
            lack = residuals[name].reshape(len(x), -1) if residuals and name in residuals else None
            if self._cross is None:
                lack = gap @ weight.float() if lack is None else torch.addmm(lack, gap, weight.float())
            if lack is not None:
                self._drifts[name] = self._drifts[name].addmm_(x.T, lack) if name in self._drifts else x.T @ lack

    def statistics(self, name: str) -> Statistics:
        count = max(self._tokens, 1)
        drift = self._drifts.get(name)
        if self._cross is not None:
            through = self._cross @ self._weights[name].float()
            drift = through if drift is None else drift + through
        hessian = (self._gram.triu() + self._gram.triu(1).T) / count
        return Statistics(self._tokens, hessian, None if drift is None else drift / count)
