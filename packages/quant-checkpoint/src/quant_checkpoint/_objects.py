"""Immutable objects: safetensors files that are named by their SHA-256."""

import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from . import _codec, _disk
from ._errors import CheckpointError, Damaged, event

Listing = dict[str, dict[str, Any]]
"""For each object's name, its `bytes` and the names of its `parts`."""


class Saved:
    """A value that has been written once. In a state it takes the value's place, and costs nothing to commit."""

    def __init__(self, objects: "Objects", name: str, size: int, parts: Iterable["Saved"]) -> None:
        self._objects, self._name, self._size, self._parts = objects, name, size, tuple(parts)

    def load(self) -> Any:
        """A new copy of the value. Raises `Damaged` unless its checksum holds."""
        self._objects.verify(self)
        return self._objects.read(self)

    def __repr__(self) -> str:
        return f"<Saved {self._name[:12]}, {self._size} bytes>"


def reachable(roots: Iterable[Saved]) -> dict[str, Saved]:
    """With each object after its parts."""
    found: dict[str, Saved] = {}
    stack = [(root, False) for root in roots]
    while stack:
        saved, parts_done = stack.pop()
        if parts_done:
            found[saved._name] = saved
        elif saved._name not in found:
            stack += [(saved, True), *((part, False) for part in saved._parts)]
    return found


def listing(root: Saved) -> Listing:
    """The root comes last."""
    return {
        name: {"bytes": saved._size, "parts": [part._name for part in saved._parts]}
        for name, saved in reachable([root]).items()
    }


class Objects:
    def __init__(self, folder: Path, drafts: Path) -> None:
        self._folder, self._drafts = folder, drafts
        self._in_hand: weakref.WeakSet[Saved] = weakref.WeakSet()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def _handle(self, name: str, size: int, parts: Iterable[Saved]) -> Saved:
        saved = Saved(self, name, size, parts)
        self._in_hand.add(saved)
        return saved

    def handles(self, listed: Listing) -> list[Saved]:
        made: dict[str, Saved] = {}
        for name, entry in listed.items():
            made[name] = self._handle(name, entry["bytes"], [made[part] for part in entry["parts"]])
        return list(made.values())

    def write(self, value: Any) -> Saved:
        began = time.perf_counter()
        parts: dict[str, Saved] = {}

        def name_of(part: Any) -> str | None:
            if not isinstance(part, Saved):
                return None
            if part._objects is not self:
                raise CheckpointError(f"{part} comes from another Run; load it, and save it in this one")
            parts[part._name] = part
            return part._name

        buffers = _codec.encode(value, name_of)
        with _disk.draft_in(self._drafts) as draft:
            save_file(buffers, draft)
            draft.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private
            name, size = _disk.file_digest(draft), draft.stat().st_size
            _disk.install(draft, self._path(name))  # also over a file of that name, which may be damaged
        seconds = time.perf_counter() - began
        event("capture", f"captured {size} bytes", file=str(self._path(name)), bytes=size, seconds=seconds)
        return self._handle(name, size, parts.values())

    def verify(self, saved: Saved) -> None:
        path = self._path(saved._name)
        try:
            if (size := path.stat().st_size) != saved._size:
                fault = "is truncated" if size < saved._size else "has grown"
                raise Damaged(f"{path} {fault}: it has {size} bytes, and {saved._size} were written")
            if _disk.file_digest(path) != saved._name:
                raise Damaged(f"{path} is damaged: its checksum does not hold")
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        except OSError as error:  # it may well be whole, so it must not be passed over
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error

    def read(self, saved: Saved, lost: Collection[Saved] = ()) -> Any:
        """The value of a verified object, with None for its parts that are `lost`."""
        parts: Mapping[str, Saved | None] = {part._name: None if part in lost else part for part in saved._parts}
        path = self._path(saved._name)
        try:
            return _codec.decode(load_file(path), parts.__getitem__)
        except (SafetensorError, ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
            # The bytes are those that were written, so an older generation would do no better.
            raise CheckpointError(f"cannot rebuild the state in {path}: {error}") from error

    def collect(self, committed: Collection[str]) -> int:
        """Removes the objects that no generation lists and the job does not hold. Returns how many."""
        kept = {self._path(name) for name in (*committed, *(saved._name for saved in self._in_hand))}
        unused = [path for path in self._folder.glob("[0-9a-f]" * 64 + ".safetensors") if path not in kept]
        for path in unused:
            path.unlink()
        return len(unused)
