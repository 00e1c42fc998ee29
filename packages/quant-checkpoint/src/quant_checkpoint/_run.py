"""A job's folder: its lock, its identity, and committing and restoring its state."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any, Self

import filelock

from . import _disk, _generators, _identity
from ._errors import Busy, CheckpointError, Damaged, Mismatch, event
from ._generations import Generations, Manifest
from ._objects import Objects, Saved, listing
from ._signals import SafeStop

_LOCK = "quant-checkpoint.lock"
_PARTS = ("generations", "objects", "drafts")


class Run:
    """A context in which one writer owns `folder`.

    `identity` is everything that the result depends on; a folder with another is refused. `keep`
    generations stay on disk. With `generators`, the global random generators are committed and
    restored too. With `signals`, SIGINT and SIGTERM wait for the next safe point.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        identity: Any,
        *,
        keep: int = 2,
        generators: bool = True,
        signals: bool = True,
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise CheckpointError(f"keep is {keep!r}; it must be a whole number of at least 1")
        self._folder = Path(os.path.expanduser(folder)).absolute()
        self._identity = _identity.flatten(identity)
        self._keep, self._with_generators, self._with_signals = keep, generators, signals
        self._generations = Generations(self._folder / "generations", self._folder / "drafts")
        self._objects = Objects(self._folder / "objects", self._folder / "drafts")
        self._stop = SafeStop()
        self._exits: contextlib.ExitStack | None = None
        self._manifests: dict[int, Manifest] = {}
        self._damaged: dict[int, str] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            with _disk.writing(self._folder):
                exits.callback(self._lock().release)
                self._read_manifests()
                shutil.rmtree(self._folder / "drafts", ignore_errors=True)
                for part in _PARTS:
                    (self._folder / part).mkdir(exist_ok=True)
                _disk.sync(self._folder)
                _disk.sync(self._folder.parent)
                if not self._damaged:  # a torn manifest's objects wait for the user's decision, or a commit
                    self._collect()
            if self._with_signals:
                exits.enter_context(self._stop)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        exits, self._exits = self._exits, None
        if exits:
            exits.__exit__(*failure)

    def _lock(self) -> filelock.BaseFileLock:
        """The system holds it, and so releases it when the process dies."""
        self._folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self._folder.iterdir() if not path.name.startswith(".")} - {"lost+found"}
        if names and _LOCK not in names and not (names <= set(_PARTS) and self._generations.numbers()):
            raise CheckpointError(f"{self._folder} holds other files; choose a new or empty folder")
        lock = filelock.FileLock(self._folder / _LOCK, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise Busy(f"another writer is using {self._folder}") from None
        return lock

    def _read_manifests(self) -> None:
        self._manifests, self._damaged = {}, {}
        for number in self._generations.numbers():
            try:
                self._manifests[number] = self._generations.read(number)
            except Damaged as error:
                self._damaged[number] = str(error)
        for manifest in self._manifests.values():
            fields, changes = _identity.differences(manifest.identity, self._identity)
            if fields:
                raise Mismatch(
                    f"{self._folder} holds another run: {changes}. "
                    "Change that back to resume it, or remove that folder to start afresh",
                    fields,
                )

    def _require_open(self) -> None:
        if self._exits is None:
            raise CheckpointError("the run is not open; use it as `with Run(...) as run:`")

    def save(self, value: Any) -> Saved:
        """Writes finished work once. It lasts if the result is part of a committed state."""
        self._require_open()
        return self._objects.write(value)

    def commit(self, state: Any) -> None:
        """Makes `state` the one that `restore` gives, whole or not at all. Then it is a safe point."""
        self._require_open()
        began = time.perf_counter()
        root = self._objects.write(state)
        generators = listing(self._objects.write(_generators.capture())) if self._with_generators else {}
        number = max((*self._manifests, *self._damaged), default=0) + 1
        manifest = Manifest(self._identity, listing(root), generators)
        self._generations.write(number, manifest)
        self._manifests[number] = manifest
        good = sorted(self._manifests.keys() - self._damaged.keys())
        with _disk.writing(self._folder):
            self._drop([*self._damaged, *good[: -self._keep]])
        self._report("commit", "committed", number, began)
        self.safe_point()

    def restore(self, default: Any = None, *, partial: bool = False) -> Any:
        """The newest whole state, or `default` if none was ever committed.

        Each damaged file is named in a warning. With `partial`, a damaged `Saved` value comes back
        as None, for a job that can make it again, and does not cost its generation.
        """
        self._require_open()
        began = time.perf_counter()
        faults: dict[str, str | None] = {}
        for number in sorted({*self._manifests, *self._damaged}, reverse=True):
            if number not in self._damaged:
                try:
                    state = self._restore(self._manifests[number], faults, partial)
                except Damaged as error:
                    self._damaged[number] = str(error)
                else:
                    self._report("restore", "restored", number, began)
                    return state
            self._warn(f"{self._damaged[number]}; generation {number} is passed over")
        if self._damaged:
            causes = "; ".join(dict.fromkeys(self._damaged.values()))
            raise Damaged(f"no generation in {self._folder} is whole: {causes}. Remove that folder to start afresh")
        return default

    def _restore(self, manifest: Manifest, faults: dict[str, str | None], partial: bool) -> Any:
        """Applies nothing until everything has been checked and rebuilt. `faults` spares second readings."""
        handles, generators = self._objects.handles(manifest.objects), self._objects.handles(manifest.generators)
        lost: dict[Saved, str] = {}
        for name, saved in zip([*manifest.objects, *manifest.generators], handles + generators, strict=True):
            if name not in faults:
                faults[name] = None
                try:
                    self._objects.verify(saved)
                except Damaged as error:
                    faults[name] = str(error)
            if fault := faults[name]:
                if not partial or saved is handles[-1] or saved in generators:
                    raise Damaged(fault)
                lost[saved] = fault
            elif saved is not handles[-1] and (part := next((p for p in saved._parts if p in lost), None)):
                lost[saved] = lost[part]
        state = self._objects.read(handles[-1], lost)
        if generators and self._with_generators:
            _generators.apply(self._objects.read(generators[0]))
        for fault in dict.fromkeys(lost.values()):
            self._warn(f"{fault}; that part is left out")
        return state

    def safe_point(self) -> None:
        """Raises `Interrupted` if a signal is waiting. Call it where stopping would lose nothing."""
        self._stop.check()

    def clear(self) -> None:
        """Forgets all that was committed, as when the job is done. If it is cut short, the newest state is whole."""
        self._require_open()
        with _disk.writing(self._folder):
            self._drop(sorted({*self._manifests, *self._damaged}))

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self._generations.path(number).unlink(missing_ok=True)
            self._manifests.pop(number, None)
            self._damaged.pop(number, None)
        self._collect()

    def _collect(self) -> None:
        listed = {name for each in self._manifests.values() for name in (*each.objects, *each.generators)}
        if count := self._objects.collect(listed):
            event("collect", f"removed {count} unused objects", logging.DEBUG, folder=str(self._folder), objects=count)

    def _warn(self, message: str) -> None:
        event("damage", message, logging.WARNING, folder=str(self._folder))

    def _report(self, kind: str, verb: str, number: int, began: float) -> None:
        event(
            kind,
            f"{verb} generation {number} in {self._folder}",
            folder=str(self._folder),
            generation=number,
            bytes=sum(entry["bytes"] for entry in self._manifests[number].objects.values()),
            seconds=time.perf_counter() - began,
        )
