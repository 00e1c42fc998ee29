"""The EXL3 layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils.dlpack import from_dlpack

from .. import _kernels
from ..formats import _exl3, _exl3_config
from ..formats._exl3 import Exl3Weight
from . import _backends
from ._backends import Choice
from ._packed import Format, PackedLinear, moved
from ._teams import Grouped, Product

_USED = ("trellis", "suh", "svh", "bias")


def _apart(view: torch.Tensor) -> torch.Tensor:
    """The same memory as a storage of its own."""
    return view if view.is_meta or view.untyped_storage().nbytes() <= view.nbytes else from_dlpack(view.detach())


class Exl3Linear(PackedLinear):
    """Holds a layer's stored tensors as buffers, and runs them on the best backend for their device."""

    def __init__(self, weight: Exl3Weight, backend: str = "auto") -> None:
        super().__init__()
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.codebook, self.bits = weight.codebook, weight.bits
        self._requested = backend
        self._run: Callable[[torch.Tensor], torch.Tensor]
        self._weight: Any = None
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
        if self.choice.backend == "torch":
            sizes = self.in_features, self.out_features
            self._run = Exl3Weight(trellis, suh, svh, bias, self.codebook, *sizes).forward
            self._weight = None
            self.note_bound()
        else:
            self._adopt(_kernels.find("exl3").module.Weight(trellis, suh, svh, bias, **self._form()))

    def _form(self) -> dict[str, Any]:
        return {"codebook": self.codebook, "in_features": self.in_features, "out_features": self.out_features}

    def _adopt(self, weight: Any) -> None:
        """If the kernels needed copies, those become the buffers, so that there is one of each."""
        self._buffers.update({suffix: getattr(weight, suffix) for suffix in _USED})
        self._run = functools.partial(_kernels.find("exl3").module.linear, weight=weight)
        self._weight = weight
        self.note_bound()

    def make_ready(self, dtype: torch.dtype) -> None:
        if not self.is_bound():
            self._bind()
        if self.choice.is_fallback:
            _backends.announce_fallback("EXL3", self.choice.reason)

    def alone(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x)

    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._buffers.update({suffix: moved(tensor, fn) for suffix, tensor in self.stored().items()})
        if self.device.type != "meta":
            self._bind()
        elif self.team:
            self.team.forget()

    @classmethod
    def together(cls, experts: Sequence[Sequence[Self]]) -> Product | None:
        kernels = _kernels.find("exl3").module
        if len({len(layer._weight.suh) for layers in experts for layer in layers}) > 1:
            return None
        if len(experts) == 1:
            return functools.partial(kernels.linear_many, weights=[layer._weight for layer in experts[0]])
        parts = list(zip(*experts, strict=True))
        kinds = [
            {(own.codebook, own._weight.trellis.shape, own._weight.bias is None) for own in part} for part in parts
        ]
        if not hasattr(kernels, "Stack") or max(map(len, kinds)) > 1:
            return None
        stacks = []
        for part in parts:
            tensors = [[layer.get_buffer(suffix) for layer in part] for suffix in _USED]
            stacks.append(
                kernels.Stack(*(torch.stack(own) for own in tensors if own[0] is not None), **part[0]._form())
            )
            for number, layer in enumerate(part):
                layer._adopt(stacks[-1][number])
        return Grouped(kernels.linear_grouped, stacks)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """An expert's tensors are parts of a stack, which safetensors would take for tied weights."""
        for suffix, tensor in self.stored().items():
            destination[prefix + suffix] = _apart(tensor)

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
