"""What a run has finished, kept so that the same command can go on from there.

The state is the sampled rows, what the analysis found, the rates and each solved block. Activations
can be computed again from those, so a copy of them is added only as often as it costs little.
"""

import contextlib
import functools
import hashlib
import importlib
import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import QuantError, WriteError, first_line, log, writing
from ..models._streams import Batch
from ._parcel import Parcel
from ._ranks import Ranks

REVISION = 1
"""Raise it when blocks that were solved before could no longer be finished with. It strands such runs."""
ACTIVATION_SHARE = 0.02
"""Of the run's time, that copies of the activations may take."""
_FIRST_GUESS = 200e6  # bytes a second, until a copy has been timed
Step = int | None  # a block, or None for the head


@functools.cache
def library() -> Any:
    """quant-checkpoint, or None."""
    try:
        return importlib.import_module("quant_checkpoint")
    except ImportError as error:
        if error.name != "quant_checkpoint":
            raise QuantError(f"quant-checkpoint fails to import ({first_line(error)}); reinstall it") from error
        return None


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> dict[str, Any]:
        return vars(Parcel.from_bytes(self._path.read_bytes()))


class _Scratch:
    """Stands in for quant-checkpoint. It keeps blocks out of memory, and nothing for a later run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, itertools.count()
        folder.mkdir()

    def save(self, value: dict[str, Any]) -> _File:
        path = self._folder / f"{next(self._numbers)}.safetensors"
        with writing(path):
            path.write_bytes(Parcel(**value).to_bytes())
        return _File(path)


class Journal:
    """Every rank has one and makes the same calls. Rank 0 alone reads and writes."""

    def __init__(self, ranks: Ranks, stop: Any, store: Any = None, folder: Path | None = None, disk: int = 0) -> None:
        self._ranks, self._stop, self._store, self._folder, self._disk = ranks, stop, store, folder, disk
        self._durable = store is not None and not isinstance(store, _Scratch)
        self._state: dict[str, Any] = {"rows": None, "steps": {}, "activations": None, "seconds": 0.0}
        if self._durable:
            self._state = store.restore(self._state, partial=True)  # a damaged block is solved again, by itself
        self._state = {"findings": {}, "allocation": None} | self._state
        done = [step for step, saved in self._state["steps"].items() if saved]
        analysed = [block for block, saved in self._state["findings"].items() if saved]
        facts = [done, bool(self._state["rows"]), self._state["seconds"], analysed, self._state["allocation"]]
        known = ranks.from_rank(0, Parcel(facts)).info
        self.analysed: set[int] = set(known[3])
        self.allocation: dict[str, float] | None = known[4]
        self.done: set[Step] = set(known[0])
        self.has_rows: bool = known[1]
        self._earlier_seconds: float = known[2]
        self._began = self._copied_at = time.perf_counter()
        self._copy_seconds: float | None = None

    @property
    def is_worth_keeping(self) -> bool:
        return self._durable and bool(self.done or self.has_rows or self.analysed or self.allocation)

    @property
    def seconds(self) -> float:
        """Over this attempt, and the earlier ones up to their last commits."""
        return self._earlier_seconds + time.perf_counter() - self._began

    def safe_point(self) -> None:
        if self._stop:
            self._stop.check()

    def _commit(self) -> None:
        if self._durable:
            self._store.commit(self._state | {"seconds": self.seconds})

    def rows(self) -> list[torch.Tensor]:
        return self._ranks.from_rank(0, Parcel(**self._state["rows"].load()) if self._store else None).rows()

    def commit_rows(self, rows: list[torch.Tensor]) -> None:
        """Blocks that were solved on rows which have since been damaged are kept only if these are the same."""
        digest = hashlib.sha256(Parcel.of_rows(rows).to_bytes()).hexdigest()
        if not self._ranks.from_rank(0, Parcel(self._state.setdefault("rows_digest", digest) == digest)).info:
            self._state |= {"steps": {}, "activations": None, "rows_digest": digest, "findings": {}, "allocation": None}
            self.done, self.analysed, self.allocation = set(), set(), None
        if self._durable:
            self._state["rows"] = self._store.save(vars(Parcel.of_rows(rows)))
            self._commit()
            self.has_rows = True
        self.safe_point()

    def commit_findings(self, block: int, findings: Parcel) -> None:
        if self._store:
            self._state["findings"][block] = self._store.save(vars(findings))
            self._commit()
        self.analysed.add(block)

    def findings(self, block: int, with_tensors: bool = True) -> Parcel:
        parcel = Parcel(**self._state["findings"][block].load()) if self._store else Parcel()
        return self._ranks.from_rank(0, parcel if with_tensors else Parcel(parcel.info))

    def commit_allocation(self, allocation: dict[str, float]) -> None:
        """Rank 0's."""
        self.allocation = self._state["allocation"] = self._ranks.from_rank(0, Parcel(allocation)).info
        self._commit()

    def read(self, step: Step) -> Parcel:
        """On rank 0."""
        return Parcel(**self._state["steps"][step].load())

    def solved(self, step: Step) -> Parcel:
        return self._ranks.from_rank(0, self.read(step) if self._store else None)

    def commit(self, step: Step, solved: Parcel, batches: Sequence[Batch]) -> None:
        """`batches` have passed that block. Without any, no more activations are needed."""
        if self._store:
            self._state["steps"][step] = self._store.save(vars(solved))
            self._state["findings"].pop(step, None)
            if not batches and self._state["activations"]:
                self._state["activations"] = None
                self._commit()  # twice, so that neither generation keeps their room from the output
            self._commit()
        self.done.add(step)
        if step is not None and batches and self._copy_is_due(batches):
            self._copy_activations(step + 1, batches)
        self.safe_point()

    def _copy_is_due(self, batches: Sequence[Batch]) -> bool:
        if not (self._durable and self._folder and self._ranks.count == 1 and all(b.is_stateless for b in batches)):
            return False
        size = sum(batch.held.nbytes for batch in batches)
        cost = self._copy_seconds or size / _FIRST_GUESS + 0.005 * len(batches)
        due = cost <= ACTIVATION_SHARE * (time.perf_counter() - self._copied_at)
        return due and shutil.disk_usage(self._folder).free > self._disk + size

    def _copy_activations(self, block: int, batches: Sequence[Batch]) -> None:
        began = time.perf_counter()
        saved = [self._store.save(vars(Parcel(batch.in_tuple, {"hidden": batch.hidden.cpu()}))) for batch in batches]
        self._state["activations"] = {"block": block, "batches": saved}
        self._commit()
        self._copied_at = time.perf_counter()
        self._copy_seconds = self._copied_at - began

    def restore_activations(self, batches: Sequence[Batch], latest: int) -> int:
        """Moves new batches on to a block that is no later than `latest`, and returns its number."""
        copy = self._state["activations"]
        if not copy or copy["block"] > latest or len(copy["batches"]) != len(batches) or not all(copy["batches"]):
            return 0
        for batch, saved in zip(batches, copy["batches"], strict=True):
            parcel = Parcel(**saved.load())
            batch.in_tuple, batch.hidden = parcel.info, parcel.tensors["hidden"].to(batch.ids.device)
        return int(copy["block"])


