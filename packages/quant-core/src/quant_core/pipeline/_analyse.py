"""The analyse pass: the original model's gradients, block by block from the last.

It finds how much each linear's outputs matter, and what quantizing it would cost.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ..calibration._importance import PanelSums, token_weights
from ..calibration._rows import batched
from ..calibration._shelf import Held, Shelf
from ..methods._objective import DAMPING
from ..methods._sensitivity import Sensitivity
from ..models._linears import matrix_of
from ..models._predictions import label_gradient
from ..models._probe import probe, probe_ids
from ..models._source import Linear, Source
from ..models._streams import Batch, backward, intercepted, run_block, start_batches
from ._budget import BACKWARD_TOKENS, widest_panel
from ._journal import Journal
from ._machine import release
from ._parcel import Parcel
from ._plan import Plan
from ._ranks import Ranks
from ._stage import module_seed

OUTPUT = "output"
"""Stands for the block's own output among the names of its linears."""
_DAMPING = 0.2, 0.1  # of the mean diagonal and of each entry's own: gradients are far noisier than inputs
Groups = list[list[str]]


@dataclass(frozen=True)
class Findings:
    """Of one block, by name."""

    fishers: Mapping[str, torch.Tensor]
    sensitivities: Mapping[str, float]
    groups: Groups
    """The linears that get the same input."""

    def parcel(self) -> Parcel:
        return Parcel([self.sensitivities, self.groups], dict(self.fishers))

    @classmethod
    def from_parcel(cls, parcel: Parcel) -> Self:
        return cls(parcel.tensors, *parcel.info)


def _tempered(gradient: torch.Tensor) -> torch.Tensor:
    """A few tokens have huge gradients, and would leave the rest no say."""
    gradient = gradient.reshape(-1, gradient.shape[-1]).float()
    return (gradient * gradient.norm(dim=1, keepdim=True).rsqrt()).nan_to_num_(0, 0, 0)


