"""The EXL3 method: scale, rotate, search the trellis with error feedback, and refit the scales."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from ..formats import _exl3_config
from ..formats._exl3 import MARKED, Exl3Weight, read
from ..formats._trellis import MULTIPLIERS, RATES, TILE, Codebook, codebook_values, pack, padded
from . import _exl3_frame, _exl3_scales, _ldlq, _viterbi
from ._base import Outline, Problem, Solution
from ._stacking import StackingMethod

BAND_TILES = {"cuda": 8 * 132}
"""The most tiles in a stack's band. A multiprocessor searches one at a time, and an H100 has 132."""
_STACK_FLOATS = 1 << 28  # of weights and Hessians
# Without knowing which outputs matter, the square root of a column's RMS minimises the total error.
_OUTPUT_POWERS = {"auto": 0.5, "always": 1.0, "never": 0.0}


@dataclass(frozen=True)
class EXL3(StackingMethod):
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

    def stack_size(self, inputs: int, outputs: int, device_type: str) -> int:
        k, n = padded(inputs), padded(outputs)
        return max(min(BAND_TILES.get(device_type, 0) // (n // TILE), _STACK_FLOATS // (k * (k + n))), 1)

    def _solve_stack(self, problems: list[Problem]) -> list[Solution]:
        frames, matrices, feedbacks = _exl3_frame.enter(problems, self.drift, _OUTPUT_POWERS[self.out_scales])
        search = functools.partial(_viterbi.search, bits=self.bits, codebook=self.codebook)
        rms = float(codebook_values(self.codebook, torch.device("cpu")).square().mean().sqrt())
        gains = _exl3_scales.search_gains(matrices, feedbacks, self.bits, rms, search)
        states = _ldlq.quantize_bands(matrices.mul_(matrices.new_tensor(gains)[:, None, None]), feedbacks, search)
        del feedbacks
        trellises = pack(states, self.bits)
        del states
        scales = [frame.stored_scales(matrices[i], gains[i]) for i, frame in enumerate(frames)]
        del matrices
        solutions = []
        for frame, trellis, (suh, svh) in zip(frames, trellises, scales, strict=True):
            stored = Exl3Weight(trellis.clone(), suh, svh, frame.bias, self.codebook, *frame.problem.weight.shape)
            solutions.append(frame.objective.solution(stored.tensors(), stored.matrix()))
        return solutions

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

    def stacked_bytes(self, inputs: int, outputs: int) -> int:
        return 4 * padded(inputs) * (3 * padded(inputs) + 7 * padded(outputs))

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
