"""The ways to run an integer weight, and the choice among them. QQQ and ParoQuant build on these."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch

from .. import _kernels
from ..formats._integer import IntegerWeight
from . import _backends, _bitblas, _torch_int4
from ._backends import Choice
from ._teams import Grouped, Product


class Engine(Protocol):
    """A weight in the layout that some kernel wants."""

    def forward(self, x: torch.Tensor) -> torch.Tensor: ...

    def tensors(self) -> dict[str, torch.Tensor]:
        """What it holds. The codes are called `words`."""

    def weight(self) -> Any:
        """Exactly what it was made from."""


class Reference:
    def __init__(self, weight: Any) -> None:
        self._weight = weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._weight.forward(x)

    def tensors(self) -> dict[str, torch.Tensor]:
        return self._weight.tensors()

    def weight(self) -> Any:
        return self._weight


class Native:
    """Holds a weight of quant-machete, of any kind."""

    can_share = True

    def __init__(self, packed: Any) -> None:
        self.packed, self._matmul = packed, _kernels.find("machete").module.matmul

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._matmul(x, self.packed)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {"words" if name == "items" else name: tensor for name, tensor in self.packed.tensors().items()}


class Machete(Native):
    @classmethod
    def prepack(cls, weight: IntegerWeight) -> Self:
        tensors = weight.words, weight.scales, weight.zeros, weight.groups, weight.bias
        form = {"bits": weight.bits, "group_size": weight.group_size, "in_features": weight.in_features}
        return cls(_kernels.find("machete").module.prepack(*tensors, **form))

    def weight(self) -> IntegerWeight:
        packed = self.packed
        return IntegerWeight(*packed.unpack(), packed.bits, packed.group_size, packed.in_features)  # type: ignore[call-arg]


def bundled(experts: Sequence[Sequence[Any]]) -> tuple[Product, list[Engine]] | None:
    """One launch for quant-machete's engines, and those that take their places. None if they are too unlike."""
    kernels, engines = _kernels.find("machete").module, [copy.copy(engine) for own in experts for engine in own]
    if not all(isinstance(engine, Native) and engine.can_share for engine in engines):
        return None
    try:
        bundle = kernels.Bundle([[engine.packed for engine in own] for own in experts])
    except ValueError:
        return None
    for engine, packed in zip(engines, itertools.chain(*bundle.weights), strict=True):
        engine.packed = packed
    if len(experts) == 1:
        return functools.partial(kernels.matmul_many, bundle=bundle), engines
    return Grouped(kernels.matmul_grouped, bundle), engines


def machete_problem(weight: IntegerWeight, device: torch.device) -> str | None:
    return _absence(device) or _kernels.find("machete").module.unsupported_reason(
        weight.bits, weight.group_size, scales=weight.scales, g_idx=weight.groups
    )


def _absence(device: torch.device) -> str | None:
    return _kernels.find("machete").unavailable_reason(device) if device.type == "cuda" else "quant-machete is for GPUs"


def kind_problem(kind: str, name: str, device: torch.device, *form: Any) -> str | None:
    """Why quant-machete cannot run this form of the format `name`, as its class `kind`."""
    if absence := _absence(device):
        return absence
    kernels = _kernels.find("machete")
    if not hasattr(kernels.module, kind):
        return f"quant-machete {kernels.version} has no kernels for {name}; upgrade it to 0.3 or later"
    reason: str | None = getattr(kernels.module, kind).unsupported_reason(*form)
    return reason


def choose(
    weight: IntegerWeight, backend: str, device: torch.device, dtype: torch.dtype | None
) -> tuple[Choice, Callable[[IntegerWeight], Engine]]:
    """The weight may be on the meta device."""
    is_forced, on_gpu = backend == "bitblas", device.type == "cuda"
    bitblas = functools.partial(_bitblas.Bitblas, dtype=dtype, may_generate=is_forced)
    bitblas_problem = functools.partial(_bitblas.obstacle, weight, device, dtype, is_forced)
    if is_forced:
        return _backends.choose(backend, device, "bitblas", bitblas_problem), bitblas
    # quant-machete is the faster wherever both fit, at 2 bits too.
    choice = _backends.choose(backend, device, "machete", lambda: machete_problem(weight, device))
    if not choice.is_fallback:
        return choice, Machete.prepack if choice.backend == "machete" else Reference
    if on_gpu and _kernels.find("bitblas").module:
        if (problem := bitblas_problem()) is None:
            return Choice("bitblas", f"its operator is at hand, and {choice.reason}"), bitblas
        choice = dataclasses.replace(choice, reason=f"{choice.reason}, and {problem}")
    if obstacle := _torch_int4.obstacle(weight, device, dtype):
        return dataclasses.replace(choice, reason=f"{obstacle}, and {choice.reason}" if on_gpu else obstacle), Reference
    if not on_gpu:
        return Choice("torch", "torch's int4 kernel"), _torch_int4.TorchInt4
    return dataclasses.replace(choice, reason=f"torch's int4 kernel, since {choice.reason}"), _torch_int4.TorchInt4


def memory_bytes(weight: IntegerWeight, choice: Choice) -> int:
    """What the chosen engine holds. Both packages widen 3 bits to 4, and 5 to 7 to 8; quant-machete also 2 to 4."""
    if choice.backend == "bitblas":
        return _bitblas.memory_bytes(weight)
    if choice.backend != "machete":
        return sum(tensor.nbytes for tensor in weight.tensors().values())
    k, n, kernels = weight.in_features, weight.out_features, _kernels.find("machete").module
    items = kernels.packed_bytes(k, n, weight.bits, weight.group_size, weight.zeros is not None)
    return items + 4 * (k * (weight.groups is not None) + n * (weight.bias is not None))
