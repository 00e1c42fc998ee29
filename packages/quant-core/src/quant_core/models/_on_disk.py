"""A weight that stays in its file, so that an embedding or a head costs only the rows in use."""

from collections.abc import Callable
from typing import Any, Self

import torch

_ATEN = torch.ops.aten
_WHOLE_SLICE: tuple[Any, ...] = (0, None, None, 1)  # the defaults of axis, start, end and step
Reader = Callable[[torch.Tensor], torch.Tensor]


class OnDisk(torch.Tensor):
    """Looks like a tensor on the device. `read` gives the stored rows with some ascending numbers.

    Lookups and slices of rows read just those. Any other use reads the whole, for as long as it takes.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _read: Reader
    _row_axis: int

    def __new__(cls, like: torch.Tensor, device: torch.device, read: Reader, row_axis: int = 0) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)

    def __init__(self, like: torch.Tensor, device: torch.device, read: Reader, row_axis: int = 0) -> None:
        self._read, self._row_axis = read, row_axis

    def _rows(self, numbers: torch.Tensor) -> torch.Tensor:
        rows = self._read(numbers).to(self.device, self.dtype)
        return rows.T if self._row_axis else rows

    def _numbers(self) -> torch.Tensor:
        return torch.arange(self.shape[self._row_axis], device="cpu")

    def _lazily(self, operator: Any, *args: Any) -> torch.Tensor | None:
        if operator in (_ATEN.detach.default, _ATEN.alias.default):
            return OnDisk(self, self.device, self._read, self._row_axis)
        if self.ndim == 2 and (operator is _ATEN.t.default or (operator, args) == (_ATEN.permute.default, ([1, 0],))):
            turned = torch.empty(self.shape[::-1], dtype=self.dtype, device="meta")
            return OnDisk(turned, self.device, self._read, 1 - self._row_axis)
        if operator is _ATEN.slice.Tensor:
            axis, start, end, step = args + _WHOLE_SLICE[len(args) :]
            if axis == self._row_axis:
                return self._rows(self._numbers()[start:end:step])
            if len(range(self.shape[axis])[start:end:step]) == self.shape[axis]:
                return self._lazily(_ATEN.alias.default)
        if operator is _ATEN.select.int and args[0] == self._row_axis:
            return self._rows(self._numbers()[args[1], None]).select(args[0], 0)
        if operator is _ATEN.embedding.default and not self._row_axis:
            numbers, places = args[0].unique(return_inverse=True)
            return self._rows(self._numbers().index_select(0, numbers.cpu()))[places]
        return None

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], OnDisk) and (result := args[0]._lazily(operator, *args[1:])) is not None:
            return result

        def whole(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [whole(item) for item in value]
            return value._rows(value._numbers()) if isinstance(value, OnDisk) else value

        return operator(*whole(args), **{name: whole(value) for name, value in (kwargs or {}).items()})