class Analyser:
    def __init__(self, source: Source, plan: Plan, seed: int, ranks: Ranks, limit: float) -> None:
        self._source, self._plan, self._seed, self._ranks, self._limit = source, plan, seed, ranks, limit

    def analyse(
        self,
        rows: list[torch.Tensor],
        wanted: Collection[int],
        journal: Journal,
        shelf: Shelf,
        advance: Callable[[], object],
    ) -> None:
        """Commits the findings of the wanted blocks. `advance` counts each block once on the way up and once down."""
        source, first = self._source, min(wanted)
        batches = start_batches(source, batched(rows, BACKWARD_TOKENS.get(source.device.type, 1024)), shelf)
        (small,) = start_batches(source, [probe_ids(source)], Shelf())
        inputs: dict[int, list[Held]] = {}
        groups: dict[int, Groups] = {}
        for index in self._plan.blocks:
            if index >= first:
                inputs[index] = [batch.held for batch in batches]
            with source.loaded_block(index) as block:
                structure, small.hidden = probe(block, functools.partial(run_block, source, index, small))
                names = {module: linear.name for module, linear in self._planned(index).items()}
                found = (
                    [names[m] for m in group if m in names] for stage in structure.stages for group in stage.groups
                )
                groups[index] = list(filter(None, found))
                for batch in batches:
                    batch.hidden = run_block(source, index, batch)
                del structure, names, found
            self._passed(journal, advance)
        generator = self._generator("labels")
        for batch in batches:  # from here on, a batch holds its gradient
            batch.hidden = label_gradient(source, batch, generator)
            journal.safe_point()
        for index in reversed(self._plan.blocks[first:]):
            with source.loaded_block(index, direction=-1):
                if index in wanted:
                    findings = self._block(index, groups[index], batches, inputs.pop(index))
                    journal.commit_findings(index, findings.parcel())
                    del findings
                else:
                    self._step_back(index, batches, inputs.pop(index), {})
            self._passed(journal, advance)

    def _passed(self, journal: Journal, advance: Callable[[], object]) -> None:
        release(self._source.device, self._limit)
        advance()
        journal.safe_point()

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(module_seed(self._seed, f"{name}:{self._ranks.rank}"))

    def _planned(self, index: int) -> dict[nn.Module, Linear]:
        return {self._source.model.get_submodule(linear.name): linear for linear in self._plan.of_block(index)}

    def _step_back(
        self, index: int, batches: list[Batch], inputs: list[Held], watchers: Mapping[nn.Module, Any]
    ) -> None:
        for batch, held in zip(batches, inputs, strict=True):
            hidden = held.get().detach().requires_grad_()
            with torch.enable_grad(), intercepted(watchers):
                output = run_block(self._source, index, batch, hidden)
            (batch.hidden,) = backward(output, [hidden], batch.hidden)

    def _block(self, index: int, groups: Groups, batches: list[Batch], inputs: list[Held]) -> Findings:
        plan, device, planned = self._plan, self._source.device, self._planned(index)
        sums = {
            x.name: PanelSums(x.out_features, widest_panel(x), device) for x in planned.values() if plan.is_two_sided(x)
        }
        if plan.tunes:
            for batch in batches:
                gradient = _tempered(batch.hidden)
                if OUTPUT not in sums:
                    sums[OUTPUT] = PanelSums(gradient.shape[1], widest_panel(None), device)
                sums[OUTPUT].add(gradient)
        costs = self._sensitivities(index, groups, batches, inputs) if plan.allocates else {}

        def watch(name: str, forward: Any, x: torch.Tensor) -> torch.Tensor:
            y: torch.Tensor = forward(x).clone()  # a view's hook is lost if the model writes to it
            projected = costs[name].project(x.detach().reshape(-1, x.shape[-1])) if name in costs else None

            def note(gradient: torch.Tensor) -> None:
                if name in sums:
                    sums[name].add(_tempered(gradient))
                if projected is not None:
                    costs[name].add(projected, gradient.reshape(-1, gradient.shape[-1]))

            if y.requires_grad:
                y.register_hook(note)
            return y

        self._step_back(index, batches, inputs, {m: functools.partial(watch, x.name) for m, x in planned.items()})
        self._ranks.add_up(tensor for own in sums.values() for tensor in (own.sums, own.tokens))
        fishers = {name: own.damped(*_DAMPING) for name, own in sums.items()}
        totals = torch.stack(
            [
                torch.zeros((), dtype=torch.float32, device=device),
                *(own.total(fishers.get(n)) for n, own in costs.items()),
            ]
        )
        self._ranks.add_up([totals])
        sensitivities = dict(zip(costs, totals[1:].nan_to_num(0, 0, 0).tolist(), strict=True))
        return Findings({name: own.half().cpu() for name, own in fishers.items()}, sensitivities, groups)

    def _sensitivities(
        self, index: int, groups: Groups, batches: list[Batch], inputs: list[Held]
    ) -> dict[str, Sensitivity]:
        """They need the Hessians of the inputs. Those are taken on half the rows, so that the other half shows how
        much of the feedback's gain holds on new text."""
        source, linears = self._source, {linear.name: linear for linear in self._plan.of_block(index)}
        firsts = [linears[group[0]] for group in groups]
        sums = {linear: PanelSums(linear.in_features, widest_panel(linear), source.device) for linear in firsts}

        def watch(linear: Linear, ids: torch.Tensor, forward: Any, x: torch.Tensor) -> torch.Tensor:
            flat = x.reshape(-1, x.shape[-1])
            sums[linear].add(
                flat * token_weights(flat, ids.shape[1]).sqrt()[:, None] if x.shape[:-1] == ids.shape else flat
            )
            return forward(x)

        for batch, held in zip(batches[: (len(batches) + 1) // 2], inputs, strict=False):
            with intercepted(
                {source.model.get_submodule(x.name): functools.partial(watch, x, batch.ids) for x in sums}
            ):
                run_block(source, index, batch, held.get())
        self._ranks.add_up(tensor for own in sums.values() for tensor in (own.sums, own.tokens))
        found = {}
        for linear, group in zip(firsts, groups, strict=True):
            hessian = sums.pop(linear).damped(DAMPING, 0)
            for name in group:
                weight = matrix_of(source.model.get_submodule(name))
                found[name] = Sensitivity(self._plan.methods[linears[name]], weight, hessian, self._generator(name))
        return found
