"""Runs both streams through a block to gather one stage's statistics."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ..calibration._importance import token_weights
from ..calibration._statistics import Accumulator, residual_gap
from ..models._linears import matrix_of, set_matrix
from ..models._probe import Ending, Structure
from ..models._streams import Batch, Stop, intercepted

_INPUT = -1  # in place of a call's number


def _copy(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_copy, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _size(value: Any) -> int:
    return sum(map(_size, value)) if type(value) in (tuple, list) else getattr(value, "nbytes", 0)


class _Memo:
    """Keeps outputs that can no longer change, as far as there is room. It only saves time."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._outputs: dict[Batch, dict[tuple[nn.Module, int], Any]] = defaultdict(dict)

    def call(
        self, batch: Batch, module: nn.Module, calls: Counter[nn.Module], forward: Any, *args: Any, **kwargs: Any
    ) -> Any:
        outputs, key = self._outputs[batch], (module, calls[module])
        calls[module] += 1
        if key in outputs:
            return _copy(outputs[key])
        output = forward(*args, **kwargs)
        for inner in set(module.modules()) - {module}:
            self._room += _size(outputs.pop((inner, key[1]), None))
        if _size(output) <= self._room:
            self._room -= _size(output)
            outputs[key] = _copy(output)
        return output

    def keep_input(self, batch: Batch, linear: nn.Module, x: torch.Tensor, ending: Ending) -> None:
        """With it, the module that ends in this linear need not run again: attention least of all."""
        outputs = self._outputs[batch]
        inner = [(module, 0) for module in ending.module.modules() if (module, 0) in outputs]
        if x.nbytes <= self._room + _size([outputs[key] for key in inner]):
            self._room += _size([outputs.pop(key) for key in inner]) - x.nbytes
            outputs[linear, _INPUT] = x.clone()

    def shortcut(
        self, batch: Batch, linear: nn.Module, ending: Ending, call: Any, forward: Any, *args: Any, **kwargs: Any
    ) -> Any:
        x = self._outputs[batch].pop((linear, _INPUT), None)
        self._room += _size(x)
        return call(forward if x is None else lambda *_, **__: ending.wrap(linear(x)), *args, **kwargs)

    def forget(self, batch: Batch) -> None:
        self._room += _size(list(self._outputs.pop(batch, {}).values()))


