"""The QQQ layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from ..formats import _qqq
from ..formats._integer_config import require_plain_four_bits
from . import _backends
from ._backends import Choice
from ._packed import Format, PackedLinear, moved
from ._teams import Product


class QqqLinear(PackedLinear):
    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: int | None, outputs: int | None) -> None:
        super().__init__()
        weight = _qqq.read(tensors, inputs, outputs)
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.group_size = _qqq.GROUP if weight.is_grouped else -1
        self._requested = "auto"
        self.hold(tensors)

    def stored(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False))

    def _checked(self) -> _qqq.QqqWeight:
        return _qqq.read(self.stored(), self.in_features, self.out_features)

    def matrix(self) -> torch.Tensor:
        return self._checked().matrix()

    def facts(self) -> dict[str, Any]:
        return {"format": _qqq.NAME, "bits": 4, "group_size": self.group_size}

    def choose(self, backend: str, device: torch.device, dtype: torch.dtype | None) -> Choice:
        return _backends.choose(backend, device, "machete", lambda: "no kernel runs this format")

    def start(self, backend: str, dtype: torch.dtype | None) -> None:
        self._requested, self.choice, self._weight = backend, self.choose(backend, self.device, dtype), self._checked()
        self.note_bound()

    def make_ready(self, dtype: torch.dtype) -> None:
        if not self.is_bound():
            self.start(self._requested, dtype)

    def alone(self, x: torch.Tensor) -> torch.Tensor:
        return self._weight.forward(x)

    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        was_bound = self.is_bound()
        self.hold({suffix: moved(tensor, fn) for suffix, tensor in self.stored().items()})
        if was_bound:
            self.start(self._requested, None)

    @classmethod
    def together(cls, experts: Sequence[Sequence[Self]]) -> Product | None:
        return None

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, group_size={self.group_size}"


class QqqFormat(Format):
    suffixes = frozenset(_qqq.SUFFIXES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        require_plain_four_bits(config)

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> QqqLinear:
        return QqqLinear(tensors, inputs, outputs)
