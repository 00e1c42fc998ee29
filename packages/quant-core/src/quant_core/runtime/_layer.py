"""The EXL3 layer."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from .. import _kernels
from .._errors import QuantError, about
from ..formats import _exl3, _exl3_config
from ..formats._exl3 import Exl3Weight
from . import _backends

_USED = ("trellis", "suh", "svh", "bias")


class Exl3Linear(nn.Module):
    """Holds a layer's stored tensors as buffers, and runs them on the best backend for their device."""

    def __init__(self, weight: Exl3Weight, backend: str = "auto") -> None:
        super().__init__()
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.codebook, self.bits = weight.codebook, weight.bits
        self._requested = backend
        self.hold(weight.tensors())

    def hold(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Replaces all buffers."""
        self._buffers.clear()
        for suffix, tensor in {"bias": None, **tensors}.items():
            self.register_buffer(suffix, tensor)
        self._bound: tuple[torch.Tensor | None, ...] = (None,) * len(_USED)

    def stored(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False))

    def use_backend(self, backend: str) -> None:
        self._requested = backend
        self.bind()

    def bind(self) -> None:
        """Chooses a backend for the tensors as they are now."""
        trellis, suh, svh, bias = (self.get_buffer(suffix) for suffix in _USED)
        self.choice = _backends.choose(self._requested, trellis.device)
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

    @property
    def backend(self) -> str:
        return self.choice.backend

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            # Offloading and `load_state_dict(assign=True)` swap buffers without telling the module.
            if not all(map(operator.is_, self._bound, map(self._buffers.__getitem__, _USED))):
                self.bind()
            if self.choice.is_fallback:
                _backends.announce_fallback(self.choice.reason)
        return self._run(x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Moves, but never casts: scales would lose their values."""
        for suffix, tensor in self.stored().items():
            moved = fn(tensor.view(torch.int16) if tensor.is_floating_point() else tensor)
            if moved.is_floating_point():
                raise QuantError("a quantized layer cannot be converted with .type(); use .to()")
            self._buffers[suffix] = moved.view(tensor.dtype)
        if not self.get_buffer("trellis").is_meta:
            self.bind()
        return self

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bits={self.bits:g}, codebook={self.codebook}"


def linear(
    tensors: Mapping[str, torch.Tensor],
    config: Mapping[str, Any],
    backend: str = "auto",
    *,
    name: str | None = None,
    in_features: int | None = None,
    out_features: int | None = None,
) -> nn.Module:
    """One quantized layer, on the device of its tensors.

    `tensors` maps stored suffixes (`trellis`, `suh`, ...) to tensors, and `config` is the
    checkpoint's `quantization_config`. `name` is the layer's name there. The sizes are needed only
    for a padded layer. The output has the input's dtype.
    """
    settings = config if isinstance(config, Mapping) else config.to_dict()
    with about(name or "the layer"):
        require_supported(settings)
        weight = _exl3.read(tensors, in_features, out_features)
        _exl3_config.check_listed(name or "", weight, settings)
        layer = Exl3Linear(weight, backend)
        layer.bind()
    return layer


def require_supported(config: Mapping[str, Any]) -> None:
    if (method := config.get("quant_method")) != "exl3":
        raise QuantError(f"its quant_method is {method!r}; this release runs 'exl3'")
