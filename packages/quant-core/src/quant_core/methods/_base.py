"""What the pipeline asks of a method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch

from .._errors import QuantError
from ..calibration._statistics import Statistics


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, torch.Tensor]
    """What is stored, by suffix."""
    matrix: torch.Tensor
    """What those tensors decode to: float32 `[in, out]`."""
    error: float
    damping: float
    fallback: str | None


class Method(Protocol):
    """A frozen dataclass of settings, any of which an override may change for some modules."""

    name: ClassVar[str]

    @property
    def bits(self) -> float:
        """A mean over modules. The plan gives each module a copy with one of `rates()`."""

    @property
    def needs_drift(self) -> bool:
        """Whether it wants the original model's activations measured as well."""

    def rates(self) -> tuple[float, ...]:
        """The rates that one module can have, ascending."""

    def changed(self, **settings: Any) -> Self: ...

    def settings(self) -> dict[str, Any]: ...

    def solve(self, weight: torch.Tensor, bias: torch.Tensor | None, statistics: Statistics, seed: int) -> Solution:
        """`weight` is float32 `[in, out]`, and finite, as are the statistics."""

    def config(self, layers: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]) -> dict[str, Any]:
        """The `quantization_config` for these stored tensors by layer, which may be on the meta device."""

    def peer_limits(self, layers: Mapping[str, tuple[int, int, float]], hidden_size: int) -> list[str]:
        """What keeps other programs from opening a model with these `(in, out, bits)` per layer."""


def for_one_module(method: Method, **settings: Any) -> Method:
    """The method with some settings changed, and with a rate that a single module can have."""
    method = method.changed(**settings)
    if method.bits not in method.rates():
        raise QuantError(
            f"one module cannot have {method.bits:g} bits; it can have {', '.join(map(str, method.rates()))}"
        )
    return method
