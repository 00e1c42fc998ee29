"""The output folder. It is built next to its place and appears there by one rename, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from .._errors import QuantError, log, writing
from ..models._checkpoint import Checkpoint
from ._documents import encoded
from ._journal import holds_state
from ._machine import shown

_MARKER = "quant-work.lock"


def check_free(out: Path, source: Path, record: str) -> bool:
    """Whether a finished result is there already, as its `record` file shows. Raises if anything else is."""
    if out == source.resolve():
        raise QuantError(f"the output {out} is the source model; choose another folder")
    if not out.exists():
        return False
    if (out / record).is_file():
        return True
    if not out.is_dir() or any(out.iterdir()):
        raise QuantError(f"{out} already exists and was not made by this tool with this command; choose another folder")
    if out.is_mount() or out == Path.cwd():
        raise QuantError(
            f"{out} is a mount point or the current folder, and cannot be replaced; name a folder inside it"
        )
    return False


def work_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.quant-work")


def check_room(out: Path, needed: int) -> int:
    """Raises unless the run can write so many bytes beside `out`. Returns how many it can."""
    place = next(folder for folder in out.parents if folder.exists())
    if not place.is_dir() or not os.access(place, os.W_OK | os.X_OK):
        raise QuantError(f"cannot write to {place}: it is not a folder that this user may change")
    room = shutil.disk_usage(place).free
    for path in work_path(out).rglob("*"):  # what an earlier attempt wrote is used again, or removed
        with contextlib.suppress(OSError):
            room += path.stat().st_size if path.is_file() else 0
    if room < needed:
        raise QuantError(f"{place} has {room / 1e6:.0f} MB free, and the run needs {shown(needed)}")
    return room


def _remove(path: Path) -> None:
    """Manifests go first and the marker last, so that a kill leaves a folder which the next run can use."""
    for part in [path / "state" / "generations", *path.iterdir()]:
        if part.name != _MARKER:
            shutil.rmtree(part, ignore_errors=True)


@contextlib.contextmanager
def work_folder(out: Path) -> Iterator[Path]:
    """Locked while in use. It outlasts a failure only if there is something in it to resume."""
    path = work_path(out)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()) and not (path / _MARKER).exists() and not holds_state(path):
            raise QuantError(f"{path} is in the way and was not made by this tool; move it")
        lock = filelock.FileLock(path / _MARKER)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise QuantError(f"another run is writing to {out}") from None
    except OSError as error:
        raise QuantError(f"cannot write to {out.parent}: {error.strerror}") from error
    keep = True
    try:
        for unfinished in ("model", "blocks"):
            shutil.rmtree(path / unfinished, ignore_errors=True)
        yield path
        keep = False
    finally:
        if keep := keep and holds_state(path):
            shutil.rmtree(path / "model", ignore_errors=True)
        else:
            _remove(path)
        lock.release()
        if not keep:
            shutil.rmtree(path, ignore_errors=True)  # Windows cannot remove a held lock


def clear_leftovers(out: Path) -> None:
    """Of a run that was killed just after it had published."""
    if work_path(out).exists():
        try:
            with work_folder(out):
                pass
        except QuantError as error:
            log.warning("%s is left as it is: %s", work_path(out), error)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_documents(folder: Path, documents: Mapping[str, Any]) -> None:
    for name, content in documents.items():
        (folder / name).write_bytes(encoded(content))


@contextlib.contextmanager
def staged(work: Path, out: Path, source: Checkpoint) -> Iterator[Path]:
    """A folder with the source's side files, which becomes `out` once it has been filled."""
    staging = work / "model"
    with writing(f"the model to {out}"):
        staging.mkdir()
        for file in source.side_files():
            (staging / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / file, staging / file)
        yield staging
        for path in [*staging.rglob("*"), staging]:
            _sync(path)
        if out.exists():
            out.rmdir()  # fails unless it is still empty
        staging.rename(out)
        _sync(out.parent)
