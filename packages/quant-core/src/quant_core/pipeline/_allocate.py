"""Chooses the rates that lose least within a limit."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ..models._source import Linear
from ._plan import Plan

_CELLS = 1 << 15
_WINDOW = 0.01  # of the limit, within which to land
_TRIES = 8
_LEAST_SHARE = 1 / 16  # of the median sensitivity: what the calibration hardly uses, other text may


def sharing_groups(plan: Plan, inputs: Iterable[Iterable[str]] | None) -> list[list[Linear]]:
    """The linears whose rate is open, together if they run in one launch. `inputs` are those seen to share one."""
    leaders: dict[str, object] = {name: number for number, names in enumerate(inputs or ()) for name in names}
    groups: dict[object, list[Linear]] = defaultdict(list)
    for linear in plan.open:
        guess = linear.name.rpartition(".")[0], linear.in_features
        groups[linear.experts or leaders.get(linear.name, guess)].append(linear)
    return list(groups.values())


def _group_sensitivities(groups: list[list[Linear]], measured: Mapping[str, float]) -> list[float]:
    weights = [sum(linear.weights for linear in group) for group in groups]
    each = [sum(measured.get(x.name, 0) for x in group) / count for group, count in zip(groups, weights, strict=True)]
    typical = statistics.median([own for own in each if own > 0] or [1])
    return [max(own / typical or 1, _LEAST_SHARE) * count for own, count in zip(each, weights, strict=True)]


class _Knapsack:
    """One option for each group, by dynamic programming over the total cost in cells."""

    def __init__(self, costs: list[list[float]], losses: list[list[float]], room: float) -> None:
        self.unit = max(room, 1) / _CELLS
        self._steps = [[round((cost - own[0]) / self.unit) for cost in own] for own in costs]
        size = _CELLS + len(costs)
        self._losses = np.full(size, np.inf)
        self._losses[0], self._choices = 0, []
        for steps, own in zip(self._steps, losses, strict=True):
            table = np.full((len(steps), size), np.inf)
            for row, step, loss in zip(table, steps, own, strict=True):
                row[step:] = self._losses[: max(size - step, 0)] + loss
            self._losses = table.min(0)
            self._choices.append(table.argmin(0).astype(np.uint8))

    def best(self, most: int, window: int) -> tuple[int, list[int]]:
        """The cell and the options of the least loss within the window under `most`, or else anywhere under it."""
        losses = self._losses[: most + 1]
        start = max(len(losses) - window, 0)
        start *= bool(np.isfinite(losses[start:]).any())
        cell = found = start + int(losses[start:].argmin())
        options = []
        for steps, choices in zip(reversed(self._steps), reversed(self._choices), strict=True):
            options.append(int(choices[cell]))
            cell -= steps[options[-1]]
        return found, options[::-1]


def allocate(
    plan: Plan,
    groups: list[list[Linear]],
    sensitivities: Mapping[str, float],
    rates: Callable[[Linear], Iterable[float]],
    cost: Callable[[Linear, float], float],
    total: Callable[[Plan], float],
    limit: float,
) -> Plan:
    """`total` is what must not exceed `limit`, and `cost` a linear's part of it. The lowest rates if nothing fits."""
    options = [sorted(set.intersection(*(set(rates(linear)) for linear in group))) for group in groups]

    def chosen(numbers: list[int]) -> Plan:
        return plan.with_rates(
            {x: own[i] for group, own, i in zip(groups, options, numbers, strict=True) for x in group}
        )

    best = chosen([0] * len(groups))
    if (room := limit - total(best)) <= 0:
        return best
    costs = [[sum(cost(x, rate) for x in group) for rate in own] for group, own in zip(groups, options, strict=True)]
    losses = [
        [weight * plan.methods[group[0]].changed(bits=rate).relative_error() for rate in own]
        for group, own, weight in zip(groups, options, _group_sensitivities(groups, sensitivities), strict=True)
    ]
    knapsack = _Knapsack(costs, losses, min(room, sum(own[-1] - own[0] for own in costs)))
    most, window = _CELLS + len(groups), 1 + int(_WINDOW * limit / knapsack.unit)
    for attempt in range(_TRIES):  # cells are rounded, and the total may hold more than the costs
        cell, numbers = knapsack.best(most, window)
        if (excess := total(found := chosen(numbers)) - limit) <= 0:
            return found
        most = max(cell - int(excess / knapsack.unit) - 4**attempt, 0)
    return best
