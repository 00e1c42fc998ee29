"""What AWQ, QQQ and ParoQuant share: formats of one rate, solved on an integer grid."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from .._errors import QuantError
from ..formats._integer_layouts import AWQ, Layout
from ..formats._integer_peers import dynamic_rules
from . import _rounding
from ._base import Method, Outline


@dataclass(frozen=True)
class FourBitMethod(Method):
    default_head_bits: ClassVar[float | None] = None
    solves_together: ClassVar[bool] = True
    group_sizes: ClassVar[tuple[int, ...]]

    bits: float = 4
    _: dataclasses.KW_ONLY
    group_size: int = 128
    drift: float = 0.5

    def __post_init__(self) -> None:
        if self.bits != 4:
            raise QuantError(f"bits is {self.bits!r}; {self.name} has only 4. For other rates, use exl3 or gptq")
        self._require_among("group_size", self.group_sizes)
        self._require_between("drift", 0, 1)

    @property
    def needs_drift(self) -> bool:
        return self.drift > 0

    def rates(self) -> tuple[float, ...]:
        return (4,)

    def relative_error(self) -> float:
        return 15**-2

    def working_bytes(self, inputs: int, outputs: int) -> int:
        return _rounding.working_bytes(inputs, outputs)

    def _shared_config(self, outline: Outline, facts: Mapping[str, Any], method: str, form: str) -> dict[str, Any]:
        """In GPTQModel's keys."""
        layouts = {name: Layout(AWQ, 4, layer.method.group_size, False) for name, layer in outline.layers.items()}
        ((default, _),) = Counter(layouts.values()).most_common(1)
        skipped = dict.fromkeys(name for name in outline.plain if name != outline.head)
        dynamic = dynamic_rules({**skipped, **layouts}, default, ["group_size"])
        return {
            "quant_method": method,
            "format": form,
            "checkpoint_format": form,
            "bits": 4,
            "group_size": default.group_size,
            "desc_act": False,
            "lm_head": outline.head in layouts,
            "pack_dtype": "int32",
            **({"dynamic": dynamic} if dynamic else {}),
            "meta": {**facts.get("meta", {}), "algorithm": self.name},
        }
