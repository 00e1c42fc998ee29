"""What quantizing a linear adds to the KL divergence, for each unit of relative error in its weights.

To second order that is half the square of `sum(x E g^T)` over tokens, for the error `E` and the gradients `g` of a
label that the model itself draws. Here `E` is noise of the shape that the method's error has.
"""

import itertools
import math

import torch

from ..calibration._importance import diagonal_of
from ._base import Method

SKETCH = 32
"""Columns of noise that stand for all of a linear's."""
SUMS = 16
"""Batches are independent, so several may share one."""


class Sensitivity:
    def __init__(self, method: Method, weight: torch.Tensor, hessian: torch.Tensor, generator: torch.Generator) -> None:
        """`hessian` is that of the inputs, in damped panels."""
        noise = torch.randn(
            (SKETCH, diagonal_of(hessian).numel()), generator=generator, dtype=torch.float32, device="cpu"
        )
        self._method, self._weight = method, weight
        self._sketch = method.shaped_noise(weight, hessian, noise.to(weight.device) / math.sqrt(SKETCH))
        self._sums = weight.new_zeros((SUMS, SKETCH, weight.shape[1]), dtype=torch.float32)
        self._turns = itertools.cycle(range(SUMS))

    def project(self, x: torch.Tensor) -> torch.Tensor:
        return x.float() @ self._sketch.T

    def add(self, projected: torch.Tensor, gradient: torch.Tensor) -> None:
        """Tokens of one row are not independent, so a batch is added up before it is squared."""
        self._sums[next(self._turns)] += projected.T @ gradient.float()

    def total(self, fisher: torch.Tensor | None) -> torch.Tensor:
        """Over the tokens. With `fisher`, for feedback along the outputs too."""
        return self._method.weighed_gradients(self._weight, fisher, self._sums.flatten(0, 1)).square().sum() / 2
