"""A layer's packed experts, in a fixed number of launches and without the host reading the routing."""

import functools
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, Self

import torch

from ..models._experts import SplitExperts
from ._adapter_peft import split_joined
from ._teams import Product, Team

_MOST_SLOTS = 1 << 22
STACKED_ON = {"cuda"}
"""A CPU loses nothing by the loop, and stacking would copy its mapped files."""


@functools.cache
def _has_tiles(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) == (9, 0)


def grouped_slots(choices: torch.Tensor, experts: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts slots into groups of `rows` that have one expert each. Gives the groups' choices and the slots' places.

    The number of groups is the most that any routing needs. Those left over choose no expert.
    """
    slots = len(choices)
    numbers = torch.arange(slots + experts + 2, device=choices.device)
    ordered, order = choices.clamp(0, experts).sort(stable=True)
    starts = torch.searchsorted(ordered, numbers[: experts + 2])
    counts = (starts.diff() + rows - 1) // rows
    ends = counts.cumsum(0)
    places = ((ends - counts) * rows - starts[:-1])[ordered] + numbers[:slots]
    groups = numbers[: min(slots, slots // rows + experts + 1)]
    return torch.searchsorted(ends, groups, right=True), torch.empty_like(places).scatter_(0, order, places)


class _Snapshot:
    """Tells whether any of hundreds of layers has since been replaced, hooked or given another forward or tensor.

    Every eager call asks, so the loops are not Python's.
    """

    def __init__(self, children: list[dict[str, Any]], layers: list[Any]) -> None:
        self._children, self._copies = children, list(map(dict, children))
        self._hooks = [hooks for layer in layers for hooks in (layer._forward_hooks, layer._forward_pre_hooks)]
        self._layers, self._sizes = layers, list(map(len, map(vars, layers)))
        self._buffers = [layer._buffers for layer in layers]
        self._tensors = list(chain.from_iterable(map(dict.values, self._buffers)))

    def holds(self) -> bool:
        return (
            self._children == self._copies
            and not any(self._hooks)
            and self._sizes == list(map(len, map(vars, self._layers)))
            and all(map(is_, self._tensors, chain.from_iterable(map(dict.values, self._buffers))))
        )


class RoutedExperts(SplitExperts):
    """Falls back on the loop for gradients and float32, and for experts that differ, are hooked or are wrapped."""

    _teams: tuple[Team, ...] = ()
    _most_slots = 0
    _checked: _Snapshot | None = None

    def form_teams(self) -> None:
        rows: list[list[Any]] = [[expert.get_submodule(name) for name in self.names] for expert in self]
        if len(rows) == 1:
            return
        self._teams = Team([own[:-1] for own in rows]), Team([own[-1:] for own in rows])
        self._members = rows
        self._stack()

    def _stack(self) -> list[Product | None]:
        first = self._members[0][0]
        # Only Hopper's kernels share a decoding among many rows of a group.
        self._most_slots = _MOST_SLOTS if _has_tiles(first.device) else 24 * self.num_experts
        return [team.product() for team in self._teams if first.is_bound() and first.device.type in STACKED_ON]

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _is_untouched(self) -> bool:
        if not self._teams:
            return False
        if self._checked is None or not self._checked.holds():
            self._checked = None
            layers = list(chain.from_iterable(self._members))
            if [list(expert._modules.values()) for expert in self] != self._members or not all(
                layer.is_bound() and not layer.is_hooked() for layer in layers
            ):
                return False
            self._checked = _Snapshot([self._modules, *(expert._modules for expert in self)], layers)
        return True

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        is_plain = hidden_states.dtype != torch.float32 and not (
            hidden_states.requires_grad and torch.is_grad_enabled()
        )
        products = []
        if is_plain and self._is_untouched():
            products = [team.product() for team in self._teams] if torch.compiler.is_compiling() else self._stack()
        inward, down = products or (None, None)
        if inward is None or down is None or not 0 < top_k_index.numel() <= self._most_slots:
            return super().forward(hidden_states, top_k_index, top_k_weights)

        def run(x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
            inner = self.activate([y.flatten(0, 1) for y in inward(x, choices)])
            return down(inner.unflatten(0, x.shape[:2]), choices)[0].flatten(0, 1)

        (tokens, top), choices = top_k_index.shape, top_k_index.flatten().long()
        if (slots := tokens * top) <= max(self.num_experts, top):
            y = run(hidden_states[:, None].expand(-1, top, -1).reshape(slots, 1, -1), choices)
        else:
            rows = 16 if slots <= 24 * self.num_experts else 64 if slots <= 256 * self.num_experts else 128
            choices, places = grouped_slots(choices, self.num_experts, rows)
            sources = places.new_zeros(len(choices) * rows).scatter_(
                0, places, torch.arange(slots, device=places.device) // top
            )
            y = run(hidden_states[sources].unflatten(0, (-1, rows)), choices)[places]
        return (y.unflatten(0, (tokens, top)) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        split_joined(self, self.names, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._checked = None
        super()._apply(fn, recurse)
        if self._teams:
            self._stack()
        return self
