"""The EXL3 method: scale, rotate, search the trellis with error feedback, and refit the scales."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch.nn.functional import pad

from .._errors import QuantError
from ..calibration._statistics import Statistics
from ..formats import _exl3_config
from ..formats._exl3 import Exl3Weight
from ..formats._trellis import MULTIPLIERS, RATES, Codebook, codebook_values, pack, padded, rotate_both
from . import _exl3_scales, _ldlq, _viterbi
from ._base import Solution
from ._objective import DAMPING, Objective, objectives

# Without knowing which outputs matter, the square root of a column's RMS minimises the total error.
_OUTPUT_POWERS = {"auto": 0.5, "always": 1.0, "never": 0.0}


@dataclass(frozen=True)
class EXL3:
    """Settings for the EXL3 format.

    `bits` is the mean rate, from 1 to 8. `out_scales` says how output channels are scaled before
    the search: by their RMS (`always`), by its square root (`auto`) or not at all (`never`).
    `drift` is the share, from 0 to 1, of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "exl3"

    bits: float = 4
    _: dataclasses.KW_ONLY
    codebook: Codebook = "mul1"
    out_scales: Literal["auto", "always", "never"] = "auto"
    drift: float = 0.5

    def __post_init__(self) -> None:
        for field, low, high in (("bits", 1, 8), ("drift", 0, 1)):
            value = getattr(self, field)
            if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
                raise QuantError(f"{field} is {value!r}; it must be a number from {low} to {high}")
        for field, allowed in (("codebook", list(MULTIPLIERS)), ("out_scales", list(_OUTPUT_POWERS))):
            if getattr(self, field) not in allowed:
                raise QuantError(f"{field} is {getattr(self, field)!r}; use one of {', '.join(allowed)}")

    @property
    def needs_drift(self) -> bool:
        return self.drift > 0

    def rates(self) -> tuple[float, ...]:
        return tuple(rate for rate in RATES if self.codebook == "mul1" or rate % 1 == 0)

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def changed(self, **settings: Any) -> Self:
        if unknown := sorted(settings.keys() - self.settings().keys()):
            raise QuantError(f"exl3 has no setting {unknown[0]!r}; it has {', '.join(self.settings())}")
        return dataclasses.replace(self, **settings)

    def solve(self, weight: torch.Tensor, bias: torch.Tensor | None, statistics: Statistics, seed: int) -> Solution:
        if bias is not None:
            bias = pad(bias, (0, padded(len(bias)) - len(bias))).half()
            if not bias.isfinite().all():
                raise QuantError("its bias is beyond the range of float16")
        attempts = ((goal, self._encode(goal, seed)) for goal in objectives(weight, statistics, self.drift))
        objective, (trellis, suh, svh) = next((goal, encoded) for goal, encoded in attempts if encoded)
        stored = Exl3Weight(trellis, suh, svh, bias, self.codebook, *weight.shape)
        matrix = stored.matrix()
        return Solution(stored.tensors(), matrix, objective.error(matrix), objective.damping, objective.fallback)

    def _encode(self, objective: Objective, seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """The trellis and both scales, or None if the rotated Hessian does not factor."""
        inputs, outputs = objective.target.shape
        k, n = padded(inputs), padded(outputs)
        unit = float(objective.target.abs().max()) or 1.0  # keeps squares inside float32
        objective = dataclasses.replace(objective, target=objective.target / unit)
        matrix = pad(objective.target, (0, n - outputs, 0, k - inputs))
        coins = torch.randint(2, (k + n,), generator=torch.Generator().manual_seed(seed), device="cpu")
        signs = (1 - 2 * coins).to(matrix)

        v, live_columns = _exl3_scales.column_scales(matrix, _OUTPUT_POWERS[self.out_scales])
        v = signs[k:] * v / v.mean()
        u, live_rows = _exl3_scales.column_scales((matrix / v).T, 1.0)
        u = signs[:k] * u
        rotated = rotate_both(matrix / v / u[:, None])

        # Padding rows meet only zeros, so the feedback may push error there, as far as damping allows.
        hessian = pad(objective.hessian, (0, k - inputs, 0, k - inputs))
        hessian.diagonal()[inputs:] = max(objective.damping, DAMPING)
        hessian *= torch.outer(u, u) / u.square().mean()
        hessian.diagonal().add_(1e-5 * hessian.diagonal().mean())  # scales can undo the damping
        feedback = _ldlq.feedback_matrix(rotate_both(hessian))
        if feedback is None:
            return None

        search = functools.partial(_viterbi.search, bits=self.bits, codebook=self.codebook)
        rms = float(codebook_values(self.codebook, torch.device("cpu")).square().mean().sqrt())
        gain = _exl3_scales.search_gain(rotated, feedback, self.bits, rms, search)
        quantized, states = _ldlq.quantize_bands(rotated * gain, feedback, search)

        u, v = u * live_rows / gain, v * live_columns
        rows, columns = _exl3_scales.refit((rotate_both(quantized) * u[:, None] * v)[:inputs, :outputs], objective)
        u[:inputs] *= rows * unit
        v[:outputs] *= columns
        return pack(states, self.bits), *_exl3_scales.to_float16(u, v)

    def config(self, layers: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "quant_method": self.name,
            "format": self.name,
            **facts,
            "codebook": self.codebook,
            "out_scales": self.out_scales,
            "tensor_storage": {name: _exl3_config.storage_entry(name, tensors) for name, tensors in layers.items()},
        }

    def peer_limits(self, layers: Mapping[str, tuple[int, int, float]], hidden_size: int) -> list[str]:
        return _exl3_config.peer_limits(layers, hidden_size)
