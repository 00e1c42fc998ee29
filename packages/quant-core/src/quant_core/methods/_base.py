"""What the pipeline asks of a method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch

from .._errors import QuantError
from ..calibration._statistics import Statistics


@dataclass(frozen=True)
class Problem:
    """A linear, or a range of its columns that starts at a multiple of 128. All values are finite."""

    weight: torch.Tensor
    """float32 `[in, out]`."""
    bias: torch.Tensor | None
    statistics: Statistics
    seed: int
    """A method's only source of chance."""
    sample: torch.Tensor | None = None
    """For a range, columns from all over the linear. What the ranges must share is derived from these."""


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, torch.Tensor]
    """What is stored, by suffix."""
    error: float
    """The squared error of the output, as a share of `energy`, the square of the target's."""
    energy: float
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

    def solve(self, problem: Problem) -> Solution: ...

    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """One linear's stored tensors, from those of its ranges of columns in order."""

    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        """What stored tensors stand for: float32 `[in, out]`."""

    def stored_bytes(self, inputs: int, outputs: int, has_bias: bool) -> int: ...

    def working_bytes(self, inputs: int, outputs: int) -> int:
        """The most memory that `solve` takes, beside its problem."""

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
