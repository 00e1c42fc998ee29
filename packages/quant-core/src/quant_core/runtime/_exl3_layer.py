"""The EXL3 layer."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from .. import _kernels
from ..formats import _exl3, _exl3_config
from ..formats._exl3 import Exl3Weight
from . import _backends
from ._backends import Choice
from ._packed import Format, PackedLinear, moved

_USED = ("trellis", "suh", "svh", "bias")


class Exl3Linear(PackedLinear):
    """Holds a layer's stored tensors as buffers, and runs them on the best backend for their device."""

    def __init__(self, weight: Exl3Weight, backend: str = "auto") -> None:
        super().__init__()
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.codebook, self.bits = weight.codebook, weight.bits
        self._requested = backend
        self._bound: tuple[torch.Tensor | None, ...] = (None,) * len(_USED)
        self.hold(weight.tensors())

    def stored(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False))

    def _checked(self) -> Exl3Weight:
        return _exl3.read(self.stored(), self.in_features, self.out_features)

    def matrix(self) -> torch.Tensor:
        return self._checked().matrix()

    def facts(self) -> dict[str, Any]:
        return {"format": "exl3", "bits": self.bits, "codebook": self.codebook}

    def choose(self, backend: str, device: torch.device, dtype: torch.dtype | None = None) -> Choice:
        return _backends.choose(backend, device, "exl3", lambda: _kernels.find("exl3").unavailable_reason(device))

    def start(self, backend: str, dtype: torch.dtype | None) -> None:
        self.hold(self._checked().tensors())  # legacy tensors take today's form
        self._requested = backend
        self._bind()

    def _bind(self) -> None:
        """Chooses a backend for the tensors as they are now."""
        trellis, suh, svh, bias = (self.get_buffer(suffix) for suffix in _USED)
        self.choice = self.choose(self._requested, trellis.device)
        self._run: Callable[[torch.Tensor], torch.Tensor]
        if self.choice.backend == "torch":
            self._run = Exl3Weight(trellis, suh, svh, bias, self.codebook, self.in_features, self.out_features).forward
        else:
            kernels = _kernels.find("exl3").module
            sizes = {"in_features": self.in_features, "out_features": self.out_features}
            weight = kernels.Weight(trellis, suh, svh, bias, codebook=self.codebook, **sizes)
            # If the kernel needed aligned copies, they become the buffers, so that there is one of each.
            self._buffers.update({suffix: getattr(weight, suffix) for suffix in _USED})
            self._run = functools.partial(kernels.linear, weight=weight)
        self._bound = tuple(self._buffers[suffix] for suffix in _USED)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            # Offloading and `load_state_dict(assign=True)` swap buffers without telling the module.
            if not all(map(operator.is_, self._bound, map(self._buffers.__getitem__, _USED))):
                self._bind()
            if self.choice.is_fallback:
                _backends.announce_fallback("EXL3", self.choice.reason)
        return self._run(x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._buffers.update({suffix: moved(tensor, fn) for suffix, tensor in self.stored().items()})
        if not self.get_buffer("trellis").is_meta:
            self._bind()
        return self

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bits={self.bits:g}, codebook={self.codebook}"


class Exl3Format(Format):
    suffixes = frozenset(_exl3.SUFFIXES) - {"bias"}

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> Exl3Linear:
        weight = _exl3.read(tensors, inputs, outputs)
        _exl3_config.check_listed(names[0] if names else "", weight, self._config)
        layer = Exl3Linear(weight)
        layer.hold(tensors)
        return layer
