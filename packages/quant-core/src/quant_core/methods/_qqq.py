"""The QQQ method (Zhang et al., 2024): smoothed inputs, error feedback, and scales that widen 4 bits to int8."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from .._errors import some
from ..formats import _qqq
from ..formats._integer import IntegerWeight
from ..formats._integer_peers import SIDE_FILE
from . import _rounding, _scaling
from ._base import Layer, Outline, Problem, Solution, header
from ._four_bit import FourBitMethod
from ._integer import side_by_side

_SAMPLED_TOKENS = 256


def _widened(weight: IntegerWeight) -> _qqq.QqqWeight:
    """Each output's largest step becomes 16, so that the codes span int8."""
    codes, steps = weight.codes().to(torch.uint8), weight.scales.float()
    unit = steps.amax(0) / 16
    return _qqq.pack(codes, (steps / unit).half() if len(steps) > 1 else None, unit, weight.bias)


@dataclass(frozen=True)
class QQQ(FourBitMethod):
    """Settings for the QQQ format and method: 4-bit weights, for activations that are rounded to int8.

    `group_size` is 128, or -1 for one scale per output. `drift` is the share of earlier layers' error
    that each layer sets out to repair.
    """

    name: ClassVar[str] = "qqq"
    folds: ClassVar[bool] = True
    group_sizes: ClassVar[tuple[int, ...]] = (_qqq.GROUP, -1)

    def settled(self, outline: Outline) -> dict[str, Self]:
        def fitted(layer: Layer) -> Any:
            return layer.method.changed(group_size=-1) if layer.inputs % _qqq.GROUP else layer.method

        return {name: fitted(layer) for name, layer in outline.layers.items()}

    def input_factors(self, weight: torch.Tensor, inputs: torch.Tensor, ties: torch.Tensor) -> torch.Tensor:
        """A token's largest input sets the step of all its others, so both roundings count."""
        weight, energies = _scaling.some_columns(weight), _scaling.left_by_feedback(inputs.square().mean(0))
        sizes, gains = inputs[:: -(-len(inputs) // _SAMPLED_TOKENS) | 1].abs(), weight.square().sum(1)

        def cost(factors: torch.Tensor) -> torch.Tensor:
            weights = _scaling.weight_noise(weight * factors[:, None], energies / factors**2, self.group_size, True)
            steps = (sizes / factors).amax(1) / 127
            return weights + steps.square().mean() / 12 * (gains @ factors**2)

        return _scaling.best_factors(weight, energies, ties, cost)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        for own in _rounding.rounded(problems, _rounding.Recipe(4, self.group_size, True, self.drift)):
            stored = _widened(own.weight)
            yield own.solution(stored.tensors(), stored.matrix())

    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return side_by_side(ranges)

    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        return _qqq.read(tensors, inputs, outputs).matrix()

    def rescaled(
        self, tensors: Mapping[str, torch.Tensor], inputs: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return {**tensors, "s_channel": tensors["s_channel"] * _qqq.in_stored_order(outputs)}

    def headers(self, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
        k, n = _qqq.padded(inputs, outputs)
        groups = (k // _qqq.GROUP, n) if 0 < self.group_size < k else (0,)
        bias = header(torch.float16, outputs) if has_bias else None
        words, s_channel = header(torch.int32, k // _qqq.INPUT_STEP, 2 * n), header(torch.float32, 1, n)
        return _qqq.QqqWeight(words, s_channel, header(torch.float16, *groups), bias, inputs, outputs).tensors()

    def notes(self, outline: Outline) -> list[str]:
        layers, notes = outline.layers, []
        if whole := [name for name, layer in layers.items() if self.group_size > 0 and layer.inputs % _qqq.GROUP]:
            inputs = layers[whole[0]].inputs
            notes.append(f"Groups of 128 do not divide {inputs} inputs, so there is one group in {some(whole, 1)}.")
        if ragged := [name for name, layer in layers.items() if layer.inputs % 64 or layer.outputs % 64]:
            notes.append(f"GPTQModel cannot load QQQ in sizes that are not multiples of 64 ({some(ragged, 1)}).")
        return notes

    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        return self._shared_config(outline, facts, _qqq.NAME, _qqq.NAME) | {"wbits": 4, "sym": True}, SIDE_FILE
