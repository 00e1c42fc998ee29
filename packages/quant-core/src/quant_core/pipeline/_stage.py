"""Solves measured linears. Each rank takes its shares, and all end up with every result."""

import dataclasses
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..calibration._importance import columns_of
from ..calibration._statistics import UNMEASURED, Accumulator
from ..methods import _eora
from ..methods._base import Problem, Solution
from ..methods._objective import require_finite
from ..models._linears import bias_of, matrix_of
from ..models._source import Linear
from . import _shares
from ._budget import sums_bytes
from ._machine import release
from ._parcel import Parcel
from ._plan import Plan
from ._ranks import Ranks
from ._report import ModuleReport
from ._shares import Share
from ._solved import SolvedBlock, by_layer, flat

_SAMPLE_COLUMNS = 1024
Task = tuple[int, list[Share]]


def module_seed(seed: int, name: str) -> int:
    """Independent of which other modules are quantized, and in which order."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7])


def _key(share: Share) -> str:
    return f"{share.linear.name}:{share.start}"


class StageSolver:
    def __init__(self, plan: Plan, seed: int, ranks: Ranks) -> None:
        self._plan, self._seed, self._ranks = plan, seed, ranks
        self._limit = _shares.range_limit(plan.methods)

    def rounds(self, groups: Sequence[Sequence[Linear]], room: int) -> Iterator[list[Task]]:
        """A stage's experts do not depend on each other, so they are measured as many batches at a time as fit."""
        if not groups:
            return
        count, method = self._ranks.count, self._plan.methods[groups[0][0]]
        batch = min(_shares.batch_size(method, groups[0], self._ranks.device.type), -(-len(groups) // count))
        tasks = _shares.tasks(groups, count, self._limit, batch)
        size = 1 + room // (batch * sum(map(sums_bytes, groups[0]))) if len(groups) >= max(count, 2) else len(tasks)
        yield from (tasks[start : start + size] for start in range(0, len(tasks), size))

    def matrix(self, linear: Linear, solved: SolvedBlock) -> torch.Tensor:
        """With its adapter. Always from stored tensors, so that a resumed run goes on with the very same values."""
        tensors = {suffix: t.to(self._ranks.device) for suffix, t in solved.tensors[linear.stored_name].items()}
        matrix = self._plan.methods[linear].decode(tensors, linear.in_features, linear.out_features)
        if adapter := solved.adapters.get(linear.name):
            return matrix.addmm(adapter["down"].T.to(matrix), adapter["up"].T.to(matrix))
        return matrix

    def solve(
        self,
        tasks: Sequence[Task],
        modules: Mapping[Linear, nn.Module],
        sums: Mapping[nn.Module, Accumulator],
        solved: SolvedBlock,
        advance: Callable[[int], object],
    ) -> None:
        """Adds the tasks' linears to `solved`, in the order of `modules`."""
        facts: dict[str, Any] = {}
        tensors = {}
        for shares in (shares for rank, shares in tasks if rank == self._ranks.rank):
            for method in dict.fromkeys(self._plan.methods[share.linear] for share in shares):
                own = [share for share in shares if self._plan.methods[share.linear] == method]
                began, problems = (
                    time.perf_counter(),
                    (self._problem(s, modules[s.linear], sums, solved.fishers.get(s.linear.name)) for s in own),
                )
                for share, solution in zip(own, method.solve(problems), strict=True):
                    tensors[_key(share)] = {suffix: tensor.cpu() for suffix, tensor in solution.tensors.items()}
                    facts[_key(share)] = [vars(solution) | {"tensors": None}]
                    advance(share.weights)
                    if self._ranks.device.type == "cpu":
                        release()
                pace = (time.perf_counter() - began) / sum(share.weights for share in own)
                for share in own:
                    facts[_key(share)].append(pace * share.weights)
        for parcel in self._ranks.gather(Parcel(facts, flat(tensors))):
            facts |= parcel.info
            tensors |= by_layer(parcel.tensors)
        advance(sum(share.weights for rank, shares in tasks if rank != self._ranks.rank for share in shares))
        keys = defaultdict(list)
        for share in sorted((share for _, shares in tasks for share in shares), key=lambda share: share.start):
            keys[share.linear].append(_key(share))
        for linear, module in modules.items():
            parts = [Solution(**facts[key][0] | {"tensors": tensors[key]}) for key in keys[linear]]
            tokens = sums[module].tokens if sums else 0
            self._join(linear, parts, tokens, sum(facts[key][1] for key in keys[linear]), solved)
        if adapted := {linear: module for linear, module in modules.items() if self._plan.is_adapted(linear)}:
            self._adapt(adapted, sums, solved)

    def _adapt(
        self, modules: Mapping[Linear, nn.Module], sums: Mapping[nn.Module, Accumulator], solved: SolvedBlock
    ) -> None:
        """An adapter spans all columns, so ranks share out whole linears."""
        facts, tensors = {}, {}
        for linear, module in list(modules.items())[self._ranks.rank :: self._ranks.count]:
            began, method = time.perf_counter(), self._plan.methods[linear]
            weight, statistics = matrix_of(module).float(), sums[module].statistics(linear.name)
            require_finite(Problem(linear.name, weight, None, statistics, 0))
            drift = method.settings().get("drift", _eora.DRIFT)
            repair = _eora.repair(weight, self.matrix(linear, solved), statistics, drift, self._plan.eora_rank)
            tensors[linear.name] = {"down": repair.down.cpu(), "up": repair.up.cpu()}
            facts[linear.name] = repair.share, time.perf_counter() - began
        for parcel in self._ranks.gather(Parcel(facts, flat(tensors))):
            facts |= parcel.info
            solved.adapters |= by_layer(parcel.tensors)
        for number, report in enumerate(solved.reports):
            if report.name in facts:
                share, seconds = facts[report.name]
                solved.reports[number] = dataclasses.replace(
                    report, repaired=share, seconds=round(report.seconds + seconds, 3)
                )

    def _problem(
        self, share: Share, module: nn.Module, sums: Mapping[nn.Module, Accumulator], fisher: torch.Tensor | None
    ) -> Problem:
        linear, columns, bias = share.linear, slice(share.start, share.end), bias_of(module)
        step = -(-linear.out_features // _SAMPLE_COLUMNS)
        problem = Problem(
            linear.name,
            matrix_of(module)[:, columns].float(),
            None if bias is None else bias[columns],
            sums[module].statistics(linear.name, columns) if sums else UNMEASURED,
            module_seed(self._seed, linear.name),
            None if share.is_whole else matrix_of(module)[:, ::step].float(),
            None if fisher is None else columns_of(fisher.to(self._ranks.device), share.start, share.end),
            self._plan.effort == "fast",
        )
        require_finite(problem)
        return problem

    def _join(self, linear: Linear, parts: list[Solution], tokens: int, seconds: float, solved: SolvedBlock) -> None:
        method = self._plan.methods[linear]
        tensors = parts[0].tensors if len(parts) == 1 else method.join([part.tensors for part in parts])
        solved.tensors[linear.stored_name] = tensors
        energy = sum(part.energy for part in parts)
        solved.reports.append(
            ModuleReport(
                name=linear.name,
                bits=method.bits,
                weights=linear.weights,
                bytes=sum(tensor.nbytes for tensor in tensors.values()),
                error=sum(part.error * part.energy for part in parts) / energy if energy else 0.0,
                tokens=tokens,
                damping=max(part.damping for part in parts),
                seconds=round(seconds, 3),
                fallback=next((part.fallback for part in parts if part.fallback), None),
            )
        )
