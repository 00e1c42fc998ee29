"""What the pipeline asks of a method."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from .._errors import QuantError
from ..calibration._importance import diagonal_of, from_panels, in_panels
from ..calibration._statistics import Statistics


@dataclass(frozen=True)
class Problem:
    """A linear, or a range of its columns that starts at a multiple of 128. All values are finite."""

    name: str
    weight: torch.Tensor
    """float32 `[in, out]`."""
    bias: torch.Tensor | None
    statistics: Statistics
    seed: int
    """A method's only source of chance."""
    sample: torch.Tensor | None = None
    """For a range, columns from all over the linear. What the ranges must share is derived from these."""
    fisher: torch.Tensor | None = None
    """How much errors in the outputs matter: the panels on the diagonal of their Hessian, scaled and damped."""
    hurried: bool = False
    """Whether to give up some quality for time."""


@dataclass(frozen=True)
class Solution:
    tensors: dict[str, torch.Tensor]
    """What is stored, by suffix."""
    error: float
    """The squared error of the output, as a share of `energy`, the square of the target's."""
    energy: float
    damping: float
    fallback: str | None


@dataclass(frozen=True)
class Layer:
    method: Any
    """Of the class that is being asked, with this layer's settings."""
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Outline:
    """A model as a format sees it, by stored names."""

    layers: Mapping[str, Layer]
    plain: Sequence[str] = ()
    """The linears that stay as they are."""
    head: str | None = None
    hidden_size: int = 0


@dataclass(frozen=True)
class Method(ABC):
    """A frozen dataclass of settings, any of which an override may change for some modules."""

    name: ClassVar[str]
    default_head_bits: ClassVar[float | None]
    needs_calibration: ClassVar[bool] = True
    solves_together: ClassVar[bool] = False
    """Whether `solve` gains from having several problems in memory at once."""
    uses_fisher: ClassVar[bool] = False
    scales_inputs: ClassVar[bool] = False
    """Whether `rescaled` takes factors for the inputs as well as the outputs."""
    folds: ClassVar[bool] = False
    """Whether a block's `input_factors` are folded into it before anything is measured."""

    bits: float
    """A mean over modules. The plan gives each module a copy with one of `rates()`."""

    @property
    def needs_drift(self) -> bool:
        """Whether it wants the original model's activations measured as well."""
        return False

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def changed(self, **settings: Any) -> Self:
        if unknown := sorted(settings.keys() - vars(self).keys()):
            raise QuantError(f"{self.name} has no setting {unknown[0]!r}; it has {', '.join(vars(self))}")
        return dataclasses.replace(self, **settings)

    def settled(self, outline: Outline) -> dict[str, Self]:
        """Each layer's settings, once its shape and the other layers are known."""
        return {name: layer.method for name, layer in outline.layers.items()}

    def _require_between(self, field: str, low: float, high: float) -> None:
        value = getattr(self, field)
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            raise QuantError(f"{field} is {value!r}; it must be a number from {low} to {high}")

    def _require_among(self, field: str, allowed: Sequence[Any]) -> None:
        if (value := getattr(self, field)) not in allowed:
            raise QuantError(f"{field} is {value!r}; use one of {', '.join(map(str, allowed))}")
        object.__setattr__(self, field, allowed[allowed.index(value)])  # 64 for an override's 64.0

    @abstractmethod
    def rates(self) -> tuple[float, ...]:
        """The rates that one module can have, ascending."""

    def rates_around(self, mean: float) -> tuple[float, ...]:
        """Those that an allocation with about this mean may choose."""
        return self.rates()

    def input_factors(self, weight: torch.Tensor, inputs: torch.Tensor, ties: torch.Tensor) -> torch.Tensor:
        """What to multiply the rows of `weight` by, given that the inputs will be divided alike.

        `weight` is all linears with that input side by side, and `inputs` a float32 sample of it. Rows with
        equal `ties` must get equal factors.
        """
        return inputs.new_ones(len(weight))

    @abstractmethod
    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        """In the same order. Problems with one input hold the very same Hessian."""

    @abstractmethod
    def join(self, ranges: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """One linear's stored tensors, from those of its ranges of columns in order."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, torch.Tensor], inputs: int, outputs: int) -> torch.Tensor:
        """What stored tensors stand for: float32 `[in, out]`."""

    @abstractmethod
    def rescaled(
        self, tensors: Mapping[str, torch.Tensor], inputs: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """The stored tensors of the matrix with its rows and columns multiplied by these."""

    @abstractmethod
    def headers(self, inputs: int, outputs: int, has_bias: bool) -> dict[str, torch.Tensor]:
        """What `solve` will store, on the meta device."""

    @functools.cache  # noqa: B019 (a run has few settings and shapes)
    def stored_bytes(self, inputs: int, outputs: int, has_bias: bool) -> int:
        return sum(header.nbytes for header in self.headers(inputs, outputs, has_bias).values())

    @abstractmethod
    def relative_error(self) -> float:
        """The squared error at its rate, up to a factor that all rates share."""

    def shaped_noise(self, weight: torch.Tensor, hessian: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """What error feedback under a Hessian's panels makes of rows of white noise. By default it is ideal."""
        factors, failed = torch.linalg.cholesky_ex(hessian)
        scale = diagonal_of(factors).flatten()[: len(weight)].log().mean().exp()
        solved = torch.linalg.solve_triangular(factors, in_panels(noise, hessian), upper=False, left=False)
        return torch.where(failed.any(), noise[:, : len(weight)], from_panels(solved, len(weight)) * scale)

    def weighed_gradients(
        self, weight: torch.Tensor, fisher: torch.Tensor | None, gradients: torch.Tensor
    ) -> torch.Tensor:
        """Rows of gradients at the outputs, as white noise in the columns meets them."""
        return gradients * weight.float().square().mean(0).sqrt()

    @abstractmethod
    def working_bytes(self, inputs: int, outputs: int) -> int:
        """The most memory that `solve` takes for one matrix, beside its problem."""

    @abstractmethod
    def notes(self, outline: Outline) -> list[str]:
        """What the user should know before the run, such as which programs cannot open the result."""

    @abstractmethod
    def config(
        self, outline: Outline, tensors: Mapping[str, Mapping[str, torch.Tensor]], facts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], str]:
        """The `quantization_config`, and the side file that repeats it. The tensors may be on the meta device."""


def require_method(method: object) -> None:
    if not isinstance(method, Method):
        raise QuantError(f"method is {method!r}; pass settings such as quant_core.EXL3(bits=4)")


def for_one_module(method: Method, **settings: Any) -> Method:
    """The method with some settings changed, and with a rate that a single module can have."""
    method = method.changed(**settings)
    if method.bits not in method.rates():
        raise QuantError(
            f"one module cannot have {method.bits:g} bits; it can have {', '.join(map(str, method.rates()))}"
        )
    return method


def header(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
