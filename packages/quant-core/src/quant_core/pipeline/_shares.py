"""Cuts a stage's linears into ranges of columns, and deals those out to the ranks."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..methods._base import Method
from ..methods._stacking import StackingMethod
from ..models._source import Linear

COLUMN_STEP = 128
"""Every format's tiles, words and rotations divide this."""
LEAST_HEAD_RANGE = 1 << 21
BATCH_FLOATS = {"cpu": 1 << 22, "cuda": 1 << 27}
"""Of weights and Hessians, in the experts that are solved together."""


@dataclass(frozen=True)
class Share:
    linear: Linear
    start: int
    end: int

    @property
    def weights(self) -> int:
        return self.linear.in_features * (self.end - self.start)

    @property
    def is_whole(self) -> bool:
        return self.end - self.start == self.linear.out_features


def range_limit(linears: Collection[Linear]) -> int:
    """The most weights in one solve. The head is cut down to the size of a block's largest linear."""
    return max([LEAST_HEAD_RANGE, *(linear.weights for linear in linears if linear.block is not None)])


def cut(linears: Sequence[Linear], ranks: int, limit: int) -> list[Share]:
    """Only a linear that is over the limit, or over one rank's part of the stage, is cut."""
    most = min(limit, sum(linear.weights for linear in linears) / ranks)
    shares = []
    for linear in linears:
        steps = math.ceil(linear.out_features / COLUMN_STEP)
        count = min(steps, math.ceil(linear.weights / most))
        edges = [min(steps * i // count * COLUMN_STEP, linear.out_features) for i in range(count + 1)]
        shares += [Share(linear, start, end) for start, end in itertools.pairwise(edges)]
    return shares


def deal(shares: Sequence[Share], ranks: int) -> dict[Share, int]:
    """Each share's rank: the largest go first, to whoever has least."""
    loads, owners = [0] * ranks, {}
    for share in sorted(shares, key=lambda share: -share.weights):
        owners[share] = loads.index(min(loads))
        loads[owners[share]] += share.weights
    return owners


def batch_size(method: Method, group: Sequence[Linear], device_type: str) -> int:
    """How many groups of linears like this one make a batch. It must not follow the memory: rounding follows it."""
    inputs = group[0].in_features
    if not method.solves_together:
        return 1
    if isinstance(method, StackingMethod):
        return max(min(method.stack_size(inputs, x.out_features, device_type) for x in group) // len(group), 1)
    return max(BATCH_FLOATS.get(device_type, 0) // (inputs * (inputs + sum(x.out_features for x in group))), 1)


def tasks(groups: Sequence[Sequence[Linear]], ranks: int, limit: int, batch: int) -> list[tuple[int, list[Share]]]:
    """For groups of linears that share an input: each call of the method, with its rank."""
    if len(groups) >= max(ranks, 2):
        batches = [groups[start : start + batch] for start in range(0, len(groups), batch)]
        whole = [[Share(linear, 0, linear.out_features) for group in own for linear in group] for own in batches]
        return [(number % ranks, shares) for number, shares in enumerate(whole)]
    shares = cut([linear for group in groups for linear in group], ranks, limit)
    owners = deal(shares, ranks)
    if any(share.linear.block is None for share in shares):
        return [(owners[share], [share]) for share in shares]
    return [(rank, own) for rank in range(ranks) if (own := [share for share in shares if owners[share] == rank])]
