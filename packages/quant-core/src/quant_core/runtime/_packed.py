"""What the loader asks of a quantized layer, and of the format that a config names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from .._errors import QuantError
from ._backends import Choice


class PackedLinear(nn.Module, ABC):
    in_features: int
    out_features: int
    choice: Choice

    @property
    def backend(self) -> str:
        return self.choice.backend

    def hold(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Replaces all buffers."""
        self._buffers.clear()
        for suffix, tensor in {"bias": None, **tensors}.items():
            self.register_buffer(suffix, tensor)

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
