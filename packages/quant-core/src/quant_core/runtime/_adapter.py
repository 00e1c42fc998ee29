"""What an adapter adds to a linear's output: for one layer, for siblings, and for a layer's experts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.functional import linear

from .. import _kernels

Outputs = list[torch.Tensor]
_beside: ContextVar[torch.cuda.Stream | None] = ContextVar("beside", default=None)


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def overlapped(device: torch.device) -> Iterator[None]:
    """For a CUDA graph: torch's `x A^T` runs beside the layer's own product. Without one, the host would pay."""
    token = _beside.set(_second_stream(device))
    try:
        yield
    finally:
        _beside.reset(token)


def _both(x: torch.Tensor, product: Callable[[], Any], update: Callable[[], Any]) -> tuple[Any, Any]:
    if torch.compiler.is_compiling() or (stream := _beside.get()) is None or stream.device != x.device:
        return product(), update()
    main = torch.cuda.current_stream(x.device)
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        inner = update()
    outputs = product()
    main.wait_stream(stream)
    return outputs, inner


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    kernels = _kernels.find("machete")
    return hasattr(kernels.module, "add_low_rank") and not kernels.unavailable_reason(device)


def _is_native(x: torch.Tensor, a: torch.Tensor, b: Sequence[torch.Tensor]) -> bool:
    """For few rows, quant-machete adds the update behind any backend's product."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    return _has_kernels(x.device) and not _kernels.find("machete").module.low_rank_obstacle(x, a, b)


def _natively(outputs: Outputs, numbers: Sequence[int], *operands: Any) -> Outputs:
    for number in numbers:
        outputs[number] = outputs[number].contiguous()
    _kernels.find("machete").module.add_low_rank([outputs[number] for number in numbers], *operands)
    return outputs


class LowRank:
    """`x A^T B^T`, with the scale in B. It is no module, so its layer's state dict and children stay as they are."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self.a, self.b = a, b

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Whether that changed it."""
        before = self.a.device, self.a.dtype
        with torch.inference_mode(False):
            self.a, self.b = fn(self.a), fn(self.b)
        return before != (self.a.device, self.a.dtype)

    def follow(self, device: torch.device) -> None:
        """accelerate moves a layer's tensors one by one, and knows nothing of these."""
        if self.a.device != device and not torch.compiler.is_compiling():
            self.move(lambda tensor: tensor.to(device))

    def added(self, product: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """`product(x)` with the update. It must give a new tensor."""
        self.follow(x.device)
        if _is_native(x, self.a, [self.b]):
            return _natively([product(x)], [0], x, self.a, [self.b])[0]
        y, inner = _both(x, lambda: product(x), lambda: _inner(x, self.a))
        return _plus(y, inner, self.b)


def _like(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A short prompt is bound by the host, where even a `to` that does nothing counts."""
    return tensor if tensor.dtype == other.dtype and tensor.device == other.device else tensor.to(other)


def _inner(x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return linear(x.reshape(-1, x.shape[-1]), _like(a, x))


def _plus(y: torch.Tensor, inner: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    rows, inner, b = y.reshape(-1, b.shape[0]), _like(inner, y), _like(b, y).T
    if torch.compiler.is_compiling() or inner.requires_grad or not y.is_contiguous():
        return rows.addmm(inner, b).to(y.dtype).view(y.shape)
    rows.addmm_(inner, b)
    return y


class Shared:
    """A product of siblings, and their updates. Their A become views of one matrix."""

    def __init__(self, product: Callable[..., Outputs], updates: Sequence[LowRank | None]) -> None:
        self._product = product
        self._updates = [(number, update) for number, update in enumerate(updates) if update]
        self._ranks = [len(update.a) for _, update in self._updates]
        self._a = torch.cat([update.a for _, update in self._updates])
        for (_, update), part in zip(self._updates, self._a.split(self._ranks), strict=True):
            update.a = part

    def __call__(self, x: torch.Tensor) -> Outputs:
        if _is_native(x, self._a, b := [update.b for _, update in self._updates]):
            return _natively(list(self._product(x)), [number for number, _ in self._updates], x, self._a, b)
        outputs, inner = _both(x, lambda: list(self._product(x)), lambda: _inner(x, self._a))
        for (number, update), part in zip(self._updates, inner.split_with_sizes(self._ranks, 1), strict=True):
            outputs[number] = _plus(outputs[number], part, update.b)
        return outputs


class Stacked:
    """A grouped product of experts, and their updates, which become views of stacks.

    Zeros stand for an expert without an update, for ranks below the highest, and for the choice of no expert.
    """

    def __init__(self, product: Callable[..., Outputs], experts: Sequence[Sequence[LowRank | None]]) -> None:
        self._product, self._none = product, len(experts)
        parts = {
            number: {expert: update for expert, update in enumerate(part) if update}
            for number, part in enumerate(zip(*experts, strict=True))
            if any(part)
        }
        self._numbers = list(parts)
        self._ranks = [max(len(update.a) for update in part.values()) for part in parts.values()]
        samples = [next(iter(part.values())) for part in parts.values()]
        self._widths = [len(sample.b) for sample in samples]
        self._a = samples[0].a.new_zeros((self._none + 1, sum(self._ranks), samples[0].a.shape[1]))
        self._b = samples[0].b.new_zeros((self._none + 1, sum(self._widths), max(self._ranks)))
        self._parts = [b[..., :rank] for b, rank in zip(self._b.split(self._widths, 1), self._ranks, strict=True)]
        for part, a, b in zip(parts.values(), self._a.split(self._ranks, 1), self._parts, strict=True):
            for expert, update in part.items():
                rank = len(update.a)
                update.a, update.b = a[expert, :rank].copy_(update.a), b[expert, :, :rank].copy_(update.b)

    def __call__(self, x: torch.Tensor, choices: torch.Tensor) -> Outputs:
        if _is_native(x, self._a, self._parts):
            return _natively(list(self._product(x, choices)), self._numbers, x, self._a, self._parts, choices)

        def gathered() -> tuple[torch.Tensor, torch.Tensor]:
            chosen = choices.clamp(0, self._none)
            a, b = (stack.index_select(0, chosen).to(x.dtype) for stack in (self._a, self._b))
            return torch.bmm(x, a.mT).to(x.dtype), b

        outputs, (inner, b) = _both(x, lambda: list(self._product(x, choices)), gathered)
        for number, part, own in zip(self._numbers, inner.split(self._ranks, 2), b.split(self._widths, 1), strict=True):
            y, own = outputs[number], own[..., : part.shape[2]].mT
            outputs[number] = y.baddbmm(part, own) if torch.compiler.is_compiling() else y.baddbmm_(part, own)
        return outputs


def adapted(product: Callable[..., Outputs], experts: Sequence[Sequence[Any]]) -> Callable[..., Outputs]:
    """A team's product, with the updates that its layers have."""
    updates = [[layer.adapter for layer in layers] for layers in experts]
    if not (present := [update for own in updates for update in own if update]):
        return product
    for update in present:
        update.follow(experts[0][0].device)
    return Shared(product, updates[0]) if len(updates) == 1 else Stacked(product, updates)
