"""Finds a block's structure by running it on a few tokens, not from names."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._experts import SplitExperts
from ._linears import is_linear, linears_in
from ._source import Source
from ._streams import intercepted
from ._whole import context_length

_PROBE_TOKENS = 16


@dataclass(eq=False)
class Stage:
    """Linears that can be solved together, once those of the stages before are."""

    groups: list[list[nn.Module]]
    """The members of a group receive the same input."""
    experts: SplitExperts | None = None
    """The module that routes tokens to them."""
    residual: nn.Module | None = None
    """A member whose output is added to the residual stream unchanged."""
    runs_once: bool = True

    @property
    def linears(self) -> list[nn.Module]:
        return [linear for group in self.groups for linear in group]


@dataclass(frozen=True)
class Ending:
    """A module, such as attention, that returns its last linear's output as it is."""

    module: nn.Module
    nones: int | None
    """How many follow it, if the module returns a tuple."""

    def wrap(self, y: torch.Tensor) -> Any:
        return y if self.nones is None else (y, *[None] * self.nones)


@dataclass
class Structure:
    stages: list[Stage]
    final_after: dict[nn.Module, int] = field(default_factory=dict)
    """For linears and the modules around them, the stage after which their output no longer changes."""
    endings: dict[nn.Module, Ending] = field(default_factory=dict)
    """By that linear."""


@dataclass
class _Call:
    module: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    returned: torch.Tensor
    """The object itself, of which `y` is a copy."""


def probe_ids(source: Source) -> torch.Tensor:
    """The same on every rank."""
    length = min(_PROBE_TOKENS, context_length(source.config) or _PROBE_TOKENS)
    return torch.arange(3, 3 + length)[None] % source.vocabulary


def _ending(module: nn.Module, output: Any, last: _Call) -> Ending | None:
    first, *rest = output if type(output) is tuple and output else [output]
    if first is not last.returned or any(item is not None for item in rest) or not first.equal(last.y):
        return None
    return Ending(module, len(rest) if type(output) is tuple else None)


def probe(block: nn.Module, run: Callable[[], torch.Tensor]) -> tuple[Structure, torch.Tensor]:
    """The structure, and the block's output."""
    routed = {
        m for experts in block.modules() if isinstance(experts, SplitExperts) for m in list(experts.modules())[1:]
    }
    modules = [module for module in block.modules() if module not in routed and module is not block]
    products = [module for module in modules if is_linear(module) or isinstance(module, SplitExperts)]
    calls: list[_Call] = []
    calls_before_exit: dict[nn.Module, int] = {}
    endings: dict[nn.Module, Ending] = {}
    runs: Counter[nn.Module] = Counter()

    def watch(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        y = forward(*args, **kwargs)
        if module in products:
            calls.append(_Call(module, (*args, *kwargs.values())[0], y.clone(), y))
        elif calls and calls[-1].module in module.modules() and (ending := _ending(module, y, calls[-1])):
            endings[calls[-1].module] = ending
        runs[module] += 1
        calls_before_exit[module] = len(calls)
        return y

    with intercepted({module: functools.partial(watch, module) for module in modules if linears_in(module)}):
        output = run()

    stages, stage_of = _stages(calls)
    for stage in stages:
        if not stage.experts:
            stage.runs_once = sum(call.module in stage.linears for call in calls) == len(stage.linears)
            candidates = stage.linears if stage.runs_once else []
            stage.residual = next((m for m in candidates if _is_added_unchanged(m, calls, output, run)), None)
    final_after = {
        module: max(stage_of[call.module] for call in calls[:count])
        for module, count in calls_before_exit.items()
        if count
    }
    stages += [
        Stage([[module]], runs_once=False) for module in products if module not in stage_of and is_linear(module)
    ]
    endings = {
        linear: ending
        for linear, ending in endings.items()
        if is_linear(linear)
        and runs[linear] == runs[ending.module] == 1
        and final_after[ending.module] == stage_of[linear]
    }
    return Structure(stages, final_after, endings), output


def _stages(calls: list[_Call]) -> tuple[list[Stage], dict[nn.Module, int]]:
    stages: list[Stage] = []
    stage_of: dict[nn.Module, int] = {}
    for number, call in enumerate(calls):
        module = call.module
        if module in stage_of:
            continue
        if isinstance(module, SplitExperts):
            for names in (module.names[:-1], module.names[-1:]):
                groups = [[expert.get_submodule(name) for name in names] for expert in module]
                stages.append(Stage(groups, module, runs_once=False))
            stage_of[module] = len(stages) - 1
        elif twin := next((other for other in calls[:number] if other.x is call.x and is_linear(other.module)), None):
            stage_of[module] = stage_of[twin.module]
            stages[stage_of[module]].groups[0].append(module)
        else:
            stage_of[module] = len(stages)
            stages.append(Stage([[module]]))
    return stages, stage_of


def _is_added_unchanged(
    linear: nn.Module, calls: list[_Call], output: torch.Tensor, run: Callable[[], torch.Tensor]
) -> bool:
    """Whether, with every other product held fixed, shifting this one shifts the block's output alike."""
    own = next(call.y for call in calls if call.module is linear)
    if own.shape[-1] != output.shape[-1] or own.numel() != output.numel():
        return False
    coins = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output.device)
    shift = (1 - 2 * coins) * output.float().square().mean(-1, keepdim=True).sqrt()
    outputs = defaultdict(list)
    for call in calls:
        outputs[call.module].append(own + shift.view(own.shape).to(own.dtype) if call.module is linear else call.y)

    def replay(held: list[torch.Tensor], forward: Any, *args: Any, **kwargs: Any) -> Any:
        # Experts that the model routes to itself may now get other tokens.
        fits = held and held[0].shape[:-1] == (*args, *kwargs.values())[0].shape[:-1]
        return held.pop(0).clone() if fits else forward(*args, **kwargs)

    with intercepted({module: functools.partial(replay, held) for module, held in outputs.items()}):
        moved = run().float() - output.float()
    return bool((moved - shift).norm() < 0.05 * shift.norm())
