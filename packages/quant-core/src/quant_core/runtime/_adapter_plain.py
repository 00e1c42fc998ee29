"""Adapters on modules that are not quantized. Nothing is merged, so their parameters stay what the files hold."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..models._experts import LoopedExperts
from ._adapter import LowRank


class _Adapted(nn.Module):
    adapter: LowRank

    def __init__(self, linear: nn.Module, adapter: LowRank) -> None:
        vars(self).update(vars(linear), adapter=adapter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.adapter.added(x, super().forward(x))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.adapter.move(fn)
        return super()._apply(fn, recurse)


class AdaptedLinear(_Adapted, nn.Linear):
    pass


class AdaptedConv1D(_Adapted, Conv1D):
    pass


def adapted_linear(linear: nn.Module, adapter: LowRank) -> nn.Module:
    return (AdaptedConv1D if isinstance(linear, Conv1D) else AdaptedLinear)(linear, adapter)


class AdaptedExperts(LoopedExperts):
    def __init__(self, stacked: Any) -> None:
        super().__init__(stacked)
        self.adapters: dict[tuple[int, int], LowRank] = {}
        """By the expert's number and that of its projection."""

    def project(self, expert: int, projection: int, x: torch.Tensor) -> torch.Tensor:
        y = super().project(expert, projection, x)
        return adapter.added(x, y) if (adapter := self.adapters.get((expert, projection))) else y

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
