"""The layer of every integer format, and what it shares with QQQ's and ParoQuant's."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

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


class _Decodable(Protocol):
    def matrix(self) -> torch.Tensor: ...


Weight = TypeVar("Weight", bound=_Decodable)


def _mapped(weight: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A format's weight, with each of its tensors changed."""
    if dataclasses.is_dataclass(weight) and not isinstance(weight, type):
        return dataclasses.replace(weight, **{name: _mapped(own, change) for name, own in vars(weight).items()})
    return change(weight) if isinstance(weight, torch.Tensor) else weight


class EngineLinear(PackedLinear, Generic[Weight]):
    """Until it is started, its buffers are the file's. Then they are its engine's, and the state dict is the file's."""

    title: ClassVar[str]
    """Of its format, in messages."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], weight: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self._dtypes = {suffix: tensor.dtype for suffix, tensor in tensors.items()}
        self.outline: Weight = _mapped(weight, lambda tensor: tensor.to("meta"))
        self._engine: Engine | None = None
        self.hold(tensors)

    @abstractmethod
    def _read(self, tensors: Mapping[str, torch.Tensor]) -> Weight: ...

    @abstractmethod
    def _written(self, weight: Weight) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def _chosen(
        self, weight: Weight, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[Choice, Callable[[Weight], Engine]]:
        """The weight may be on the meta device."""

    def unpacked(self) -> Weight:
        weight: Weight = self._engine.weight() if self._engine else self._read(self.stored())
        return weight

    def stored(self) -> dict[str, torch.Tensor]:
        if not self._engine:
            return dict(self.named_buffers(recurse=False))
        written = self._written(self._engine.weight())
        return {suffix: written[suffix].to(dtype) for suffix, dtype in self._dtypes.items()}

    def matrix(self) -> torch.Tensor:
        return self.unpacked().matrix()

    def choose(self, backend: str, device: torch.device, dtype: torch.dtype | None) -> Choice:
        return self._chosen(self.outline, backend, device, dtype)[0]

    def start(self, backend: str, dtype: torch.dtype | None) -> None:
        self._wishes = backend, dtype
        self._bind(self.unpacked())

    def _bind(self, weight: Any) -> None:
        (backend, dtype), words = self._wishes, getattr(weight, "inner", weight).words  # ParoQuant's are inside
        self.choice, engine = self._chosen(weight, "torch" if words.is_meta else backend, words.device, dtype)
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
            self._bind(_mapped(self.unpacked(), lambda tensor: tensor.to(self.device)))
        if self.choice.is_fallback:
            _backends.announce_fallback(self.title, self.choice.reason)

    def alone(self, x: torch.Tensor) -> torch.Tensor:
        return self._engine.forward(x)  # type: ignore[union-attr]

    def move(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not self._engine:
            self.hold({suffix: moved(tensor, fn) for suffix, tensor in self.stored().items()})
        elif moved(torch.empty(0, dtype=torch.int32, device=self.device), fn).device != self.device:
            self._bind(_mapped(self._engine.weight(), lambda tensor: moved(tensor, fn)))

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
            weight = self.unpacked()
            self._bind(weight if device.type == "meta" else _mapped(weight, lambda tensor: tensor.to(device)))

    def extra_repr(self) -> str:
        facts = self.facts()
        return f"{self.in_features} -> {self.out_features}, bits={facts['bits']}, group_size={facts['group_size']}"


class IntegerLinear(EngineLinear[IntegerWeight]):
    title = "Integer"

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], layout: Layout, inputs: int | None, outputs: int | None
    ) -> None:
        super().__init__(tensors, _integer_layouts.read(tensors, layout, inputs, outputs))
        self.layout, self.bits, self.group_size = layout, layout.bits, layout.group_size

    def _read(self, tensors: Mapping[str, torch.Tensor]) -> IntegerWeight:
        return _integer_layouts.read(tensors, self.layout, self.in_features, self.out_features)

    def _written(self, weight: IntegerWeight) -> dict[str, torch.Tensor]:
        written = _integer_layouts.write(weight, self.layout)
        if self._dtypes.get("weight_zero_point") == torch.int8:
            written["weight_zero_point"] = (weight.all_zeros().T.int() - 2 ** (self.bits - 1)).contiguous()
        return written

    def _chosen(
        self, weight: IntegerWeight, backend: str, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[Choice, Callable[[IntegerWeight], Engine]]:
        return _engines.choose(weight, backend, device, dtype)

    def facts(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "format": layout.name,
            "bits": layout.bits,
            "group_size": layout.group_size,
            "sym": layout.sym,
            "act_order": layout.desc_act,
        }

    def memory_bytes(self, choice: Choice) -> int:
        return _engines.memory_bytes(self.outline, choice)


class IntegerFormat(Format):
    suffixes = frozenset(_integer_layouts.SUFFIXES)

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = IntegerConfig(config)

    def layer(
        self, tensors: Mapping[str, torch.Tensor], names: Sequence[str], inputs: int | None, outputs: int | None
    ) -> IntegerLinear:
        return IntegerLinear(tensors, self._config.layout(names), inputs, outputs)
