"""Layers that share their launches: those with one input, such as q, k and v, and a layer's experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ._packed import PackedLinear

Product = Callable[..., list[torch.Tensor]]
"""Gives each layer's output for `x`. With several experts it takes `x [groups, rows, in]` and each group's choice."""


@dataclass(frozen=True)
class Grouped:
    """A kernel package's grouped product, with its weights."""

    function: Product
    weights: Any

    def __call__(self, x: torch.Tensor, choices: torch.Tensor) -> list[torch.Tensor]:
        return self.function(x, self.weights, choices)


class Team:
    """`experts[e]` are one expert's layers. A dense model's team has a single expert."""

    def __init__(self, experts: Sequence[Sequence["PackedLinear"]]) -> None:
        self.experts = experts
        self.forget()
        for layers in experts:
            for layer in layers:
                layer.team = self

    def forget(self) -> None:
        """For when a layer's tensors have changed."""
        self._product: Product | None = None
        self._is_current = False

    def product(self) -> Product | None:
        """None if the layers must run one by one."""
        if not self._is_current and not torch.compiler.is_compiling():
            first, layers = self.experts[0][0], [layer for own in self.experts for layer in own]
            is_ready = all(type(each) is type(first) and each.is_bound() and each.backend != "torch" for each in layers)
            if is_ready and len({layer.device for layer in layers}) == 1:
                with torch.inference_mode(False):
                    self._product = first.together(self.experts)
            self._is_current = True
        return self._product

    def output(self, layer: "PackedLinear", x: torch.Tensor) -> torch.Tensor | None:
        """None if the layer is to compute it alone."""
        return None


class Siblings(Team):
    """While their parent runs, the first computes all outputs, and the others collect theirs if their input is its."""

    def __init__(self, parent: torch.nn.Module, layers: Sequence["PackedLinear"]) -> None:
        super().__init__([layers])
        self._is_open = False
        self._waiting: list[tuple[torch.Tensor, torch.Tensor] | None] = [None] * len(layers)
        parent.register_forward_pre_hook(self._open)
        parent.register_forward_hook(self._close)

    def _open(self, *_: Any) -> None:
        self._is_open = True

    def _close(self, *_: Any) -> None:
        self._is_open = False
        self._waiting[:] = [None] * len(self._waiting)

    def output(self, layer: "PackedLinear", x: torch.Tensor) -> torch.Tensor | None:
        (layers,) = self.experts
        for number in range(1, len(layers)):
            if layer is layers[number]:
                held, self._waiting[number] = self._waiting[number], None
                return held[1] if held is not None and held[0] is x else None
        if not self._is_open or not (torch.compiler.is_compiling() or all(other.is_bound() for other in layers[1:])):
            return None
        if (product := self.product()) is None:
            return None
        own, *others = product(x)
        self._waiting[1:] = [(x, y) for y in others]
        return own
