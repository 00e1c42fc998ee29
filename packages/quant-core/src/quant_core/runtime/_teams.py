"""Layers that share their launches: those with one input, such as q, k and v, and a layer's experts."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ._adapter import adapted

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
    """`experts[e]` are one expert's layers. A dense model's team has a single expert.

    It holds them weakly, or else a model's memory would be freed only by the collector of cycles.
    """

    def __init__(self, experts: Sequence[Sequence["PackedLinear"]]) -> None:
        self._members = [[weakref.ref(layer) for layer in layers] for layers in experts]
        self.forget()
        for layers in experts:
            for layer in layers:
                layer.team = self

    @property
    def experts(self) -> list[list[Any]]:
        """A layer that no longer exists is None."""
        return [[member() for member in members] for members in self._members]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_members": self.experts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        members = [[type(None) if layer is None else weakref.ref(layer) for layer in own] for own in state["_members"]]
        vars(self).update(state, _members=members)

    def forget(self) -> None:
        """For when a layer's tensors have changed."""
        self._product: Product | None = None
        self._is_current = False

    def product(self) -> Product | None:
        """None if the layers must run one by one."""
        if not self._is_current and not torch.compiler.is_compiling():
            first, *_ = layers = [layer for own in self.experts for layer in own]
            is_alike = first is not None and all(type(each) is type(first) for each in layers)
            is_ready = is_alike and all(each.is_bound() and each.backend != "torch" for each in layers)
            if is_ready and len({layer.device for layer in layers}) == 1:
                with torch.inference_mode(False):
                    product = first.together(self.experts)
                    self._product = product and adapted(product, self.experts)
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
        parent.register_forward_hook(self._close, always_call=True)

    def _open(self, *_: Any) -> None:
        # Compiled activation checkpointing forbids changing anything outside the block.
        if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            self._is_open = True

    def _close(self, *_: Any) -> None:
        if self._is_open:
            self._is_open = False
            self._waiting[:] = [None] * len(self._waiting)

    def output(self, layer: "PackedLinear", x: torch.Tensor) -> torch.Tensor | None:
        if not self._is_open:
            return None
        (layers,) = self.experts
        for number in range(1, len(layers)):
            if layer is layers[number]:
                held, self._waiting[number] = self._waiting[number], None
                return held[1] if held is not None and held[0] is x else None
        # A hook may change the input in place.
        if layer is not layers[0] or any(each is None or each.is_hooked() for each in layers):
            return None
        if not (torch.compiler.is_compiling() or all(other.is_bound() for other in layers[1:])):
            return None
        if (product := self.product()) is None:
            return None
        own, *others = product(x)
        self._waiting[1:] = [(x, y) for y in others]
        return own
