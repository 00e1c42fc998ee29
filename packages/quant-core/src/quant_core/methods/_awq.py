"""The AWQ method: input scales that the layer before absorbs, a clipped grid, and AWQ's layout."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from ..formats import _integer_layouts
from ..formats._integer_layouts import Layout
from ..formats._integer_peers import SIDE_FILE, size_limits
from . import _rounding, _scaling
from ._base import Outline, Problem, Solution
from ._four_bit import FourBitMethod
from ._integer import GROUP_SIZES, LayoutMethod


@dataclass(frozen=True)
class AWQ(FourBitMethod, LayoutMethod):
    """Settings for the AWQ format and method, which have 4 bits.

    `group_size` is 32, 64, 128, or -1 for one scale per output. With `sym`, all zero points are 8.
    `feedback` passes each rounding error on to the later inputs, as GPTQ does; without it, weights are rounded to
    nearest, as in the paper. `drift` is the share of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "awq"
    folds: ClassVar[bool] = True
    group_sizes: ClassVar[tuple[int, ...]] = (*GROUP_SIZES, -1)

    _: dataclasses.KW_ONLY
    sym: bool = False
    feedback: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_among("sym", (True, False))
        self._require_among("feedback", (True, False))

    @property
    def layout(self) -> Layout:
        return Layout(_integer_layouts.AWQ, 4, self.group_size, False)

    def settled(self, outline: Outline) -> dict[str, Self]:
        """Most readers know one group size for a model, so it is lowered to one that divides every width."""
        widths = {layer.inputs for layer in outline.layers.values() if layer.inputs % GROUP_SIZES[-1] == 0}
        most = next(size for size in GROUP_SIZES if not any(width % size for width in widths))
        return {
            name: layer.method.changed(group_size=min(layer.method.group_size, most))
            for name, layer in outline.layers.items()
        }

    def input_factors(self, weight: torch.Tensor, inputs: torch.Tensor, ties: torch.Tensor) -> torch.Tensor:
        weight, energies = _scaling.some_columns(weight), inputs.square().mean(0)
        energies = _scaling.left_by_feedback(energies) if self.feedback else energies

        def cost(factors: torch.Tensor) -> torch.Tensor:
            return _scaling.weight_noise(weight * factors[:, None], energies / factors**2, self.group_size, self.sym)

        return _scaling.best_factors(weight, energies, ties, cost)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        recipe = _rounding.Recipe(4, self.group_size, self.sym, self.drift, feedback=self.feedback)
        for own in _rounding.rounded(problems, recipe):
            yield own.solution(_integer_layouts.write(own.weight, self.layout))

    def notes(self, outline: Outline) -> list[str]:
        layers, notes = outline.layers, []
        sizes = {layer.method.group_size for layer in layers.values()}
        if len(sizes) > 1:
            notes.append("vLLM needs one group size for an AWQ model. For it, run: quant export MODEL OUT --format awq")
        elif any(layer.inputs % self.group_size for layer in layers.values()) and sizes != {self.group_size}:
            notes.append(f"Groups of {self.group_size} do not divide every layer's inputs, so all are {min(sizes)}.")
        return notes + size_limits({name: (layer.inputs, layer.outputs) for name, layer in layers.items()})

    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        skipped = [name for name in outline.plain if name != outline.head]
        own = {"version": "gemm", "zero_point": True, "modules_to_not_convert": skipped or None}
        return self._shared_config(outline, facts, self.name, "gemm") | own, SIDE_FILE
