"""All that solving one block gives, and the parcel in which it is kept."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from ._parcel import Parcel
from ._report import ModuleReport

_CHANGES, _ADAPTERS = "change:", "adapter:"
Layers = dict[str, dict[str, torch.Tensor]]


def flat(layers: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {f"{name}.{suffix}": tensor for name, tensors in layers.items() for suffix, tensor in tensors.items()}


def by_layer(tensors: Mapping[str, torch.Tensor]) -> Layers:
    layers: Layers = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, suffix = key.rpartition(".")
        layers[name][suffix] = tensor
    return dict(layers)


@dataclass
class SolvedBlock:
    tensors: Layers = field(default_factory=dict)
    """By stored name and suffix."""
    reports: list[ModuleReport] = field(default_factory=list)
    changes: dict[str, torch.Tensor] = field(default_factory=dict)
    """What was folded into the block before it was solved."""
    adapters: Layers = field(default_factory=dict)
    """`down` and `up`, by the model's name."""
    fishers: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """What it is solved with, by name. They are not stored."""

    def parcel(self) -> Parcel:
        tensors = flat(self.tensors) | {_CHANGES + key: value for key, value in self.changes.items()}
        tensors |= {_ADAPTERS + key: value for key, value in flat(self.adapters).items()}
        return Parcel([dataclasses.asdict(report) for report in self.reports], tensors)

    @classmethod
    def from_parcel(cls, parcel: Parcel) -> Self:
        tensors = dict(parcel.tensors)

        def taken(prefix: str) -> dict[str, torch.Tensor]:
            return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}

        changes, adapters = taken(_CHANGES), by_layer(taken(_ADAPTERS))
        return cls(by_layer(tensors), [ModuleReport(**fields) for fields in parcel.info], changes, adapters)
