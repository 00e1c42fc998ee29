"""The EXL3 method: scale, rotate, search the trellis with error feedback, and refit the scales."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch.nn.functional import pad

from .._errors import QuantError, about
from ..formats import _exl3_config
from ..formats._exl3 import MARKED, Exl3Weight, read
from ..formats._trellis import MULTIPLIERS, RATES, Codebook, codebook_values, pack, padded, rotate_both
from . import _exl3_scales, _ldlq, _viterbi
from ._base import Method, Outline, Problem, Solution
from ._objective import DAMPING, Objective, objectives

# Without knowing which outputs matter, the square root of a column's RMS minimises the total error.
_OUTPUT_POWERS = {"auto": 0.5, "always": 1.0, "never": 0.0}


@dataclass(frozen=True)
class EXL3(Method):
    """Settings for the EXL3 format.

    `bits` is the mean rate, from 1 to 8. `out_scales` says how output channels are scaled before
    the search: by their RMS (`always`), by its square root (`auto`) or not at all (`never`).
    `drift` is the share, from 0 to 1, of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "exl3"
    default_head_bits: ClassVar[float | None] = 6

    bits: float = 4
    _: dataclasses.KW_ONLY
    codebook: Codebook = "mul1"
    out_scales: Literal["auto", "always", "never"] = "auto"
    drift: float = 0.5

    def __post_init__(self) -> None:
        self._require_between("bits", 1, 8)
        self._require_between("drift", 0, 1)
        self._require_among("codebook", list(MULTIPLIERS))
        self._require_among("out_scales", list(_OUTPUT_POWERS))

    @property
    def needs_drift(self) -> bool:
        return self.drift > 0

    def rates(self) -> tuple[float, ...]:
        return tuple(rate for rate in RATES if self.codebook == "mul1" or rate % 1 == 0)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        for problem in problems:
            with about(problem.name):
                solution = self._solve(problem)
            del problem
            yield solution

    def _solve(self, problem: Problem) -> Solution:
        weight, bias = problem.weight, problem.bias
        if bias is not None:
            bias = pad(bias, (0, padded(len(bias)) - len(bias))).half()
            if not bias.isfinite().all():
                raise QuantError("its bias is beyond the range of float16")
        attempts = ((goal, self._encode(goal, problem)) for goal in objectives(weight, problem.statistics, self.drift))
        objective, (trellis, suh, svh) = next((goal, encoded) for goal, encoded in attempts if encoded)
        stored = Exl3Weight(trellis, suh, svh, bias, self.codebook, *weight.shape)
        return objective.solution(stored.tensors(), stored.matrix())

    def _encode(self, objective: Objective, problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """The trellis and both scales, or None if the rotated Hessian does not factor."""
        inputs, outputs = objective.target.shape
        k, n = padded(inputs), padded(outputs)
        unit = float(objective.target.abs().max()) or 1.0  # keeps squares inside float32
        objective = dataclasses.replace(objective, target=objective.target / unit)
        matrix = pad(objective.target, (0, n - outputs, 0, k - inputs))
        generator, power = torch.Generator().manual_seed(problem.seed), _OUTPUT_POWERS[self.out_scales]
        u, v = ((1 - 2 * torch.randint(2, (size,), generator=generator, device="cpu")).to(matrix) for size in (k, n))
        if problem.sample is None:
            suh = None
            rows, columns, live_rows, live_columns = _exl3_scales.both_scales(matrix, power)
        else:
            # A linear has one scale for each input, so its ranges take theirs from the sample and keep them.
            suh = (u * _exl3_scales.shared_input_scales(problem.sample, power)).half()
            rows = suh.abs().float() / (largest := float(suh.abs().max()))
            columns, live_columns = _exl3_scales.scales_to_unit_rms(matrix / rows[:, None], power)
        u, v = u * rows, v * columns
        matrix = rotate_both(matrix.div_(v).div_(u[:, None]))

        # Padding rows meet only zeros, so the feedback may push error there, as far as damping allows.
        hessian = pad(objective.hessian, (0, k - inputs, 0, k - inputs))
        hessian.diagonal()[inputs:] = max(objective.damping, DAMPING)
        hessian.mul_(u[:, None]).mul_(u / u.square().mean())
        hessian.diagonal().add_(1e-5 * hessian.diagonal().mean())  # scales can undo the damping
        hessian = rotate_both(hessian)
        feedback = _ldlq.feedback_matrix(hessian)
        del hessian
        if feedback is None:
            return None

        search = functools.partial(_viterbi.search, bits=self.bits, codebook=self.codebook)
        rms = float(codebook_values(self.codebook, torch.device("cpu")).square().mean().sqrt())
        gain = _exl3_scales.search_gain(matrix, feedback, self.bits, rms, search)
        matrix, states = _ldlq.quantize_bands(matrix.mul_(gain), feedback, search)
        del feedback

        u, v = (u * live_rows / gain, v * live_columns) if suh is None else (u, v * live_columns / gain)
        matrix = rotate_both(matrix).mul_(u[:, None]).mul_(v)[:inputs, :outputs]
        rows, columns = _exl3_scales.refit(matrix, objective, rows_too=suh is None)
        v[:outputs] *= columns
        if suh is not None and problem.sample is not None:
            return pack(states, self.bits), suh, _exl3_scales.range_scales(v * (unit / largest), unit, problem.sample)
        u[:inputs] *= rows * unit
        return pack(states, self.bits), *_exl3_scales.to_float16(u, v)

    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        axes = {suffix: axis for suffix, axis in (("trellis", 1), ("svh", 0), ("bias", 0)) if suffix in ranges[0]}
        return {**ranges[0], **{suffix: torch.cat([r[suffix] for r in ranges], axis) for suffix, axis in axes.items()}}

    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        return read(tensors, inputs, outputs).matrix()

    def stored_bytes(self, inputs: int, outputs: int, has_bias: bool) -> int:
        k, n = padded(inputs), padded(outputs)
        return int(k * n * self.bits) // 8 + 2 * (k + n + n * has_bias) + 4 * (self.codebook in MARKED)

    def working_bytes(self, inputs: int, outputs: int) -> int:
        return 4 * padded(inputs) * (5 * padded(inputs) + 9 * padded(outputs))

    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        return {
            "quant_method": self.name,
            "format": self.name,
            **facts,
            "codebook": self.codebook,
            "out_scales": self.out_scales,
            "tensor_storage": {name: _exl3_config.storage_entry(name, own) for name, own in tensors.items()},
        }, "quantization_config.json"

    def notes(self, outline: Outline) -> list[str]:
        sizes = {name: (layer.inputs, layer.outputs, layer.method.bits) for name, layer in outline.layers.items()}
        return _exl3_config.peer_limits(sizes, outline.hidden_size)
