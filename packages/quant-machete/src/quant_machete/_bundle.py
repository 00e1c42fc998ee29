"""Weights that lie together, so that one launch serves them."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch

from ._layout import STRIP
from ._weight import Weight

MOST_PARTS = 4


def _kind(weight: Weight) -> tuple[object, ...]:
    return weight.form[0], weight.form[2:], weight.bias is None, weight.order is None, weight.items.device


def _check(experts: Sequence[Sequence[Weight]]) -> None:
    if not experts or not 0 < len(experts[0]) <= MOST_PARTS:
        raise ValueError(f"a bundle needs at least one expert, with 1 to {MOST_PARTS} weights each")
    widths = [weight.out_features for weight in experts[0]]
    if any(width % STRIP for width in widths[:-1]):
        raise ValueError(f"the weights have {widths} outputs; all but the last must be multiples of {STRIP}")
    for weights in experts:
        if [weight.out_features for weight in weights] != widths:
            raise ValueError(f"the first expert's weights have {widths} outputs, and so must every expert's")
        if any(_kind(weight) != _kind(experts[0][0]) for weight in weights):
            raise ValueError("the weights differ in inputs, bits, groups, zero points, bias, act-order or device")
        if (order := weights[0].order) is not None and not all(
            w.order is None or w.order.equal(order) for w in weights[1:]
        ):
            raise ValueError("the weights of one expert differ in their g_idx")


class Bundle:
    """A copy of `experts[e][p]`: for each expert, up to four weights with one input, such as q, k and v.

    `weights` holds them again as views of the copy, so that the originals can be dropped.
    """

    def __init__(self, experts: Sequence[Sequence[Weight]]) -> None:
        _check(experts)
        model = experts[0][0]
        self.widths = [weight.out_features for weight in experts[0]]
        *self.cuts, outputs = itertools.accumulate(self.widths)
        self.form = (model.in_features, outputs, *model.form[2:])

        def joined(name: str, parts: int = MOST_PARTS) -> torch.Tensor:
            tensors = [getattr(weight, name) for weights in experts for weight in weights[:parts]]
            return torch.cat(tensors).unflatten(0, (len(experts), -1))

        self.items = joined("items")
        self.order = None if model.order is None else joined("order", 1)
        self.bias = None if model.bias is None else joined("bias")
        self.first = self._of(0)
        self.weights = [self._views(number, weights) for number, weights in enumerate(experts)]

    def _of(self, expert: int) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        order, bias = (None if tensor is None else tensor[expert] for tensor in (self.order, self.bias))
        return self.items[expert], order, bias

    def _views(self, expert: int, weights: Sequence[Weight]) -> list[Weight]:
        items, order, bias = self._of(expert)
        parts = items.tensor_split([cut // STRIP for cut in self.cuts])
        biases = [None] * len(parts) if bias is None else bias.tensor_split(self.cuts)
        return [
            dataclasses.replace(weight, items=part, order=order, bias=own)
            for weight, part, own in zip(weights, parts, biases, strict=True)
        ]
