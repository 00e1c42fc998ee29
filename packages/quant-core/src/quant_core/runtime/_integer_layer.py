"""The layer of every integer format."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch

from ..formats import _integer_layouts
from ..formats._integer import IntegerWeight
from ..formats._integer_config import IntegerConfig
from ..formats._integer_layouts import Layout
from . import _backends, _engines
from ._backends import Choice
from ._engines import Engine
from ._packed import Format, PackedLinear, moved
from ._teams import Product


class IntegerLinear(PackedLinear):
    """Until it is started, its buffers are the file's. Then they are its engine's, and the state dict is the file's."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], layout: Layout, inputs: int | None, outputs: int | None
    ) -> None:
        super().__init__()
        weight = _integer_layouts.read(tensors, layout, inputs, outputs)
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.layout, self.bits, self.group_size = layout, layout.bits, layout.group_size
        self._dtypes = {suffix: tensor.dtype for suffix, tensor in tensors.items()}
        self.outline = weight.to(torch.device("meta"))
        self._engine: Engine | None = None
        self.hold(tensors)

    def integer_weight(self) -> IntegerWeight:
        if self._engine:
            return self._engine.weight()
        return _integer_layouts.read(self.stored(), self.layout, self.in_features, self.out_features)

    def stored(self) -> dict[str, torch.Tensor]:
        if not self._engine:
            return dict(self.named_buffers(recurse=False))
        written = _integer_layouts.write(self._engine.weight(), self.layout)
        if self._dtypes.get("weight_zero_point") == torch.int8:
            signed = self._engine.weight().all_zeros().T.int() - 2 ** (self.bits - 1)
            written["weight_zero_point"] = signed.contiguous()
        return {suffix: written[suffix].to(dtype) for suffix, dtype in self._dtypes.items()}

    def matrix(self) -> torch.Tensor:
        return self.integer_weight().matrix()

    def facts(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "format": layout.name,
            "bits": layout.bits,
            "group_size": layout.group_size,
            "sym": layout.sym,
            "act_order": layout.desc_act,
        }

    def choose(self, backend: str, device: torch.device, dtype: torch.dtype | None) -> Choice:
        return _engines.choose(self.outline, backend, device, dtype)[0]

    def memory_bytes(self, choice: Choice) -> int:
        return _engines.memory_bytes(self.outline, choice)

    def start(self, backend: str, dtype: torch.dtype | None) -> None:
        self._wishes = backend, dtype
        self._bind(self.integer_weight())

    def _bind(self, weight: IntegerWeight) -> None:
        (backend, dtype), device = self._wishes, weight.words.device
        self.choice, engine = _engines.choose(weight, "torch" if weight.words.is_meta else backend, device, dtype)
        self._adopt(engine(weight))

    def _adopt(self, engine: Engine) -> None:
        self._engine = engine
        self.hold({})
        for name, tensor in engine.tensors().items():
            self.register_buffer(name, tensor, persistent=False)
        self.note_bound()

    def make_ready(self, dtype: torch.dtype) -> None:
        if not self._engine:  # it was offloaded while the model was loaded
            self.start("auto", dtype)
        elif not self.is_bound():
            self._bind(self.integer_weight().to(self.device))
        if self.choice.is_fallback:
            _backends.announce_fallback("Integer", self.choice.reason)

    def alone(self, x: torch.Tensor) -> torch.Tensor:
        return self._engine.forward(x)  # type: ignore[union-attr]

    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not self._engine:
            self.hold({suffix: moved(tensor, fn) for suffix, tensor in self.stored().items()})
        elif moved(torch.empty(0, dtype=torch.int32, device=self.device), fn).device != self.device:
            weight = self._engine.weight()
            tensors: dict[str, Any] = {name: moved(tensor, fn) for name, tensor in weight.tensors().items()}
            self._bind(dataclasses.replace(weight, **tensors))

    @classmethod
    def together(cls, experts: Sequence[Sequence[Self]]) -> Product | None:
        if not (found := _engines.bundled([[layer._engine for layer in layers] for layers in experts])):
            return None
        product, engines = found
        for layer, engine in zip(itertools.chain(*experts), engines, strict=True):
            layer._adopt(engine)
        return product

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + suffix: tensor for suffix, tensor in self.stored().items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        device, started = self.device, self._engine is not None
        self.hold({suffix: tensor.clone() for suffix, tensor in self.stored().items()})
        self._non_persistent_buffers_set.clear()
        self._engine = None
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if started:
            weight = self.integer_weight()
            self._bind(weight if device.type == "meta" else weight.to(device))

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bits={self.bits}, group_size={self.group_size}"


class IntegerFormat(Format):
    suffixes = frozenset(_integer_layouts.SUFFIXES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = IntegerConfig(config)

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> IntegerLinear:
        return IntegerLinear(tensors, self._config.layout(names), inputs, outputs)
