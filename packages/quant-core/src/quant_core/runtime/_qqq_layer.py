"""The QQQ layer, and its engine on quant-machete."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from .. import _kernels
from ..formats import _qqq
from ..formats._integer import require_width
from ..formats._integer_config import require_plain_four_bits
from ..formats._qqq import QqqWeight
from . import _backends, _engines
from ._backends import Choice
from ._engines import Engine
from ._integer_layer import EngineLinear
from ._packed import Format


class _Machete(_engines.Native):
    """It packs the file's padding too, so that saving gives that back."""

    def __init__(self, weight: QqqWeight) -> None:
        scales = weight.channel_scales()
        bias = None if weight.bias is None else pad(weight.bias, (0, len(scales) - weight.out_features))
        kind = _kernels.find("machete").module.QqqWeight
        super().__init__(kind.prepack(weight.codes(), weight.group_scales(), scales, bias))
        self._sizes = weight.in_features, weight.out_features
        self.can_share = self._sizes == _qqq.padded(*self._sizes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.can_share:
            return self._matmul(x, self.packed)
        inputs, outputs = self._sizes
        require_width(x, inputs)
        x = x if inputs == self.packed.in_features else pad(x, (0, self.packed.in_features - inputs))
        return self._matmul(x, self.packed)[..., :outputs].contiguous()

    def weight(self) -> QqqWeight:
        (inputs, outputs), (codes, group_scales, channel_scales, bias) = self._sizes, self.packed.unpack()
        weight = _qqq.pack(codes, group_scales, channel_scales, None if bias is None else bias[:outputs])
        return dataclasses.replace(weight, in_features=inputs, out_features=outputs)


class QqqLinear(EngineLinear[QqqWeight]):
    title = "QQQ"

    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: int | None, outputs: int | None) -> None:
        super().__init__(tensors, _qqq.read(tensors, inputs, outputs))
        self.group_size = _qqq.GROUP if self.outline.is_grouped else -1

    def _read(self, tensors: Mapping[str, torch.Tensor]) -> QqqWeight:
        return _qqq.read(tensors, self.in_features, self.out_features)

    def _written(self, weight: QqqWeight) -> dict[str, torch.Tensor]:
        return weight.tensors() | {"s_group": weight.s_group.reshape(self.outline.s_group.shape)}  # also if empty

    def _chosen(
        self, weight: QqqWeight, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[Choice, Callable[[QqqWeight], Engine]]:
        form = *_qqq.padded(self.in_features, self.out_features), weight.s_group if weight.is_grouped else None
        choice = _backends.choose(
            backend, device, "machete", lambda: _engines.kind_problem("QqqWeight", self.title, device, *form)
        )
        return choice, _Machete if choice.backend == "machete" else _engines.Reference

    def facts(self) -> dict[str, Any]:
        return {"format": _qqq.NAME, "bits": 4, "group_size": self.group_size}

    def memory_bytes(self, choice: Choice) -> int:
        weight, (k, n) = self.outline, _qqq.padded(self.in_features, self.out_features)
        if choice.backend != "machete":
            return sum(tensor.nbytes for tensor in weight.tensors().values())
        packed: int = _kernels.find("machete").module.QqqWeight.packed_bytes(k, n, weight.is_grouped)
        return packed + 4 * n * (weight.bias is not None)


class QqqFormat(Format):
    suffixes = frozenset(_qqq.SUFFIXES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        require_plain_four_bits(config)

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> QqqLinear:
        return QqqLinear(tensors, inputs, outputs)
