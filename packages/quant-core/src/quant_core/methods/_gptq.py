"""The GPTQ method: a searched grid, and error feedback in the order of the inputs' importance."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch.nn.functional import pad

from .._errors import about
from ..calibration._statistics import Statistics
from ..formats._integer import plain_groups
from ..formats._integer_layouts import Layout
from . import _grid, _sweep
from ._base import Problem, Solution
from ._integer import IntegerMethod
from ._objective import Objective, objectives


@dataclass
class _Matrix:
    """The problems that share an input, side by side."""

    problems: list[Problem]
    objective: Objective
    order: torch.Tensor
    feedback: torch.Tensor | None
    groups: torch.Tensor
    grid: _grid.Grid


@dataclass(frozen=True)
class GPTQ(IntegerMethod):
    """Settings for the GPTQ format and method.

    `bits` is the mean of 2, 3, 4 and 8. `group_size` is 32, 64, 128, or -1 for one scale per output.
    Without `sym`, groups get zero points. `act_order` solves the most active inputs first, with the
    groups left in place (`static`) or following that order (`g_idx`). `search` picks each scale for
    the least error. `drift` is the share of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "gptq"
    solves_together: ClassVar[bool] = True

    _: dataclasses.KW_ONLY
    act_order: Literal["static", "g_idx", "none"] = "static"
    search: bool = True
    drift: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_among("act_order", ("static", "g_idx", "none"))
        self._require_among("search", (True, False))
        self._require_between("drift", 0, 1)

    @property
    def needs_drift(self) -> bool:
        return self.drift > 0

    @property
    def layout(self) -> Layout:
        return dataclasses.replace(super().layout, desc_act=self.act_order == "g_idx" and self.group_size != -1)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        problems = list(problems)
        sharing, batches = defaultdict(list), defaultdict(list)
        for problem in problems:
            sharing[id(problem.statistics.hessian)].append(problem)
        for own in sharing.values():
            with about(own[0].name):
                matrix = self._prepare(own)
            batches[matrix.objective.target.shape].append(matrix)
        solutions: dict[int, Solution] = {}
        for batch in batches.values():
            for matrix, codes in zip(batch, self._sweep(batch), strict=True):
                solutions |= self._solutions(matrix, codes)
        return (solutions[id(problem)] for problem in problems)

    def _prepare(self, problems: list[Problem]) -> _Matrix:
        first, drifts = problems[0].statistics, [problem.statistics.drift for problem in problems]
        drift = None if first.drift is None else torch.cat([part for part in drifts if part is not None], 1)
        weight = torch.cat([problem.weight for problem in problems], 1)
        activity = first.hessian.diagonal()
        order = (activity * (self.act_order != "none")).argsort(descending=True, stable=True)
        goals = objectives(weight, Statistics(first.tokens, first.hessian, drift), self.drift)
        attempts = ((goal, _sweep.feedback_matrix(goal.hessian, order)) for goal in goals)
        objective, feedback = next((goal, found) for goal, found in attempts if found is not None)

        groups, target = plain_groups(len(weight), self.group_size, weight.device), objective.target
        importance = objective.hessian.diagonal()
        if self.layout.desc_act:
            groups, target, importance = groups[order.argsort()], target[order], importance[order]
        grid = _grid.fit(target, self.group_size, int(self.bits), self.sym, importance if self.search else None)
        return _Matrix(problems, objective, order, feedback, groups, grid)

    def _sweep(self, batch: list[_Matrix]) -> list[torch.Tensor]:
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
            int(self.bits),
        )
        return [own[matrix.order.argsort()] for matrix, own in zip(batch, codes, strict=True)]

    def _solutions(self, matrix: _Matrix, codes: torch.Tensor) -> dict[int, Solution]:
        solutions, end = {}, 0
        for problem in matrix.problems:
            columns = slice(end, end := end + problem.weight.shape[1])
            objective = dataclasses.replace(matrix.objective, target=matrix.objective.target[:, columns])
            grid = _grid.Grid(matrix.grid.scales[:, columns], matrix.grid.zeros[:, columns])
            groups = matrix.groups if self.layout.desc_act else None
            with about(problem.name):
                solutions[id(problem)] = self._solution(problem, objective, codes[:, columns], grid, groups)
        return solutions

    def working_bytes(self, inputs: int, outputs: int) -> int:
        return 4 * inputs * (4 * inputs + 8 * outputs)
