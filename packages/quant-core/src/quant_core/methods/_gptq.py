"""The GPTQ method: a searched grid, and error feedback in the order of the inputs' importance."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from ..formats import _integer_layouts
from ..formats._integer_layouts import Layout
from . import _rounding
from ._base import Problem, Solution
from ._integer import IntegerMethod


@dataclass(frozen=True)
class GPTQ(IntegerMethod):
    """Settings for the GPTQ format and method.

    `bits` is the mean of 2, 3, 4 and 8. `group_size` is 32, 64, 128, or -1 for one scale per output.
    Without `sym`, groups get zero points. `act_order` solves the most active inputs first, with the
    groups left in place (`static`) or following that order (`g_idx`). `search` picks each scale for
    the least error. `drift` is the share of earlier layers' error that each layer sets out to repair.
    """

    name: ClassVar[str] = "gptq"
    solves_together: ClassVar[bool] = True

    _: dataclasses.KW_ONLY
    act_order: Literal["static", "g_idx", "none"] = "static"
    search: bool = True
    drift: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_among("act_order", ("static", "g_idx", "none"))
        self._require_among("search", (True, False))
        self._require_between("drift", 0, 1)

    @property
    def needs_drift(self) -> bool:
        return self.drift > 0

    @property
    def layout(self) -> Layout:
        return dataclasses.replace(super().layout, desc_act=self.act_order == "g_idx" and self.group_size != -1)

    def solve(self, problems: Iterable[Problem]) -> Iterator[Solution]:
        order = "static" if self.act_order == "g_idx" and not self.layout.desc_act else self.act_order
        recipe = _rounding.Recipe(int(self.bits), self.group_size, self.sym, self.drift, order, self.search)
        for own in _rounding.rounded(problems, recipe):
            yield own.solution(_integer_layouts.write(own.weight, self.layout))

    def working_bytes(self, inputs: int, outputs: int) -> int:
        return _rounding.working_bytes(inputs, outputs)
