"""Finds the norm or linear that can absorb a scale on other linears' inputs, by trying it on a few tokens."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._experts import SplitExperts
from ._linears import is_linear, matrix_of
from ._probe import Structure
from ._streams import intercepted

_NEAREST = 4  # of the modules that ran before a linear


@dataclass(frozen=True)
class Fold:
    consumers: list[nn.Module]
    """Linears with one input."""
    producer: nn.Module
    sources: torch.Tensor
    """For each channel of that input, the producer's output that it is in proportion to."""
    offset: float | None = None
    """What a norm adds to its weight. None for a linear."""


def is_norm(module: nn.Module) -> bool:
    """Whether it has the parameters of one."""
    own = dict(module.named_parameters())
    shapes = {parameter.shape for parameter in own.values()}
    return "weight" in own and own.keys() <= {"weight", "bias"} and len(shapes) == 1 == own["weight"].ndim


def divided(norm: nn.Module, offset: float, divisors: torch.Tensor) -> dict[str, torch.Tensor]:
    """float32 parameters, with which the norm's output is so much smaller."""
    offsets = {"weight": offset, "bias": 0}
    return {name: (own.float() + offsets[name]) / divisors - offsets[name] for name, own in norm.named_parameters()}


def _same(found: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    """Powers of two change no rounding, so the tolerance holds in 16 bits too."""
    found, expected = found.float(), expected.float()
    return found.shape == expected.shape and bool((found - expected).norm() < tolerance * expected.norm())


def _offset(norm: nn.Module, call: tuple[Any, Any, torch.Tensor]) -> float | None:
    args, kwargs, output = call
    for offset in (0.0, 1.0):
        halved = divided(norm, offset, output.new_tensor(2))
        halved = {name: value.to(norm.get_parameter(name).dtype) for name, value in halved.items()}
        if _same(2 * torch.func.functional_call(norm, halved, args, kwargs), output, 3e-2):
            return offset
    return None


def _layouts(inputs: int, outputs: int, heads: int) -> Iterator[torch.Tensor]:
    """Where a producer may hold a consumer's inputs: last, once for several heads, or last in each head."""
    channels = torch.arange(inputs, device="cpu")
    if inputs <= outputs:
        yield outputs - inputs + channels
    if inputs % heads:
        return
    size = inputs // heads
    for sharing in (count for count in range(2, heads + 1) if heads % count == 0 and inputs // count <= outputs):
        yield outputs - inputs // sharing + channels // (size * sharing) * size + channels % size
    if outputs > inputs and outputs % heads == 0:
        yield (channels // size + 1) * (outputs // heads) - size + channels % size


class _Trial:
    """One recorded run of a block, to compare others with."""

    def __init__(self, run: Callable[[], torch.Tensor], watched: Collection[nn.Module]) -> None:
        self._run = run
        self.calls: dict[nn.Module, tuple[Any, Any, torch.Tensor]] = {}
        """Arguments and output, in the order of the calls."""

        def record(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
            copies = tuple(own.clone() if isinstance(own, torch.Tensor) else own for own in args)
            if isinstance(output := forward(*args, **kwargs), torch.Tensor) and args:
                self.calls[module] = copies, kwargs, output.clone()
            return output

        with intercepted({module: functools.partial(record, module) for module in watched}):
            self._output = run()

    def holds(self, fold: Fold) -> bool:
        """Whether the consumers' inputs follow the producer's outputs, and nothing else in the block does."""
        output, sources = self.calls[fold.producer][2], fold.sources.to(self._output.device)
        coins = torch.randint(2, output.shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu")
        factors, follows = output.new_ones(len(coins)), []
        factors[sources] = 1 - coins.to(output)[sources] / 2

        def undo(linear: nn.Module, forward: Any, x: torch.Tensor) -> torch.Tensor:
            x = x / factors[sources].to(x.dtype)
            follows.append(_same(x, self.calls[linear][0][0]))
            return forward(x)

        replacements: dict[nn.Module, Callable[..., Any]] = {m: functools.partial(undo, m) for m in fold.consumers}
        replacements[fold.producer] = lambda forward, *args, **kwargs: forward(*args, **kwargs) * factors
        with intercepted(replacements):
            return _same(self._run(), self._output) and all(follows)


def _guesses(trial: _Trial, consumers: list[nn.Module], heads: int, into_linears: bool) -> Iterator[Fold]:
    order, inputs = list(trial.calls), len(matrix_of(consumers[0]))
    for producer in order[: min(map(order.index, consumers))][::-1][:_NEAREST]:
        outputs = trial.calls[producer][2].shape[-1]
        if is_linear(producer):
            yield from (Fold(consumers, producer, own) for own in _layouts(inputs, outputs, heads) if into_linears)
            continue
        fits = inputs == outputs == len(producer.get_parameter("weight"))
        if fits and (offset := _offset(producer, trial.calls[producer])) is not None:
            yield Fold(consumers, producer, torch.arange(inputs, device="cpu"), offset)


def _expert_folds(experts: SplitExperts, linears: Collection[nn.Module]) -> Iterator[Fold]:
    """From up to down, if the activation between them passes a factor on. Large values meet any clamp."""
    pairs = [[expert.get_submodule(name) for name in experts.names[-2:]] for expert in experts]
    up = matrix_of(pairs[0][0])
    shape = (len(experts.names) - 1, 16, up.shape[1])
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    *gate, outputs = (8 * values).to(up)
    if _same(2 * experts.activate([*gate, outputs / 2]), experts.activate([*gate, outputs])):
        channels = torch.arange(up.shape[1], device="cpu")
        yield from (Fold([down], up, channels) for up, down in pairs if up in linears and down in linears)


def find_folds(
    structure: Structure,
    run: Callable[[], torch.Tensor],
    linears: Collection[nn.Module],
    norms: Collection[nn.Module],
    heads: int,
    is_stateless: bool,
) -> list[Fold]:
    """Those that change only these linears and norms. What a block hands to later ones must not change either."""
    dense = [stage for stage in structure.stages if stage.runs_once]
    trial = _Trial(run, [*norms, *(linear for stage in dense for linear in stage.linears if linear in linears)])
    folds: dict[nn.Module, Fold] = {}
    for group in (group for stage in dense for group in stage.groups if all(m in trial.calls for m in group)):
        if fold := next(filter(trial.holds, _guesses(trial, group, heads, is_stateless)), None):
            folds.setdefault(fold.producer, fold)
    for experts in dict.fromkeys(stage.experts for stage in structure.stages if stage.experts):
        folds |= {fold.producer: fold for fold in _expert_folds(experts, linears)}
    return list(folds.values())
