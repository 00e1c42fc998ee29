"""Holds activations between their uses: in the device's memory while there is room, and then on disk."""

import tempfile
import weakref
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import torch

from .._errors import writing


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


class Held:
    """A tensor on a shelf. Its room is free again once nothing refers to this."""

    def __init__(self, shelf: "Shelf", tensor: torch.Tensor, offset: int | None) -> None:
        self.nbytes = tensor.nbytes
        self._shelf, self._offset, self._device = shelf, offset, tensor.device
        self._tensor = tensor if offset is None else tensor.to("meta")

    def get(self) -> torch.Tensor:
        """It is laid out alike wherever it was kept, so results do not depend on that. Do not change it."""
        if self._offset is None:
            return self._tensor
        tensor = torch.empty_like(self._tensor, device="cpu")
        self._shelf.read(self._offset, tensor)
        return tensor.to(self._device)


class Shelf:
    """The file has no name, so not even a killed run leaves it behind."""

    def __init__(self, room: float = float("inf"), folder: Path | None = None) -> None:
        self._room, self._folder = room, folder
        self._file: IO[bytes] | None = None
        self._gaps: dict[int, list[int]] = defaultdict(list)  # offsets by size: a batch always needs the same
        self.spilled_bytes = 0

    def put(self, tensor: torch.Tensor) -> Held:
        tensor, size = tensor.detach().clone(memory_format=torch.contiguous_format), tensor.nbytes
        offset = None
        if size <= self._room:
            self._room -= size
        else:
            offset = self._write(tensor)
        held = Held(self, tensor, offset)
        weakref.finalize(held, self._release, size, offset)
        return held

    def _release(self, size: int, offset: int | None) -> None:
        if offset is None:
            self._room += size
        else:
            self._gaps[size].append(offset)

    def _write(self, tensor: torch.Tensor) -> int:
        gaps = self._gaps[tensor.nbytes]
        offset = gaps.pop() if gaps else self.spilled_bytes
        with writing(f"activations to {self._folder or tempfile.gettempdir()}"):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (see close)
            self._file.seek(offset)
            self._file.write(_bytes_of(tensor.cpu()))
            self._file.flush()
        self.spilled_bytes = max(self.spilled_bytes, offset + tensor.nbytes)
        return offset

    def read(self, offset: int, into: torch.Tensor) -> None:
        file: Any = self._file
        file.seek(offset)
        if file.readinto(_bytes_of(into)) != into.nbytes:
            raise OSError("the file of spilled activations has been cut short")

    def close(self) -> None:
        if self._file:
            self._file.close()
