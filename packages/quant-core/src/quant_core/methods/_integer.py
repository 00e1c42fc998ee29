"""What the methods for integer formats share, and the simplest of them: round to nearest."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch

from .._errors import QuantError, about, some
from ..formats import _integer_layouts, _integer_peers
from ..formats._integer import group_count, plain_groups
from ..formats._integer_layouts import AWQ, V1, V2, Layout
from . import _grid
from ._base import Layer, Method, Outline, Problem, Solution, header
from ._objective import Objective
from ._rounding import Recipe, Rounded

RATES = (2, 3, 4, 8)
GROUP_SIZES = (128, 64, 32)


def dividing_size(layer: Layer) -> int | None:
    """The largest group size, up to the layer's own, that divides its width."""
    return next((size for size in GROUP_SIZES if size <= layer.method.group_size and layer.inputs % size == 0), None)


def smaller_groups(outline: Outline, size: int) -> list[str]:
    """A note, if some layers could not have groups of that size."""
    layers = outline.layers
    smaller = [name for name, own in layers.items() if own.inputs % size and 0 < own.method.group_size < size]
    if not smaller:
        return []
    inputs, own = layers[smaller[0]].inputs, layers[smaller[0]].method.group_size
    return [f"Groups of {size} do not divide {inputs} inputs, so they are {own} in {some(smaller, 1)}."]


def side_by_side(ranges: Sequence[Mapping[str, torch.Tensor]], shared: Collection[str] = ()) -> dict[str, torch.Tensor]:
    return {
        suffix: first if suffix in shared else torch.cat([own[suffix] for own in ranges], -1)
        for suffix, first in ranges[0].items()
    }


def with_scaled_outputs(tensors: Mapping[str, torch.Tensor], factors: torch.Tensor) -> dict[str, torch.Tensor]:
    return {**tensors, "scales": (tensors["scales"] * factors).half()}


def headers_of(layout: Layout, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
    groups, is_awq = group_count(inputs, layout.group_size), layout.name == AWQ
    return {
        "qweight": header(
            torch.int32, *((inputs, layout.words(outputs)) if is_awq else (layout.words(inputs), outputs))
        ),
        "scales": header(torch.float16, groups, outputs),
        "qzeros": header(torch.int32, groups, layout.words(outputs)),
        **({} if is_awq else {"g_idx": header(torch.int32, inputs)}),
        **({"bias": header(torch.float16, outputs)} if has_bias else {}),
    }


class LayoutMethod(Method):
    """One that stores a plain integer weight."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return side_by_side(ranges, shared=["g_idx"])

    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        return _integer_layouts.read(tensors, self.layout, inputs, outputs).matrix()

    def rescaled(
        self, tensors: Mapping[str, torch.Tensor], inputs: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return with_scaled_outputs(tensors, outputs)

    def headers(self, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
        return headers_of(self.layout, inputs, outputs, has_bias)


@dataclass(frozen=True)
class IntegerMethod(LayoutMethod):
    default_head_bits: ClassVar[float | None] = None

    bits: float = 4
    _: dataclasses.KW_ONLY
    group_size: int = 128
    sym: bool = True
    format: Literal["auto", "gptq", "gptq_v2"] = "auto"

    def __post_init__(self) -> None:
        self._require_between("bits", 2, 8)
        self._require_among("group_size", (*GROUP_SIZES, -1))
        self._require_among("sym", (True, False))
        self._require_among("format", ("auto", V1, V2))
        if self.format == V1 and not self.sym:
            raise QuantError(f"readers disagree on asymmetric zero points in the format {V1}; use {V2}")

    def rates(self) -> tuple[float, ...]:
        return RATES

    def rates_around(self, mean: float) -> tuple[float, ...]:
        """vLLM loads only 4 and 8 bits, and our kernel holds fewer as 4."""
        return tuple(rate for rate in RATES if rate >= 4 or mean < 4)

    @property
    def layout(self) -> Layout:
        name = self.format if self.format != "auto" else V1 if self.sym else V2
        return Layout(name, int(self.bits), self.group_size, self.sym)

    def settled(self, outline: Outline) -> dict[str, Self]:
        """One format for the file, and for each layer a group size that divides its width, if any does."""
        methods = {name: layer.method for name, layer in outline.layers.items()}
        asked = {method.format for method in methods.values()} - {"auto"}
        if len(asked) > 1:
            raise QuantError("a model has one format; do not set it in an override")
        name = asked.pop() if asked else V1 if all(method.sym for method in methods.values()) else V2

        return {
            own: layer.method.changed(group_size=dividing_size(layer) or layer.method.group_size, format=name)
            for own, layer in outline.layers.items()
        }

    def notes(self, outline: Outline) -> list[str]:
        layers = {name: (layer.method.layout, layer.inputs, layer.outputs) for name, layer in outline.layers.items()}
        return _integer_peers.peer_limits(layers, outline.plain) + smaller_groups(outline, self.group_size)

    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        layouts = {name: layer.method.layout for name, layer in outline.layers.items()}
        preferred = dataclasses.replace(self.layout, name=next(iter(layouts.values())).name)
        config = _integer_peers.integer_config(layouts, outline.plain, outline.head, preferred)
        return config | {"meta": {**facts.get("meta", {}), "algorithm": self.name}}, _integer_peers.SIDE_FILE

    def relative_error(self) -> float:
        return (2**self.bits - 1) ** -2


@dataclass(frozen=True)
class RTN(IntegerMethod):
    """Round to nearest, in GPTQ's format. It needs no calibration, and loses the most.

    `bits` is the mean of 2, 3, 4 and 8. `group_size` is 32, 64, 128, or -1 for one scale per output.
    Without `sym`, groups get zero points. `search` clips each group where that lowers its squared error.
    """

    name: ClassVar[str] = "rtn"
    needs_calibration: ClassVar[bool] = False

    search: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_among("search", (True, False))

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        recipe = Recipe(int(self.bits), self.group_size, self.sym)
        for problem in problems:
            weight = problem.weight
            importance = weight.new_ones(len(weight)) if self.search else None
            with about(problem.name):
                grid = _grid.fit(weight, self.group_size, recipe.bits, self.sym, importance)
            codes = grid.nearest(weight, plain_groups(len(weight), self.group_size, weight.device), recipe.bits)
            own = Rounded.of(problem, recipe, Objective(weight, weight.new_empty(0), 0.0, None), grid, codes)
            yield own.solution(_integer_layouts.write(own.weight, self.layout))

    def working_bytes(self, inputs: int, outputs: int) -> int:
        return 4 * 6 * inputs * outputs
