"""Reads safetensors files by the tensor, by the row or by the byte."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from .._errors import QuantError, first_line

CHUNK_BYTES = 8 << 20
_ADVICE_BYTES = 128 << 10  # Linux reads no more for one call than the disk's window, which is this by default
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Place:
    path: Path
    start: int
    nbytes: int
    dtype: str
    """As the file spells it."""


def _advise(places: list[Place]) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    for place in places:
        with contextlib.suppress(OSError), place.path.open("rb", buffering=0) as file:
            for done in range(0, place.nbytes, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, place.nbytes - done)
                os.posix_fadvise(file.fileno(), place.start + done, length, os.POSIX_FADV_WILLNEED)


class Tensors:
    """The tensors of some files. `headers` has each one's shape and dtype, on the meta device.

    Parts of tensors are read without mapping the file, since mapped pages count as the process's memory.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.headers: dict[str, torch.Tensor] = {}
        self.places: dict[str, Place] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as checked, path.open("rb") as file:
                    length = int.from_bytes(file.read(8), "little")
                    header = json.loads(file.read(length))
                    entries = {key: header[key] for key in list(checked.keys())}
            except (SafetensorError, OSError) as error:
                raise QuantError(f"cannot read {path}: {first_line(error)}") from error
            for key, entry in entries.items():
                if key in self.places:
                    raise QuantError(f"the tensor {key} is in both {self.places[key].path} and {path}")
                start, end = entry["data_offsets"]
                self.places[key] = Place(path, 8 + length + start, end - start, entry["dtype"])
                dtype = DTYPES.get(entry["dtype"], torch.uint8)
                self.headers[key] = torch.empty(entry["shape"], dtype=dtype, device="meta")

    def read(self, keys: list[str]) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for path in dict.fromkeys(self.places[key].path for key in keys):
            with safe_open(path, "pt") as file:
                found |= {key: file.get_tensor(key) for key in keys if self.places[key].path == path}
        return found

    def read_ahead(self, keys: list[str]) -> None:
        """Asks the system to bring tensors into its own cache. A thread asks, since a busy disk makes it wait."""
        places = sorted((self.places[key] for key in keys), key=lambda place: (place.path, place.start))
        threading.Thread(target=_advise, args=(places,), name="read-ahead", daemon=True).start()

    def read_rows(self, key: str, numbers: torch.Tensor) -> torch.Tensor:
        header, place = self.headers[key], self.places[key]
        width = place.nbytes // len(header)
        rows = torch.empty((len(numbers), width), dtype=torch.uint8, device="cpu")
        starts = (numbers.diff(prepend=numbers[:1] - 2) != 1).nonzero()[:, 0].tolist()  # of consecutive rows
        with place.path.open("rb") as file:
            for start, end in zip(starts, [*starts[1:], len(numbers)], strict=False):
                file.seek(place.start + int(numbers[start]) * width)
                if file.readinto(rows[start:end].numpy().data) != (end - start) * width:
                    raise QuantError(f"{place.path} has been cut short")
        return rows.view(header.dtype).view(len(numbers), *header.shape[1:])

    def chunks(self, key: str) -> Iterator[bytearray]:
        place = self.places[key]
        with place.path.open("rb") as file:
            file.seek(place.start)
            for done in range(0, place.nbytes, CHUNK_BYTES):
                chunk = bytearray(min(CHUNK_BYTES, place.nbytes - done))
                if file.readinto(chunk) != len(chunk):
                    raise QuantError(f"{place.path} has been cut short")
                yield chunk
