"""Activations on their way through a model, one block at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._errors import QuantError
from ._source import Source


class Stop(Exception):
    """Ends a forward pass once what was wanted has been seen."""


@contextlib.contextmanager
def intercepted(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Routes each module's calls to `replacement(its own forward, *args, **kwargs)`."""
    for module, replacement in replacements.items():
        vars(module)["forward"] = functools.partial(replacement, module.forward)
    try:
        yield
    finally:
        for module in replacements:
            del vars(module)["forward"]


@dataclass(eq=False)
class Batch:
    ids: torch.Tensor
    hidden: torch.Tensor
    """The input of the block at hand."""
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]
    """Each block's own: masks and rotary tables differ between sliding and full attention."""
    in_tuple: bool
    """Whether this model's blocks return a tuple that starts with the hidden state."""


def require_only_called(linears: Mapping[nn.Module, str], run: Callable[[], object]) -> None:
    """Raises if the model reaches for a linear's weight itself, which a packed layer does not have."""
    weights = {linear: linear.get_parameter("weight") for linear in linears}

    def call(linear: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        linear.weight = weights[linear]
        try:
            return forward(*args, **kwargs)
        finally:
            del linear.weight

    for linear in linears:
        del linear.weight
    try:
        with intercepted({linear: functools.partial(call, linear) for linear in linears}):
            run()
    except AttributeError as error:
        if error.name != "weight" or not isinstance(error.obj, nn.Module) or error.obj not in linears:
            raise
        name = linears[error.obj]
        raise QuantError(
            f"the model reads {name}.weight itself, so that layer cannot be packed; "
            f"leave it out with the override '{name.rpartition('.')[2]}$:skip'"
        ) from None
    finally:
        for linear, weight in weights.items():
            linear.weight = weight


def start_batch(source: Source, ids: torch.Tensor) -> Batch:
    """Runs the model with empty blocks, to learn what each of them is called with."""
    ids = ids.to(source.device)
    for in_tuple in (False, True):
        if batch := _record(source, ids, in_tuple):
            return batch
    raise QuantError(f"{type(source.model).__name__} does not pass one hidden state from block to block")


def _record(source: Source, ids: torch.Tensor, in_tuple: bool) -> Batch | None:
    inputs: list[torch.Tensor] = []
    arguments = []

    def record(index: int, _forward: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        if index != len(inputs) or (inputs and not hidden.is_set_to(inputs[0])):
            raise Stop
        inputs.append(hidden)
        arguments.append((args[1:], kwargs))
        if len(inputs) == len(source.blocks):
            raise Stop
        return (hidden, None) if in_tuple else hidden

    # A model that unpacks its blocks' tuples trips over a bare tensor.
    wrong_guess = () if in_tuple else (ValueError, IndexError)
    recorders = {block: functools.partial(record, index) for index, block in enumerate(source.blocks)}
    with intercepted(recorders), contextlib.suppress(Stop, *wrong_guess):
        source.model(input_ids=ids, use_cache=False)
    return Batch(ids, inputs[0], arguments, in_tuple) if len(inputs) == len(source.blocks) else None


def run_block(source: Source, index: int, batch: Batch) -> torch.Tensor:
    args, kwargs = batch.arguments[index]
    output = source.blocks[index](batch.hidden.clone(), *args, **kwargs)  # some blocks add in place
    batch.in_tuple = not isinstance(output, torch.Tensor)
    hidden: torch.Tensor = output[0] if batch.in_tuple else output
    return hidden


def run_head(source: Source, batch: Batch) -> torch.Tensor:
    """The logits, from the last block's output. The whole model runs, so nothing after the blocks is missed."""

    def skip(*_args: Any, **_kwargs: Any) -> Any:
        return (batch.hidden, None) if batch.in_tuple else batch.hidden

    with intercepted(dict.fromkeys(source.blocks, skip)):
        logits: torch.Tensor = source.model(input_ids=batch.ids, use_cache=False).logits
    return logits
