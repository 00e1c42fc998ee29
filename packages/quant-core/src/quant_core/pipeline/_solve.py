"""The solve pass: block by block, stage by stage."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from .._errors import about
from ..calibration._rows import batched
from ..calibration._statistics import Statistics
from ..methods._objective import require_finite
from ..models._linears import bias_of, matrix_of
from ..models._probe import Stage, Structure, probe
from ..models._source import Linear, Source
from ..models._streams import Batch, require_only_called, run_block, run_head, start_batch
from ..models._whole import context_length
from ._measure import TwoStreams
from ._plan import Plan
from ._report import ModuleReport

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_PROBE_TOKENS = 16


@dataclass
class SolvedBlock:
    tensors: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    """By stored name and suffix."""
    reports: list[ModuleReport] = field(default_factory=list)


def module_seed(seed: int, name: str) -> int:
    """Independent of which other modules are quantized, and in which order."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7])


class Solver:
    def __init__(self, source: Source, plan: Plan, seed: int) -> None:
        """Checks what it can of the model before any time is spent on calibration."""
        self._source, self._plan, self._seed = source, plan, seed
        source.load_outside_blocks()
        length = min(_PROBE_TOKENS, context_length(source.config) or _PROBE_TOKENS)
        self._probe = start_batch(source, torch.arange(3, 3 + length)[None] % source.vocabulary)
        self._require_packable(None, functools.partial(run_head, source))

    def _planned(self, block: int | None) -> dict[nn.Module, Linear]:
        linears = [linear for linear in self._plan.methods if linear.block == block]
        return {self._source.model.get_submodule(linear.name): linear for linear in linears}

    def _require_packable(self, block: int | None, run: Callable[[Batch], torch.Tensor]) -> None:
        if names := {module: linear.name for module, linear in self._planned(block).items()}:
            require_only_called(names, functools.partial(run, self._probe))

    def blocks(self, rows: list[torch.Tensor], advance: Callable[[int], object]) -> Iterator[SolvedBlock]:
        """Each block in turn, and then the head. `advance` is told how many weights have been solved."""
        source = self._source
        token_batches = batched(rows, _BATCH_TOKENS.get(source.device.type, 2048))
        # Each stream is recorded by itself: blocks may share state through their arguments.
        batches = [start_batch(source, ids) for ids in token_batches]
        drift = any(method.needs_drift for method in self._plan.methods.values())
        originals = [start_batch(source, ids) for ids in token_batches] if drift else []
        for index in range(len(source.blocks)):
            with source.loaded_block(index) as block:
                run = functools.partial(run_block, source, index)
                self._require_packable(index, run)
                structure, self._probe.hidden = probe(block, functools.partial(run, self._probe))
                streams = TwoStreams(structure, run, batches, originals)
                solved = self._solve(index, structure, streams, advance)
                streams.advance()
            del streams  # it holds the block's weights
            yield solved
        if head := self._planned(None):
            structure = Structure([Stage([list(head)])])
            streams = TwoStreams(structure, functools.partial(run_head, source), batches, originals)
            yield self._solve(None, structure, streams, advance)

    def _solve(
        self, block: int | None, structure: Structure, streams: TwoStreams, advance: Callable[[int], object]
    ) -> SolvedBlock:
        planned = self._planned(block)
        solved = SolvedBlock()
        for number, stage in enumerate(structure.stages):
            names = {module: planned[module].name for module in stage.linears if module in planned}
            sums = streams.measure(number, names) if names else {}
            for module in names:
                linear = planned[module]
                with about(linear.name):
                    matrix = self._solve_linear(linear, module, sums.pop(module).statistics(linear.name), solved)
                streams.set_solved(module, matrix)
                advance(linear.weights)
        return solved

    def _solve_linear(
        self, linear: Linear, module: nn.Module, statistics: Statistics, solved: SolvedBlock
    ) -> torch.Tensor:
        began = time.perf_counter()
        method, weight, bias = self._plan.methods[linear], matrix_of(module).float(), bias_of(module)
        require_finite(weight, bias, statistics)
        solution = method.solve(weight, bias, statistics, module_seed(self._seed, linear.name))
        solved.tensors[linear.stored_name] = {suffix: tensor.cpu() for suffix, tensor in solution.tensors.items()}
        solved.reports.append(
            ModuleReport(
                name=linear.name,
                bits=method.bits,
                weights=weight.numel(),
                bytes=sum(tensor.nbytes for tensor in solution.tensors.values()),
                error=solution.error,
                tokens=statistics.tokens,
                damping=solution.damping,
                seconds=round(time.perf_counter() - began, 3),
                fallback=solution.fallback,
            )
        )
        return solution.matrix
