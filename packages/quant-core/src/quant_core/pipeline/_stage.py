"""Solves measured linears. Each rank takes its shares, and all end up with every result."""

import dataclasses
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from .._errors import about
from ..calibration._statistics import Accumulator
from ..methods._base import Problem, Solution
from ..methods._objective import require_finite
from ..models._linears import bias_of, matrix_of
from ..models._source import Linear
from . import _shares
from ._parcel import Parcel
from ._plan import Plan
from ._ranks import Ranks
from ._report import ModuleReport
from ._shares import Share

_SAMPLE_COLUMNS = 1024


def module_seed(seed: int, name: str) -> int:
    """Independent of which other modules are quantized, and in which order."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7])


def _flat(layers: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {f"{name}.{suffix}": tensor for name, tensors in layers.items() for suffix, tensor in tensors.items()}


def _by_layer(tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, suffix = key.rpartition(".")
        layers[name][suffix] = tensor
    return dict(layers)


@dataclass
class SolvedBlock:
    tensors: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    """By stored name and suffix."""
    reports: list[ModuleReport] = field(default_factory=list)

    def parcel(self) -> Parcel:
        return Parcel([dataclasses.asdict(report) for report in self.reports], _flat(self.tensors))

    @classmethod
    def from_parcel(cls, parcel: Parcel) -> Self:
        return cls(_by_layer(parcel.tensors), [ModuleReport(**fields) for fields in parcel.info])


class StageSolver:
    def __init__(self, plan: Plan, seed: int, ranks: Ranks) -> None:
        self._plan, self._seed, self._ranks = plan, seed, ranks
        self._limit = _shares.range_limit(plan.methods)

    def cut(self, linears: Sequence[Linear]) -> list[Share]:
        return _shares.cut(linears, self._ranks.count, self._limit)

    def matrix(self, linear: Linear, solved: SolvedBlock) -> torch.Tensor:
        """Always from the stored tensors, so that a resumed run goes on with the very same values."""
        tensors = {suffix: t.to(self._ranks.device) for suffix, t in solved.tensors[linear.stored_name].items()}
        return self._plan.methods[linear].decode(tensors, linear.in_features, linear.out_features)

    def solve(
        self,
        linears: Mapping[nn.Module, Linear],
        shares: Sequence[Share],
        sums: dict[nn.Module, Accumulator],
        solved: SolvedBlock,
        advance: Callable[[int], object],
    ) -> None:
        """Adds `linears` to `solved`, and empties `sums`. `shares` may be those of the whole stage."""
        modules = {linear: module for module, linear in linears.items()}
        shares = [share for share in shares if share.linear in modules]
        owners = _shares.deal(shares, self._ranks.count)
        facts: dict[str, Any] = {}
        tensors = {}
        for number, share in enumerate(shares):
            if owners[share] == self._ranks.rank:
                began, module = time.perf_counter(), modules[share.linear]
                with about(share.linear.name):
                    solution = self._plan.methods[share.linear].solve(self._problem(share, module, sums[module]))
                tensors[str(number)] = {suffix: tensor.cpu() for suffix, tensor in solution.tensors.items()}
                facts[str(number)] = vars(solution) | {"tensors": None}, time.perf_counter() - began
                advance(share.weights)
        for parcel in self._ranks.gather(Parcel(facts, _flat(tensors))):
            facts |= parcel.info
            tensors |= _by_layer(parcel.tensors)
        advance(sum(share.weights for share in shares if owners[share] != self._ranks.rank))
        parts: dict[Linear, list[tuple[Solution, float]]] = defaultdict(list)
        for number, share in enumerate(shares):
            fields, seconds = facts[str(number)]
            parts[share.linear].append((Solution(**fields | {"tensors": tensors[str(number)]}), seconds))
        for linear, own in parts.items():
            self._join(linear, [part for part, _ in own], sums[modules[linear]].tokens, sum(s for _, s in own), solved)
        sums.clear()

    def _problem(self, share: Share, module: nn.Module, sums: Accumulator) -> Problem:
        linear, columns, bias = share.linear, slice(share.start, share.end), bias_of(module)
        step = -(-linear.out_features // _SAMPLE_COLUMNS)
        problem = Problem(
            matrix_of(module)[:, columns].float(),
            None if bias is None else bias[columns],
            sums.statistics(linear.name, columns),
            module_seed(self._seed, linear.name),
            None if share.is_whole else matrix_of(module)[:, ::step].float(),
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
