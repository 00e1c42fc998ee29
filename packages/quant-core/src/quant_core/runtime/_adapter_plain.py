"""Adapters on modules that are not quantized. Nothing is merged, so their parameters stay what the files hold."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..models._experts import LoopedExperts
from ..models._linears import is_linear
from ._adapter import LowRank


class _Adapted(nn.Module):
    adapter: LowRank

    def __init__(self, module: nn.Module, adapter: LowRank) -> None:
        vars(self).update(vars(module), adapter=adapter)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.adapter.move(fn)
        return super()._apply(fn, recurse)


class AdaptedLinear(_Adapted, nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.adapter.added(super().forward, x)


class AdaptedConv1D(_Adapted, Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.adapter.added(super().forward, x)


class _AdaptedWeight(_Adapted):
    """For a module that does more than the product, such as a router. Only its own forward sees the update."""

    _is_running = False

    @property
    def weight(self) -> Any:
        own: Any = self._parameters["weight"]
        return own.addmm(self.adapter.b.to(own), self.adapter.a.to(own)) if self._is_running else own

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.adapter.follow(x.device)
        self._is_running = True
        try:
            return super().forward(x, *args, **kwargs)
        finally:
            self._is_running = False


@functools.cache
def _with_adapted_weight(kind: type) -> Any:
    return type(f"Adapted{kind.__name__}", (_AdaptedWeight, kind), {})


def adapted_module(module: nn.Module, adapter: LowRank) -> nn.Module:
    """It takes over the module's parameters."""
    if not is_linear(module):
        kind: type = type(module)
        return _with_adapted_weight(kind)(module, adapter)
    return (AdaptedConv1D if isinstance(module, Conv1D) else AdaptedLinear)(module, adapter)


class AdaptedExperts(LoopedExperts):
    def __init__(self, stacked: Any) -> None:
        super().__init__(stacked)
        self.adapters: dict[tuple[int, int], LowRank] = {}
        """By the expert's number and that of its projection."""

    def project(self, expert: int, projection: int, x: torch.Tensor) -> torch.Tensor:
        product = functools.partial(super().project, expert, projection)
        return adapter.added(product, x) if (adapter := self.adapters.get((expert, projection))) else product(x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for adapter in self.adapters.values():
            adapter.move(fn)
        return super()._apply(fn, recurse)


def updates_in(model: nn.Module) -> Iterator[LowRank]:
    """Those of packed layers too."""
    for module in model.modules():
        if isinstance(module, AdaptedExperts):
            yield from module.adapters.values()
        elif isinstance(adapter := vars(module).get("adapter"), LowRank):
            yield adapter
