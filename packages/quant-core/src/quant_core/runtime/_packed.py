"""What the loader asks of a quantized layer, and of the format that a config names."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import nn

from .._errors import QuantError
from ._adapter import LowRank
from ._backends import Choice
from ._gradient import frozen_product
from ._teams import Product, Siblings, Team


class _NoValuesError(QuantError, AttributeError):
    """An `AttributeError` too, so that `hasattr` can ask."""


class PackedWeight:
    """Tells other libraries a layer's shape, device and dtype. Any use of its values raises, and so does any change."""

    def __init__(self, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> None:
        vars(self).update(shape=shape, ndim=len(shape), device=device, dtype=dtype, requires_grad=False)

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise _NoValuesError(
            "the weight of a quantized layer is packed, so it cannot be read, changed or merged into. "
            "Keep an adapter apart, or merge it into the result of: quant export MODEL OUT --format float"
        )

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __torch_function__ = _refuse


class PackedLinear(nn.Linear, ABC):
    """An `nn.Linear` without parameters, since that type is how PEFT finds what it can wrap."""

    choice: Choice
    team: Team | None = None
    adapter: LowRank | None = None
    input_dtype = torch.float32
    """The dtype that a plain weight would have in its place."""
    _bound: tuple[torch.Tensor | None, ...] = ()

    def __init__(self) -> None:
        nn.Module.__init__(self)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        return PackedWeight(torch.Size((self.out_features, self.in_features)), self.device, self.input_dtype)

    @property
    def backend(self) -> str:
        return self.choice.backend

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def hold(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Replaces all buffers."""
        self._buffers.clear()
        for suffix, tensor in {"bias": None, **tensors}.items():
            self.register_buffer(suffix, tensor)

    def note_bound(self) -> None:
        """Its backend has taken the buffers as they are now."""
        self._bound = tuple(self._buffers.values())
        if self.team:
            self.team.forget()

    def is_bound(self) -> bool:
        """Offloading and `load_state_dict(assign=True)` swap buffers without telling the module."""
        return len(self._bound) == len(self._buffers) and all(map(operator.is_, self._bound, self._buffers.values()))

    def is_hooked(self) -> bool:
        """Whether a call does more than the product. What accelerate adds to follow devices does not count."""
        is_wrapped = "forward" in vars(self) and getattr(vars(self).get("_hf_hook"), "offload", True)
        return bool(self._forward_hooks or self._forward_pre_hooks or is_wrapped)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            self.make_ready(x.dtype)
        y = None if self.team is None else self.team.output(self, x)
        if y is not None:
            return y
        return self._unadapted(x) if self.adapter is None else self.adapter.added(self._unadapted, x)

    def _unadapted(self, x: torch.Tensor) -> torch.Tensor:
        return frozen_product(x, self.alone, self.matrix) if self.backend == "torch" else self.alone(x)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if self.team and not self.is_bound():
            self.team.forget()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.input_dtype = fn(torch.empty(0, dtype=self.input_dtype, device=self.device)).dtype
        self.move(fn)
        if self.adapter and self.adapter.move(fn) and self.team:
            self.team.forget()
        if isinstance(self.team, Siblings) and self is self.team.experts[0][-1]:
            self.team.product()  # now, since compiled code cannot
        return self

    @abstractmethod
    def make_ready(self, dtype: torch.dtype) -> None: ...

    @abstractmethod
    def alone(self, x: torch.Tensor) -> torch.Tensor:
        """A new tensor. On a native backend it has its own gradient, which keeps no decoded weight."""

    @abstractmethod
    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None: ...

    @classmethod
    @abstractmethod
    def together(cls, experts: Sequence[Sequence[Any]]) -> Product | None:
        """One launch for layers on one device and native backend, if they allow it. It may move their tensors."""

    def memory_bytes(self, choice: Choice) -> int:
        return sum(tensor.nbytes for tensor in self.stored().values())

    @abstractmethod
    def stored(self) -> dict[str, torch.Tensor]:
        """As in the file, by suffix."""

    @abstractmethod
    def start(self, backend: str, dtype: torch.dtype | None) -> None:
        """Checks the values that it holds, and chooses a backend for their device and for inputs of `dtype`."""

    @abstractmethod
    def matrix(self) -> torch.Tensor:
        """float32 `[in, out]`."""

    @abstractmethod
    def choose(self, backend: str, device: torch.device, dtype: torch.dtype | None) -> Choice: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """For `quant inspect`."""


def moved(tensor: torch.Tensor, apply: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """What `Module.to` makes of it, but never cast: scales would lose their values."""
    plain = {2: torch.int16, 4: torch.int32}[tensor.itemsize] if tensor.is_floating_point() else tensor.dtype
    result = apply(tensor.view(plain))
    if result.dtype != plain:
        raise QuantError("a quantized layer cannot be converted with .type(); use .to()")
    return result.view(tensor.dtype)


class Format(ABC):
    suffixes: ClassVar[frozenset[str]]
    """Those that only a packed layer has."""

    @abstractmethod
    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> PackedLinear:
        """It holds the tensors, which may be on the meta device. `names` are the file's and the model's."""
