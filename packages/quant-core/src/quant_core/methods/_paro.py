"""The ParoQuant method (Liang et al., 2025): learned scales and plane rotations, and then error feedback."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from .._errors import QuantError, some
from ..calibration._statistics import Statistics
from ..formats import _paro
from ..formats._integer_peers import SIDE_FILE
from ..formats._paro import ParoWeight, Rotation
from . import _paro_rotation, _rounding
from ._base import Outline, Problem, Solution, header
from ._four_bit import FourBitMethod
from ._integer import GROUP_SIZES, dividing_size, headers_of, side_by_side, smaller_groups, with_scaled_outputs
from ._scaling import in_groups, some_columns

ROUNDS = 8


def _rotated(problems: list[Problem], rotation: Rotation) -> list[Problem]:
    """The same problems, which share an input, for the rotated input."""
    forward = rotation.matrices()
    backward = forward.mT / rotation.channel_scales.float().view(len(forward), 1, -1).square()

    def times(blocks: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return (blocks @ in_groups(rows, rotation.group_size)).flatten(0, 1)

    hessian = times(forward.mT, times(forward.mT, problems[0].statistics.hessian).T)

    def turned(problem: Problem) -> Problem:
        drift = None if problem.statistics.drift is None else times(forward.mT, problem.statistics.drift)
        statistics = Statistics(problem.statistics.tokens, hessian, drift)
        return dataclasses.replace(problem, weight=times(backward, problem.weight), statistics=statistics)

    return list(map(turned, problems))


@dataclass(frozen=True)
class ParoQuant(FourBitMethod):
    """Settings for the ParoQuant format and method, which have 4 bits.

    `group_size` is 32, 64 or 128, for the scales and the rotations alike. `steps` is how long each rotation is
    trained. `drift` is the share of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "paro"
    group_sizes: ClassVar[tuple[int, ...]] = GROUP_SIZES

    steps: int = dataclasses.field(default=30, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_between("steps", 0, 10_000)
        if self.steps % 1:
            raise QuantError(f"steps is {self.steps!r}; it must be a whole number")
        object.__setattr__(self, "steps", int(self.steps))

    def settled(self, outline: Outline) -> dict[str, Self]:
        return {
            name: layer.method.changed(group_size=dividing_size(layer) or GROUP_SIZES[-1])
            for name, layer in outline.layers.items()
        }

    def _rotation(self, problems: list[Problem]) -> Rotation:
        first = problems[0]
        weight = torch.cat([problem.weight for problem in problems], 1) if first.sample is None else first.sample
        steps = self.steps // 4 if first.hurried else self.steps
        return _paro_rotation.learn(some_columns(weight), first.statistics, self.group_size, ROUNDS, steps, first.seed)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        """Whole linears with one input get one rotation, so that they can share it when they run."""
        problems = list(problems)
        turned: dict[int, tuple[Problem, Rotation]] = {}
        for sharing in _rounding.sharing_an_input(problems):
            whole = [problem for problem in sharing if problem.sample is None]
            for own in filter(None, [whole, *([problem] for problem in sharing if problem.sample is not None)]):
                rotation = self._rotation(own)
                turned |= {id(old): (new, rotation) for old, new in zip(own, _rotated(own, rotation), strict=True)}
        recipe = _rounding.Recipe(4, self.group_size, False, self.drift)
        for problem, result in zip(
            problems, _rounding.rounded((turned[id(p)][0] for p in problems), recipe), strict=True
        ):
            yield result.solution(ParoWeight(turned[id(problem)][1], result.weight, len(problem.weight)).tensors())

    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        if not all(own[suffix].equal(ranges[0][suffix]) for own in ranges for suffix in _paro.ROTATION_SUFFIXES):
            raise QuantError("the ranks learned different rotations for one linear; they need the same hardware")
        return side_by_side(ranges, shared=_paro.ROTATION_SUFFIXES)

    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        return _paro.read(tensors, inputs, outputs).matrix()

    def rescaled(
        self, tensors: Mapping[str, torch.Tensor], inputs: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return with_scaled_outputs(tensors, outputs)

    def headers(self, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
        k = inputs + -inputs % self.group_size
        shapes = header(torch.float16, 1, k), header(torch.int16, ROUNDS, k), header(torch.float16, ROUNDS, k // 2)
        inner = headers_of(_paro.layout_of(self.group_size), k, outputs, has_bias)
        return inner | Rotation(*shapes, self.group_size).tensors()

    def working_bytes(self, inputs: int, outputs: int) -> int:
        learning = _paro_rotation.working_bytes(inputs, self.group_size, ROUNDS)
        return super().working_bytes(inputs, outputs) + 4 * inputs * (inputs + 2 * outputs) + learning

    def notes(self, outline: Outline) -> list[str]:
        notes = smaller_groups(outline, self.group_size)
        if ragged := [name for name, layer in outline.layers.items() if layer.inputs % 32 or layer.outputs % 8]:
            notes.append(f"GPTQModel cannot load ParoQuant layers that need padding ({some(ragged, 1)}).")
        return notes

    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        # GPTQModel wants to be told that there are no zero points, and then reads them.
        own = {"zero_point": False, "krot": ROUNDS}
        return self._shared_config(outline, facts, _paro.NAME, _paro.NAME) | own, SIDE_FILE
