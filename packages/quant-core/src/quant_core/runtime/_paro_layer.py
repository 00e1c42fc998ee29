"""The ParoQuant layer, and its engines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _kernels
from ..formats import _paro
from ..formats._integer_config import require_plain_four_bits
from ..formats._paro import ParoWeight, Rotation
from . import _backends, _engines
from ._backends import Choice
from ._engines import Engine
from ._integer_layer import EngineLinear
from ._packed import Format


class _Reference(_engines.Reference):
    def tensors(self) -> dict[str, torch.Tensor]:
        weight: ParoWeight = self.weight()
        return weight.inner.tensors() | weight.rotation.tensors()


class _Machete(_engines.Native):
    def __init__(self, weight: ParoWeight) -> None:
        inner, rotation = _engines.Machete.prepack(weight.inner).packed, weight.rotation
        form = {"group_size": rotation.group_size, "in_features": weight.in_features}
        super().__init__(_kernels.find("machete").module.ParoWeight.prepack(inner, **rotation.tensors(), **form))

    def weight(self) -> ParoWeight:
        packed = self.packed
        # Copies, since siblings share theirs and safetensors refuses to save shared tensors.
        rotation = Rotation(
            packed.channel_scales.clone(), packed.pairs.clone(), packed.theta.clone(), packed.group_size
        )
        return ParoWeight(rotation, _engines.Machete(packed.inner).weight(), packed.in_features)


def _machete_problem(weight: ParoWeight, device: torch.device) -> str | None:
    form = weight.inner.in_features, weight.rotation.group_size, len(weight.rotation.pairs)
    return _engines.kind_problem("ParoWeight", "ParoQuant", device, *form) or _engines.machete_problem(
        weight.inner, device
    )


class ParoLinear(EngineLinear[ParoWeight]):
    title = "ParoQuant"

    def __init__(self, tensors: Mapping[str, torch.Tensor], inputs: int | None, outputs: int | None) -> None:
        super().__init__(tensors, _paro.read(tensors, inputs, outputs))
        self.group_size = self.outline.rotation.group_size

    def _read(self, tensors: Mapping[str, torch.Tensor]) -> ParoWeight:
        return _paro.read(tensors, self.in_features, self.out_features)

    def _written(self, weight: ParoWeight) -> dict[str, torch.Tensor]:
        return weight.tensors()

    def _chosen(
        self, weight: ParoWeight, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[Choice, Callable[[ParoWeight], Engine]]:
        choice = _backends.choose(backend, device, "machete", lambda: _machete_problem(weight, device))
        return choice, _Machete if choice.backend == "machete" else _Reference

    def facts(self) -> dict[str, Any]:
        return {"format": _paro.NAME, "bits": 4, "group_size": self.group_size}

    def memory_bytes(self, choice: Choice) -> int:
        """Siblings with one rotation hold it once, and each counts it."""
        inner, rotation = self.outline.inner, self.outline.rotation
        held = _engines.memory_bytes(inner, choice) + sum(tensor.nbytes for tensor in rotation.tensors().values())
        if choice.backend == "machete":
            held += _kernels.find("machete").module.ParoWeight.packed_bytes(inner.in_features, len(rotation.pairs))
        return held


class ParoFormat(Format):
    suffixes = frozenset(_paro.SUFFIXES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        require_plain_four_bits(config)

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> ParoLinear:
        return ParoLinear(tensors, inputs, outputs)