class TwoStreams:
    """One block, seen by the original model's activations and by the quantized model's.

    Linears hold their original weights in the first stream, and in the second those given to
    `set_solved`. Without original batches, there is no drift to measure.
    """

    def __init__(
        self,
        structure: Structure,
        run: Callable[[Batch], torch.Tensor],
        batches: list[Batch],
        originals: list[Batch],
        memo_bytes: int = 0,
        by_position: bool = True,
    ) -> None:
        self._stages, self._run = structure.stages, run
        self._batches, self._originals = batches, originals
        self._memo, self._by_position = _Memo(memo_bytes), by_position
        # The original stream follows foreign routing while it is measured, so nothing after that is kept.
        routed = next((number for number, stage in enumerate(self._stages) if stage.experts), len(self._stages))
        self._final_after = {module: stage for module, stage in structure.final_after.items() if stage < routed}
        self._endings = {linear: end for linear, end in structure.endings.items() if end.module in self._final_after}
        self._weights: dict[nn.Module, tuple[Any, Any]] = {}

    def set_solved(self, linear: nn.Module, matrix: torch.Tensor) -> None:
        original = self._weights[linear][0] if linear in self._weights else linear.weight
        set_matrix(linear, matrix)
        self._weights[linear] = original, linear.weight

    def measure(self, number: int, names: dict[nn.Module, str]) -> dict[nn.Module, Accumulator]:
        """The sums for those linears of a stage that have a name here."""
        stage = self._stages[number]
        groups = [wanted for group in stage.groups if (wanted := [linear for linear in group if linear in names])]
        drift = bool(self._originals)
        residual = names.get(stage.residual) if stage.residual and drift else None
        sums = {group[0]: Accumulator({names[m]: matrix_of(m) for m in group}, drift, residual) for group in groups}
        for index, batch in enumerate(self._batches):
            routing: list[Any] = []
            inputs, stream = self._observe(batch, number, sums.keys(), residual is not None, routing, original=False)
            before: dict[nn.Module, torch.Tensor] = {}
            original_stream = None
            if self._originals:
                before, original_stream = self._observe(
                    self._originals[index], number, sums.keys(), residual is not None, routing, original=True
                )
            gap = None if stream is None or original_stream is None else residual_gap(original_stream, stream)
            for linear, x in inputs.items():
                # Experts that the model routes to itself may have seen other tokens in the two streams.
                paired = linear in before and (stage.experts or len(x) == len(before[linear]) == batch.ids.numel())
                in_order = self._by_position and not stage.experts and len(x) == batch.ids.numel()
                weights = token_weights(x, batch.ids.shape[1]) if in_order else None
                sums[linear].add(x, before[linear] if paired else None, gap if paired else None, weights)
        return {linear: sums[group[0]] for group in groups for linear in group}

    def _observe(
        self,
        batch: Batch,
        number: int,
        watched: Collection[nn.Module],
        to_end: bool,
        routing: list[Any],
        *,
        original: bool,
    ) -> tuple[dict[nn.Module, torch.Tensor], torch.Tensor | None]:
        """The watched linears' inputs, and with `to_end` the residual stream that the stage adds to.

        This stage and all later ones put out zeros, so the block's output is that stream.
        """
        stage = self._stages[number]
        seen: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)

        def silence(linear: nn.Module, _forward: Any, x: torch.Tensor) -> torch.Tensor:
            if linear in watched:
                seen[linear].append(x.reshape(-1, x.shape[-1]))
                if linear in self._endings and x.is_contiguous():
                    self._memo.keep_input(batch, linear, x, self._endings[linear])
                if stage.runs_once and not to_end:
                    raise Stop
            return x.new_zeros((*x.shape[:-1], matrix_of(linear).shape[1]))

        def route(forward: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if not original:
                routing.extend((args, kwargs))
            forward(hidden_states, *routing[0], **routing[1])  # an expert compares the same tokens
            raise Stop

        replacements = self._remembered(batch, number)
        for later in self._stages[number:]:
            replacements |= {linear: functools.partial(silence, linear) for linear in later.linears}
            if later.experts and later.experts is not stage.experts:
                replacements[later.experts] = lambda _forward, hidden_states, *_, **__: torch.zeros_like(hidden_states)
        if stage.experts:
            replacements[stage.experts] = route
            for expert in stage.experts:  # those that wait for another round need not run
                if not any(linear in watched for linear in expert.children()):
                    replacements |= {linear: functools.partial(silence, linear) for linear in expert.children()}
        stream = None
        with contextlib.suppress(Stop):
            stream = self._run_as(batch, replacements, original)
        return {linear: parts[0] if len(parts) == 1 else torch.cat(parts) for linear, parts in seen.items()}, stream

    def _remembered(self, batch: Batch, number: int) -> dict[nn.Module, Callable[..., Any]]:
        calls: Counter[nn.Module] = Counter()
        final = [module for module, stage in self._final_after.items() if stage < number]
        remembered = {module: functools.partial(self._memo.call, batch, module, calls) for module in final}
        for linear, ending in self._endings.items():
            if call := remembered.get(ending.module):
                remembered[ending.module] = functools.partial(self._memo.shortcut, batch, linear, ending, call)
        return dict(remembered)

    def _run_as(self, batch: Batch, replacements: dict[nn.Module, Callable[..., Any]], original: bool) -> torch.Tensor:
        for linear, weights in self._weights.items():
            linear.weight = weights[0 if original else 1]
        with intercepted(replacements):
            return self._run(batch)

    def advance(self, original: bool) -> None:
        """Moves one stream past the block."""
        for batch in self._originals if original else self._batches:
            batch.hidden = self._run_as(batch, self._remembered(batch, len(self._stages)), original)
            self._memo.forget(batch)

    def run_afresh(self, batch: Batch) -> torch.Tensor:
        """The quantized block's output, for weights that may still change."""
        for each in self._batches:
            self._memo.forget(each)
        return self._run_as(batch, {}, original=False)
