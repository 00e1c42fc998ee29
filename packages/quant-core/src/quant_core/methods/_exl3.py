"""The EXL3 method: scale, rotate, search the trellis with error feedback, and refit the scales."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch.nn.functional import pad

from ..formats import _exl3_config
from ..formats._exl3 import Exl3Weight, read
from ..formats._trellis import BLOCK, MULTIPLIERS, RATES, TILE, Codebook, codebook_values, pack, padded
from . import _exl3_frame, _exl3_noise, _exl3_scales, _ldlq, _viterbi
from ._base import Outline, Problem, Solution, header
from ._stacking import StackingMethod

BAND_TILES = {"cuda": 8 * 132}
"""The most tiles in a stack's band. A multiprocessor searches one at a time, and an H100 has 132."""
_BEAM = 48  # above 4 bits, it would save no time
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
    uses_fisher: ClassVar[bool] = True
    scales_inputs: ClassVar[bool] = True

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
        frames, matrices, feedbacks, sides = _exl3_frame.enter(problems, self.drift, _OUTPUT_POWERS[self.out_scales])
        beam = _BEAM if problems[0].hurried and self.bits <= 4 else None
        search = functools.partial(_viterbi.search, bits=self.bits, codebook=self.codebook, beam=beam)
        rms = float(codebook_values(self.codebook, torch.device("cpu")).square().mean().sqrt())
        gains = _exl3_scales.search_gains(matrices, _ldlq.growths(feedbacks, sides), self.bits, rms, search)
        matrices.mul_(matrices.new_tensor(gains)[:, None, None])
        if sides is None:
            states = _ldlq.quantize_bands(matrices, feedbacks, search)
        else:
            states = _ldlq.quantize_diagonals(matrices, feedbacks, sides, search)
        del feedbacks, sides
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

    def rescaled(
        self, tensors: Mapping[str, torch.Tensor], inputs: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        scales = {"suh": inputs, "svh": outputs}
        return {**tensors, **{s: (tensors[s] * pad(own, (0, -len(own) % BLOCK))).half() for s, own in scales.items()}}

    def headers(self, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
        k, n = padded(inputs), padded(outputs)
        trellis = header(torch.int16, k // TILE, n // TILE, int(TILE * self.bits))
        suh, svh = header(torch.float16, k), header(torch.float16, n)
        return Exl3Weight(trellis, suh, svh, svh if has_bias else None, self.codebook, inputs, outputs).tensors()

    def relative_error(self) -> float:
        return 1 / (4**self.bits - 2)  # feedback adds to what it has to quantize

    def shaped_noise(self, weight: torch.Tensor, hessian: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return _exl3_noise.along_inputs(weight, hessian, noise, _OUTPUT_POWERS[self.out_scales])

    def weighed_gradients(
        self, weight: torch.Tensor, fisher: torch.Tensor | None, gradients: torch.Tensor
    ) -> torch.Tensor:
        return _exl3_noise.along_outputs(weight, fisher, gradients, _OUTPUT_POWERS[self.out_scales])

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
