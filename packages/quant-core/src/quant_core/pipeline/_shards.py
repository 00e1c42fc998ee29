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


def _files(entries: Mapping[str, Entry], only_file: str | None) -> dict[str, list[str]]:
    if only_file:
        return {only_file: sorted(entries)}
    groups: list[list[str]] = [[]]
    filled = 0
    for name, entry in sorted(entries.items()):
        if filled and filled + entry.nbytes > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += entry.nbytes
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}


def _index(entries: Mapping[str, Entry], files: Mapping[str, list[str]]) -> dict[str, Any]:
    weight_map = {name: file for file, names in files.items() for name in names}
    total = sum(entry.nbytes for entry in entries.values())
    return {} if len(files) == 1 else {INDEX: {"metadata": {"total_size": total}, "weight_map": weight_map}}


def _header(entries: Mapping[str, Entry], names: list[str]) -> tuple[bytes, dict[str, int]]:
    """A file's first bytes, and where each tensor starts after them."""
    # Wide elements go first, which aligns every tensor.
    names = sorted(names, key=lambda name: -entries[name].nbytes / (math.prod(entries[name].shape) or 1))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        entry = entries[name]
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end := end + entry.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: header[name]["data_offsets"][0] for name in names}


def shard_bytes(entries: Mapping[str, Entry], only_file: str | None = None) -> tuple[int, dict[str, Any]]:
    """Of all shards, and the index by its file name if one is needed."""
    files = _files(entries, only_file)
    headers = sum(len(_header(entries, names)[0]) for names in files.values())
    return headers + sum(entry.nbytes for entry in entries.values()), _index(entries, files)


class Shards:
    def __init__(self, folder: Path, entries: Mapping[str, Entry], only_file: str | None = None) -> None:
        """With `only_file`, there is that one, however large."""
        files = _files(entries, only_file)
        self._entries, self._written, self._index = entries, dict.fromkeys(entries, 0), _index(entries, files)
        self._places: dict[str, tuple[Path, int]] = {}
        for file, names in files.items():
            header, starts = _header(entries, names)
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(header)
            self._places |= {name: (folder / file, len(header) + start) for name, start in starts.items()}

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
