"""Writes a model's tensors as safetensors shards, holding only a piece at a time.

The safetensors library wants a whole shard in memory. Here the headers are written first, from
shapes, and each tensor's bytes go to their place as they come.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from ..models._checkpoint import INDEX, SINGLE
from ..models._tensor_files import DTYPES, Tensors

SHARD_BYTES = 2 << 30
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(_NAMES[tensor.dtype], tuple(tensor.shape), tensor.nbytes)

    @classmethod
    def stored(cls, tensors: Tensors, key: str) -> Self:
        return cls(tensors.places[key].dtype, tuple(tensors.headers[key].shape), tensors.places[key].nbytes)


class Shards:
    def __init__(self, folder: Path, entries: Mapping[str, Entry]) -> None:
        groups: list[list[str]] = [[]]
        filled = 0
        for name, entry in sorted(entries.items()):
            if filled and filled + entry.nbytes > SHARD_BYTES:
                groups.append([])
                filled = 0
            groups[-1].append(name)
            filled += entry.nbytes
        self._entries, self._written = entries, dict.fromkeys(entries, 0)
        self._places: dict[str, tuple[Path, int]] = {}
        for number, names in enumerate(groups, 1):
            file = SINGLE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._begin(folder / file, names)
        weight_map = {name: path.name for name, (path, _) in sorted(self._places.items())}
        total = sum(entry.nbytes for entry in entries.values())
        self._index = {} if len(groups) == 1 else {INDEX: {"metadata": {"total_size": total}, "weight_map": weight_map}}

    def _begin(self, path: Path, names: list[str]) -> None:
        # Wide elements go first, which aligns every tensor.
        names = sorted(
            names, key=lambda name: -self._entries[name].nbytes / (math.prod(self._entries[name].shape) or 1)
        )
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in names:
            entry = self._entries[name]
            header[name] = {
                "dtype": entry.dtype,
                "shape": entry.shape,
                "data_offsets": [end, end := end + entry.nbytes],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {name: (path, 8 + len(text) + header[name]["data_offsets"][0]) for name in names}

    def write_bytes(self, name: str, chunks: Iterable[Any]) -> None:
        """The next part of a tensor, or all of it."""
        path, start = self._places[name]
        with path.open("r+b") as file:
            file.seek(start + self._written[name])
            self._written[name] += sum(map(file.write, chunks))

    def write(self, name: str, tensor: torch.Tensor) -> None:
        self.write_bytes(name, [tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()])

    def finish(self) -> dict[str, Any]:
        """The index by its file name, if one is needed."""
        for name, entry in self._entries.items():
            if self._written[name] != entry.nbytes:
                raise RuntimeError(f"{name} was planned with {entry.nbytes} bytes, and got {self._written[name]}")
        return self._index
