"""Brings weights onto an integer grid, by error feedback in the order of the inputs' importance."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch.nn.functional import pad

from .._errors import QuantError, about
from ..calibration._statistics import Statistics
from ..formats import _bits
from ..formats._integer import IntegerWeight, plain_groups
from . import _grid, _sweep
from ._base import Problem, Solution
from ._objective import Objective, objectives

_UNDERFLOW = "had scales below the range of float16: less precision"


@dataclass(frozen=True)
class Recipe:
    bits: int
    group_size: int
    sym: bool
    drift: float = 0
    act_order: Literal["static", "g_idx", "none"] = "static"
    search: bool = True
    feedback: bool = True


@dataclass(frozen=True)
class Rounded:
    """One problem's result, before a format has stored it."""

    weight: IntegerWeight
    objective: Objective
    underflows: bool

    @classmethod
    def of(
        cls,
        problem: Problem,
        recipe: Recipe,
        objective: Objective,
        grid: _grid.Grid,
        codes: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> Self:
        bias = None if problem.bias is None else problem.bias.half()
        if bias is not None and not bias.isfinite().all():
            raise QuantError(f"{problem.name}: its bias is beyond the range of float16")
        words, zeros = _bits.pack(codes, recipe.bits), None if recipe.sym else grid.zeros.to(torch.uint8)
        weight = IntegerWeight(
            words, grid.scales.half(), zeros, groups, bias, recipe.bits, recipe.group_size, len(codes)
        )
        return cls(weight, objective, grid.underflows)

    def solution(self, tensors: dict[str, torch.Tensor], matrix: torch.Tensor | None = None) -> Solution:
        """`matrix` is what the tensors stand for, if that is not the weight exactly."""
        solution = self.objective.solution(tensors, self.weight.matrix() if matrix is None else matrix)
        lost = self.underflows or (solution.error > 0.99 and solution.energy > 0)
        return dataclasses.replace(solution, fallback=_UNDERFLOW) if lost else solution


@dataclass
class _Matrix:
    """The problems that share an input, side by side."""

    problems: list[Problem]
    objective: Objective
    order: torch.Tensor
    feedback: torch.Tensor | None
    groups: torch.Tensor
    grid: _grid.Grid


def sharing_an_input(problems: Iterable[Problem]) -> list[list[Problem]]:
    sharing = defaultdict(list)
    for problem in problems:
        sharing[id(problem.statistics.hessian)].append(problem)
    return list(sharing.values())


def rounded(problems: Iterable[Problem], recipe: Recipe) -> list[Rounded]:
    """In the same order."""
    problems, batches = list(problems), defaultdict(list)
    for own in sharing_an_input(problems):
        with about(own[0].name):
            matrix = _prepare(own, recipe)
        batches[matrix.objective.target.shape].append(matrix)
    results: dict[int, Rounded] = {}
    for batch in batches.values():
        nearest = (own.grid.nearest(own.objective.target, own.groups, recipe.bits) for own in batch)
        for matrix, codes in zip(batch, _swept(batch, recipe.bits) if recipe.feedback else nearest, strict=True):
            results |= _apart(matrix, codes, recipe)
    return [results[id(problem)] for problem in problems]


def working_bytes(inputs: int, outputs: int) -> int:
    return 4 * inputs * (4 * inputs + 8 * outputs)


def _prepare(problems: list[Problem], recipe: Recipe) -> _Matrix:
    first, drifts = problems[0].statistics, [problem.statistics.drift for problem in problems]
    drift = None if first.drift is None else torch.cat([part for part in drifts if part is not None], 1)
    weight = torch.cat([problem.weight for problem in problems], 1)
    activity = first.hessian.diagonal()
    order = (activity * (recipe.act_order != "none")).argsort(descending=True, stable=True)
    goals = objectives(weight, Statistics(first.tokens, first.hessian, drift), recipe.drift)
    if recipe.feedback:
        attempts = ((goal, _sweep.feedback_matrix(goal.hessian, order)) for goal in goals)
        objective, feedback = next((goal, found) for goal, found in attempts if found is not None)
    else:
        objective, feedback = next(goals), None

    groups, target = plain_groups(len(weight), recipe.group_size, weight.device), objective.target
    importance = objective.hessian.diagonal()
    if recipe.act_order == "g_idx":
        groups, target, importance = groups[order.argsort()], target[order], importance[order]
    grid = _grid.fit(target, recipe.group_size, recipe.bits, recipe.sym, importance if recipe.search else None)
    return _Matrix(problems, objective, order, feedback, groups, grid)


def _swept(batch: list[_Matrix], bits: int) -> list[torch.Tensor]:
    """Each matrix's codes."""
    inputs = len(batch[0].order)
    filler = -inputs % _sweep.BLOCK

    def stacked(parts: list[torch.Tensor], *padding: int) -> torch.Tensor:
        whole = parts[0][None] if len(parts) == 1 else torch.stack(parts)
        return pad(whole, padding) if any(padding) else whole

    feedback = stacked([matrix.feedback for matrix in batch if matrix.feedback is not None], 0, filler, 0, filler)
    for matrix in batch:
        matrix.feedback = None
    codes = _sweep.sweep(
        stacked([matrix.objective.target[matrix.order] for matrix in batch], 0, 0, 0, filler),
        feedback,
        stacked([matrix.grid.scales for matrix in batch]),
        stacked([matrix.grid.zeros for matrix in batch]),
        stacked([matrix.groups[matrix.order] for matrix in batch], 0, filler),
        bits,
    )
    return [own[matrix.order.argsort()] for matrix, own in zip(batch, codes, strict=True)]


def _apart(matrix: _Matrix, codes: torch.Tensor, recipe: Recipe) -> dict[int, Rounded]:
    results, end = {}, 0
    groups = matrix.groups if recipe.act_order == "g_idx" else None
    for problem in matrix.problems:
        columns = slice(end, end := end + problem.weight.shape[1])
        objective = dataclasses.replace(matrix.objective, target=matrix.objective.target[:, columns])
        grid = _grid.Grid(matrix.grid.scales[:, columns], matrix.grid.zeros[:, columns])
        results[id(problem)] = Rounded.of(problem, recipe, objective, grid, codes[:, columns], groups)
    return results
