"""Activations on their way through a model, one block at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._errors import QuantError, first_line
from ..calibration._shelf import Held, Shelf
from ._linears import matrix_of
from ._source import Source


class Stop(Exception):
    """Ends a forward pass once what was wanted has been seen."""


class NoBackward(QuantError):
    pass


def backward(output: torch.Tensor, inputs: list[torch.Tensor], gradient: torch.Tensor | None) -> list[torch.Tensor]:
    try:
        return list(torch.autograd.grad(output, inputs, gradient, materialize_grads=True))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        raise NoBackward(f"this model has no backward pass ({first_line(error)})") from error


@contextlib.contextmanager
def intercepted(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Routes each module's calls to `replacement(its own forward, *args, **kwargs)`."""
    own = {module: vars(module)["forward"] for module in replacements if "forward" in vars(module)}  # accelerate's
    for module, replacement in replacements.items():
        vars(module)["forward"] = functools.partial(replacement, module.forward)
    try:
        yield
    finally:
        for module in replacements:
            del vars(module)["forward"]
        for module, forward in own.items():
            vars(module)["forward"] = forward


def _swap(value: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    """Replaces the leaves of one kind. Lists and mappings change in place, since blocks may share them."""
    if isinstance(value, kind):
        return swap(value)
    if type(value) is tuple:
        return tuple(_swap(item, kind, swap) for item in value)
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = _swap(value[key], kind, swap)
    return value


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or isinstance(value, Held | bool | int | float | str)


@dataclass(eq=False)
class Batch:
    """Its tensors are on a shelf, and in memory only while a block runs."""

    ids: torch.Tensor
    shelf: Shelf
    held: Held
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]
    """Each block's own: masks and rotary tables differ between sliding and full attention."""
    in_tuple: bool
    """Whether this model's blocks return a tuple that starts with the hidden state."""

    @property
    def hidden(self) -> torch.Tensor:
        """The input of the block at hand."""
        return self.held.get()

    @hidden.setter
    def hidden(self, value: torch.Tensor) -> None:
        del self.held  # first, so that the new one gets its room
        self.held = self.shelf.put(value)

    @functools.cached_property
    def is_stateless(self) -> bool:
        """Whether only the hidden state passes between blocks. Gemma 4's also leave keys and values in a mapping."""
        return all(_is_constant((args, *kwargs.values())) for args, kwargs in self.arguments)

    @contextlib.contextmanager
    def arguments_of(self, block: int) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        taken: dict[int, tuple[torch.Tensor, Held]] = {}

        def take(held: Held) -> torch.Tensor:
            tensor = held.get()
            taken[id(tensor)] = tensor, held
            return tensor

        def put_back(tensor: torch.Tensor) -> Held:
            return taken[id(tensor)][1] if id(tensor) in taken else self.shelf.put(tensor)

        arguments = _swap(self.arguments[block], Held, take)
        try:
            yield arguments
        finally:
            _swap(arguments, torch.Tensor, put_back)


def require_only_called(linears: Mapping[nn.Module, str], run: Callable[[], object]) -> None:
    """Raises if the model reaches for a linear's weight itself, which a packed layer does not have."""
    weights = {linear: linear.get_parameter("weight") for linear in linears}
    widths = {linear: matrix_of(linear).shape[1] for linear in linears}

    def call(linear: nn.Module, _forward: Any, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros((*x.shape[:-1], widths[linear]))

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


def start_batches(source: Source, token_batches: Iterable[torch.Tensor], shelf: Shelf) -> list[Batch]:
    """Runs the model with empty blocks, to learn what each of them is called with."""
    batches: list[Batch] = []
    before: list[tuple[torch.Tensor, Held]] = []
    for ids in token_batches:
        ids = ids.to(source.device)
        recording = _record(source, ids, in_tuple=False) or _record(source, ids, in_tuple=True)
        if not recording:
            raise QuantError(f"{type(source.model).__name__} does not pass one hidden state from block to block")
        hidden, arguments, in_tuple = recording
        before = _shelve(arguments, before, shelf)
        batches.append(Batch(ids, shelf, shelf.put(hidden), arguments, in_tuple))
    return batches


def _shelve(
    arguments: list[Any], before: list[tuple[torch.Tensor, Held]], shelf: Shelf
) -> list[tuple[torch.Tensor, Held]]:
    """Masks and rotary tables that equal those of the batch `before` are kept once."""
    seen: dict[int, tuple[torch.Tensor, Held]] = {}

    def put(tensor: torch.Tensor) -> Held:
        if id(tensor) not in seen:
            twin, held = before[len(seen)] if len(seen) < len(before) else (None, None)
            same = (
                twin is not None and (twin.dtype, twin.device) == (tensor.dtype, tensor.device) and twin.equal(tensor)
            )
            seen[id(tensor)] = tensor, held if held and same else shelf.put(tensor)
        return seen[id(tensor)][1]

    _swap(arguments, torch.Tensor, put)
    return list(seen.values())


def _record(source: Source, ids: torch.Tensor, in_tuple: bool) -> tuple[torch.Tensor, list[Any], bool] | None:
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
    return (inputs[0], arguments, in_tuple) if len(inputs) == len(source.blocks) else None


def run_block(source: Source, index: int, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
    """On `hidden`, by default the batch's own."""
    hidden = batch.hidden if hidden is None else hidden
    with batch.arguments_of(index) as (args, kwargs):
        output = source.blocks[index](hidden.clone(), *args, **kwargs)  # some blocks add in place
    batch.in_tuple = not isinstance(output, torch.Tensor)
    return output[0] if batch.in_tuple else output


def run_head(source: Source, batch: Batch, hidden: torch.Tensor | None = None) -> torch.Tensor:
    """The logits, from the last block's output. The whole model runs, so nothing after the blocks is missed."""
    hidden = batch.hidden if hidden is None else hidden

    def skip(*_args: Any, **_kwargs: Any) -> Any:
        return (hidden, None) if batch.in_tuple else hidden

    with intercepted(dict.fromkeys(source.blocks, skip)):
        logits: torch.Tensor = source.model(input_ids=batch.ids, use_cache=False).logits
    return logits
