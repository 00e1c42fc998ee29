"""Sums over tokens, for the linears that share one input."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

_PANELS = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class Statistics:
    """What a method knows about one linear's inputs. `X` is the quantized model's, `X0` the original's."""

    tokens: int
    hessian: torch.Tensor
    """`X^T X / tokens`."""
    drift: torch.Tensor | None
    """`X^T R / tokens`, where `R = (X0 - X) W + (r0 - r)` is what the output lacks of the original's."""


UNMEASURED = Statistics(0, torch.empty(0, dtype=torch.float32, device="cpu"), None)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        total += torch.mm(left, right, out_dtype=torch.float32)


def residual_gap(original: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
    """`r0 - r` in float32, without the elements that are too large for 16 bits to resolve a usual gap.

    A repair to one of those is rounded away, so every later layer would make it again.
    """
    gap = original.float() - stream.float()
    if stream.dtype == torch.float32:
        return gap
    usual = torch.linalg.vector_norm(gap, dim=-1).median() / gap.shape[-1] ** 0.5
    return gap.masked_fill_(original.abs() >= usual / torch.finfo(stream.dtype).eps, 0)


class Accumulator:
    """Adds up batches. `weights` are the original `[in, out]` matrices by name.

    With `drift`, the original stream is measured too. `residual` names a linear whose output is
    added to the residual stream.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor], drift: bool = False, residual: str | None = None) -> None:
        self._weights, self._residual = weights, residual
        size, device = next((weight.shape[0], weight.device) for weight in weights.values())
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
        self._tokens = torch.zeros((), dtype=torch.int64, device="cpu")
        self._gram = zeros((size, size))
        # X^T (X0 - X) serves every weight at once, but costs more when the outputs are narrow.
        shared = size <= 2 * sum(weight.shape[1] for weight in weights.values())
        self._cross = zeros((size, size)) if drift and shared else None
        own = [name for name in weights if drift and (name == residual or not shared)]
        self._drifts = {name: zeros(weights[name].shape) for name in own}

    @property
    def tokens(self) -> int:
        return int(self._tokens)

    def tensors(self) -> list[torch.Tensor]:
        """All the sums, for ranks to add up in place."""
        return [self._tokens, self._gram, *([] if self._cross is None else [self._cross]), *self._drifts.values()]

    def add(
        self,
        x: torch.Tensor,
        original: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> None:
        """`residual` is `r0 - r`. `weights` say how much each token counts."""
        size = len(self._gram)
        # Products of 16-bit floats are exact in float32, so a GPU's tensor cores lose nothing by them.
        dtype = x.dtype if x.is_cuda and x.dtype in (torch.float16, torch.bfloat16) else torch.float32
        if weights is not None and dtype == torch.float16:
            dtype = torch.bfloat16  # weighted values may be beyond its range
        x = x.reshape(-1, size)
        gap = (
            None if original is None else (original.reshape(-1, size).to(x.dtype if x.is_cuda else dtype) - x).to(dtype)
        )
        x = x.to(dtype)
        if weights is not None:
            roots = weights.sqrt().to(dtype)[:, None]
            x, gap = x * roots, None if gap is None else gap.mul_(roots)
            residual = None if residual is None else residual.reshape(len(x), -1) * roots
        self._tokens += len(x)
        step = _PANELS.get(x.device.type, size)  # only the upper triangle is computed
        for start in range(0, size, step):
            add_product(self._gram[start : start + step, start:], x[:, start : start + step].T, x[:, start:])
        if gap is None:
            return
        if self._cross is not None:
            add_product(self._cross, x.T, gap)
        for name, drift in self._drifts.items():
            lack = residual.reshape(len(x), -1).to(dtype) if residual is not None and name == self._residual else None
            if self._cross is None:
                weight = self._weights[name].to(dtype)
                lack = gap @ weight if lack is None else torch.addmm(lack, gap, weight)
            if lack is not None:
                add_product(drift, x.T, lack)

    @functools.cached_property
    def _hessian(self) -> torch.Tensor:
        """Made in the place of the sum, so nothing can be added after it."""
        return self._gram.triu_().add_(self._gram.triu(1).T).div_(max(self.tokens, 1))

    def statistics(self, name: str, columns: slice = slice(None)) -> Statistics:
        drift = self._drifts[name][:, columns] if name in self._drifts else None
        if self._cross is not None:
            through = self._cross @ self._weights[name][:, columns].float()
            drift = through if drift is None else through.add_(drift)
        return Statistics(self.tokens, self._hessian, None if drift is None else drift / max(self.tokens, 1))
