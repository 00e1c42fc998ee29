"""The solve pass: block by block. Blocks that an earlier attempt solved are only run."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from ..calibration._rows import batched
from ..calibration._shelf import Shelf
from ..models._probe import Stage, Structure, probe, probe_ids
from ..models._source import Linear, Source
from ..models._streams import Batch, require_only_called, run_block, run_head, start_batches
from . import _fold
from ._analyse import OUTPUT, Findings
from ._budget import Budget, batch_tokens
from ._journal import Journal, Step
from ._machine import release
from ._measure import TwoStreams
from ._parcel import Parcel
from ._plan import Plan
from ._ranks import Ranks
from ._solved import SolvedBlock
from ._stage import StageSolver
from ._tune import tuned_factors


class Solver:
    def __init__(self, source: Source, plan: Plan, seed: int, ranks: Ranks, budget: Budget) -> None:
        """Checks what it can of the model before any time is spent on calibration."""
        self._source, self._plan, self._ranks, self._budget = source, plan, ranks, budget
        self._seed = seed
        self._sums_room = min(parcel.info for parcel in ranks.gather(Parcel(budget.sums)))
        source.load_outside_blocks()
        (self._probe,) = start_batches(source, [probe_ids(source)], Shelf())
        self._require_packable(None, functools.partial(run_head, source))

    def _planned(self, step: Step) -> dict[nn.Module, Linear]:
        return {self._source.model.get_submodule(linear.name): linear for linear in self._plan.of_block(step)}

    def _require_packable(self, step: Step, run: Callable[[Batch], torch.Tensor]) -> None:
        if names := {module: linear.name for module, linear in self._planned(step).items()}:
            require_only_called(names, functools.partial(run, self._probe))

    def solve(
        self, plan: Plan, rows: list[torch.Tensor], journal: Journal, shelf: Shelf, advance: Callable[[int], object]
    ) -> None:
        """Commits each block that the journal lacks, and then the head. `advance` counts solved weights.

        `plan` may have other rates than the first.
        """
        self._plan, self._stages = plan, StageSolver(plan, self._seed, self._ranks)
        source, steps = self._source, self._plan.steps
        missing = [number for number, step in enumerate(steps) if step not in journal.done]
        if not missing:
            return
        ids = batched(rows, batch_tokens(plan, source.device.type, sum(map(len, rows))))
        # Each stream is recorded by itself: blocks may share state through their arguments.
        both = start_batches(source, ids + ids if self._plan.needs_drift else ids, shelf)
        batches, originals, everything = both[: len(ids)], both[len(ids) :], [self._probe, *both]
        for number in range(journal.restore_activations(everything, missing[0]), missing[-1] + 1):
            step, goes_on = steps[number], number < missing[-1]
            if step in journal.done and step is not None:
                self._replay(step, journal.solved(step), batches, originals)
                release(source.device, self._budget.limit)
                journal.safe_point()
                continue
            if step is None:
                structure = Structure([Stage([list(self._planned(None))])])
                streams = TwoStreams(
                    structure, functools.partial(run_head, source), batches, originals, by_position=False
                )
                self._solve(None, structure, streams, solved := SolvedBlock(), advance)
            else:
                solved = SolvedBlock(fishers=Findings.from_parcel(journal.findings(step)).fishers if plan.tunes else {})
                self._solve_block(step, solved, batches, originals, goes_on, advance)
            journal.commit(step, solved.parcel(), everything if goes_on else [])
            del solved
            release(source.device, self._budget.limit)

    def _replay(self, index: int, solved: Parcel, batches: list[Batch], originals: list[Batch]) -> None:
        run = functools.partial(run_block, self._source, index)
        with self._source.loaded_block(index):
            self._probe.hidden = run(self._probe)
            streams, block = TwoStreams(Structure([]), run, batches, originals), SolvedBlock.from_parcel(solved)
            _fold.apply(self._source.model, block.changes)
            for module, linear in self._planned(index).items() if batches else ():
                streams.set_solved(module, self._stages.matrix(linear, block))
            streams.advance(original=False)
            streams.advance(original=True)

    def _solve_block(
        self,
        index: int,
        solved: SolvedBlock,
        batches: list[Batch],
        originals: list[Batch],
        goes_on: bool,
        advance: Callable[[int], object],
    ) -> None:
        run = functools.partial(run_block, self._source, index)
        with self._source.loaded_block(index) as block:
            self._require_packable(index, run)
            structure, probed = probe(block, functools.partial(run, self._probe))
            if self._ranks.count > 1:
                self._follow_lead(block, structure)
            folded = self._fold(index, structure, batches) if self._plan.folds else Parcel({})
            self._probe.hidden, solved.changes = probed, folded.tensors
            streams = TwoStreams(structure, run, batches, originals, self._budget.memo)
            self._solve(index, structure, streams, solved, advance)
            solved.reports = [dataclasses.replace(r, folded_into=folded.info.get(r.name)) for r in solved.reports]
            if goes_on or self._plan.tunes:
                streams.advance(original=True)
            if self._plan.tunes and solved.reports:
                self._tune(index, streams, list(zip(batches, originals, strict=True)), solved)
            if goes_on:
                streams.advance(original=False)

    def _fold(self, index: int, structure: Structure, batches: list[Batch]) -> Parcel:
        """Rank 0 decides, on its own rows."""
        source, folded = self._source, None
        if self._ranks.leads:
            methods = {module: self._plan.methods[linear] for module, linear in self._planned(index).items()}
            run = functools.partial(run_block, source, index)
            folded = _fold.fold_block(source, structure, methods, index, run, self._probe, batches)
        folded = self._ranks.from_rank(0, folded)
        if not self._ranks.leads:
            _fold.apply(source.model, folded.tensors)
        return folded

    def _tune(self, index: int, streams: TwoStreams, pairs: list[tuple[Batch, Batch]], solved: SolvedBlock) -> None:
        planned = self._planned(index)
        methods = {m: (self._plan.methods[x], x.in_features, x.out_features) for m, x in planned.items()}
        if factors := tuned_factors(streams.run_afresh, methods, pairs, solved.fishers[OUTPUT], self._ranks):
            tensors = {
                x.stored_name: self._plan.methods[x].rescaled(
                    solved.tensors[x.stored_name], *(f.cpu() for f in factors[m])
                )
                for m, x in planned.items()
            }
            if all(t.isfinite().all() for own in tensors.values() for t in own.values() if t.is_floating_point()):
                solved.tensors, solved.reports = tensors, [dataclasses.replace(r, tuned=True) for r in solved.reports]
                for module, linear in planned.items():
                    if adapter := solved.adapters.get(linear.name):
                        inputs, outputs = (own.cpu() for own in factors[module])
                        adapter.update(down=(adapter["down"] * inputs).half(), up=(adapter["up"].T * outputs).T.half())
                    streams.set_solved(module, self._stages.matrix(linear, solved))

    def _follow_lead(self, block: nn.Module, structure: Structure) -> None:
        """Residual additions are found by a threshold, on which ranks must not differ."""
        names = {module: name for name, module in block.named_modules()}
        found = [names[stage.residual] if stage.residual else None for stage in structure.stages]
        for stage, name in zip(structure.stages, self._ranks.from_rank(0, Parcel(found)).info, strict=True):
            stage.residual = block.get_submodule(name) if name else None

    def _solve(
        self,
        step: Step,
        structure: Structure,
        streams: TwoStreams,
        solved: SolvedBlock,
        advance: Callable[[int], object],
    ) -> None:
        planned, calibrated = self._planned(step), self._plan.needs_calibration
        for number, stage in enumerate(structure.stages):
            groups = [own for group in stage.groups if (own := [planned[m] for m in group if m in planned])]
            for tasks in self._stages.rounds(groups, self._sums_room):
                wanted = {share.linear for _, shares in tasks for share in shares}
                modules = {planned[m]: m for m in stage.linears if planned.get(m) in wanted}
                release(self._source.device, self._budget.limit)
                sums = streams.measure(number, {m: linear.name for linear, m in modules.items()}) if calibrated else {}
                self._ranks.add_up(tensor for each in dict.fromkeys(sums.values()) for tensor in each.tensors())
                release(self._source.device, self._budget.limit)
                self._stages.solve(tasks, modules, sums, solved, advance)
                del sums
                for linear, module in modules.items() if calibrated and step is not None else ():
                    streams.set_solved(module, self._stages.matrix(linear, solved))
