"""Weights that lie together, so that one launch serves them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ._launch import MOST_PARTS
from ._layout import STRIP
from ._paro_weight import ParoWeight
from ._qqq_weight import QqqWeight
from ._weight import Weight

AnyWeight = Weight | QqqWeight | ParoWeight


def _kind(weight: AnyWeight) -> tuple[object, ...]:
    if isinstance(weight, ParoWeight):
        return ParoWeight, weight.in_features, weight.table.shape, weight.inner.in_features, weight.table.device
    own = weight.form[2] if isinstance(weight, QqqWeight) else weight.form[2:]
    return type(weight), weight.in_features, own, weight.tensors().keys(), weight.items.device


def _check(experts: Sequence[Sequence[AnyWeight]]) -> None:
    if not experts or not 0 < len(experts[0]) <= MOST_PARTS:
        raise ValueError(f"a bundle needs at least one expert, with 1 to {MOST_PARTS} weights each")
    widths, kind = [weight.out_features for weight in experts[0]], _kind(experts[0][0])
    if any(width % STRIP for width in widths[:-1]):
        raise ValueError(f"the weights have {widths} outputs; all but the last must be multiples of {STRIP}")
    for weights in experts:
        if [weight.out_features for weight in weights] != widths:
            raise ValueError(f"the first expert's weights have {widths} outputs, and so must every expert's")
        if any(_kind(weight) != kind for weight in weights):
            raise ValueError(
                "the weights differ in inputs, bits, groups, zero points, bias, act-order, format, rounds or device"
            )
        orders = [weight.order for weight in weights if isinstance(weight, Weight) and weight.order is not None]
        if not all(order.equal(orders[0]) for order in orders[1:]):
            raise ValueError("the weights of one expert differ in their g_idx")


def _same_rotation(first: ParoWeight, second: ParoWeight) -> bool:
    pairs = zip(first.rotation().values(), second.rotation().values(), strict=True)
    return all(own.dtype == other.dtype and own.equal(other) for own, other in pairs)


class Bundle:
    """A copy of `experts[e][p]`: for each expert, up to four weights with one input, such as q, k and v.

    `weights` holds them again as views of the copy, so that the originals can be dropped.
    """

    weights: list[list[Any]]

    def __init__(self, experts: Sequence[Sequence[AnyWeight]]) -> None:
        _check(experts)
        self.kind, self.in_features = type(experts[0][0]), experts[0][0].in_features
        self.widths = [weight.out_features for weight in experts[0]]
        if self.kind is ParoWeight:
            self._stack_rotations(experts)
        else:
            self._join(experts)

    def _join(self, experts: Sequence[Sequence[Any]]) -> None:
        model = experts[0][0]
        *self.cuts, outputs = itertools.accumulate(self.widths)
        self.form = (model.in_features, outputs, *model.form[2:])
        if self.kind is QqqWeight:
            self.form = (*self.form[:3], max(weight.form[3] for weight in itertools.chain(*experts)))
        joined = {}
        for name in model.tensors():
            tensors = [getattr(weight, name) for own in experts for weight in (own[:1] if name == "order" else own)]
            joined[name] = torch.cat(tensors).unflatten(0, (len(experts), -1))
        self.items, self.order, self.bias = joined["items"], joined.get("order"), joined.get("bias")
        self.channel_scales = joined.get("channel_scales")
        second = self.channel_scales if self.kind is QqqWeight else self.order
        self.first = self.items[0], *(None if tensor is None else tensor[0] for tensor in (second, self.bias))

        def views(name: str, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
            cuts = [cut // STRIP for cut in self.cuts] if name == "items" else self.cuts
            return [tensor] * len(self.widths) if name == "order" else tensor.tensor_split(cuts)

        self.weights = []
        for number, weights in enumerate(experts):
            parts = {name: views(name, tensor[number]) for name, tensor in joined.items()}
            changes = [{name: own[part] for name, own in parts.items()} for part in range(len(weights))]
            self.weights.append([dataclasses.replace(w, **own) for w, own in zip(weights, changes, strict=True)])

    def _stack_rotations(self, experts: Sequence[Sequence[Any]]) -> None:
        """One launch rotates x for all parts. They share their product too if they share their rotation."""
        is_shared = all(_same_rotation(own[0], other) for own in experts for other in own[1:])
        runs = [slice(None)] if is_shared else [slice(part, part + 1) for part in range(len(self.widths))]
        self.inner = [Bundle([[weight.inner for weight in own[run]] for own in experts]) for run in runs]
        self.tables = torch.stack([own[run][0].table for own in experts for run in runs])
        self.tables = self.tables.unflatten(0, (len(experts), -1))
        self.weights = [[] for _ in experts]
        for number, (run, inner) in enumerate(zip(runs, self.inner, strict=True)):
            for own, views, tables, found in zip(experts, inner.weights, self.tables, self.weights, strict=True):
                shared = own[run][0].rotation() | {"table": tables[number]}
                found += [dataclasses.replace(w, inner=view, **shared) for w, view in zip(own[run], views, strict=True)]