@contextlib.contextmanager
def journal_in(folder: Path | None, identity: dict[str, Any], ranks: Ranks, disk: int) -> Iterator[Journal]:
    """`folder` is rank 0's work folder, and `disk` the room that copies of activations must leave there."""
    checkpoint = library()
    if checkpoint is None:
        if folder and holds_state(folder):
            raise QuantError(
                f"{folder} holds an interrupted run, and resuming needs quant-checkpoint: in a clone, run "
                "pip install '.[checkpoint]'. Or remove that folder to start afresh"
            )
        log.warning("This run cannot resume if it is interrupted. In a clone, run: pip install '.[checkpoint]'")
        yield Journal(ranks, None, folder and _Scratch(folder / "blocks"))
        return
    hardware = checkpoint.environment(("torch", "transformers"), [ranks.device])
    devices = [parcel.info for parcel in ranks.gather(Parcel(hardware["devices"][0]))]
    identity = identity | hardware | {"ranks": ranks.count, "devices": devices, "revision": REVISION}
    try:
        with contextlib.ExitStack() as exits:
            run = folder and exits.enter_context(
                checkpoint.Run(folder / "state", identity, generators=False, signals=False)
            )
            yield Journal(ranks, exits.enter_context(checkpoint.SafeStop()), run, folder, disk)
    except checkpoint.CheckpointError as error:
        raise (WriteError if isinstance(error, checkpoint.DiskFull) else QuantError)(str(error)) from error


def holds_state(folder: Path) -> bool:
    return any((folder / "state" / "generations").glob("*.json"))
