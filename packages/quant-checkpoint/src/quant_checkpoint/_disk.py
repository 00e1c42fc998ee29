"""Writes that survive a power cut, and failures that name their file."""

import contextlib
import errno
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from ._errors import CheckpointError, DiskFull


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def install(draft: Path, path: Path) -> None:
    """Gives a finished file its name. The content reaches the disk first, and the name before this returns."""
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        in_text = re.search(r"os error (\d+)|code: (\d+)", str(error))  # safetensors keeps no errno
        number = int(in_text[1] or in_text[2]) if in_text else getattr(error, "errno", None)
        reason = os.strerror(number) if number else str(error)
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFull(
                f"the disk of {folder} is full ({reason}). What was committed is safe; make room and run again"
            ) from error
        raise CheckpointError(f"cannot write to {folder}: {reason}") from error


@contextlib.contextmanager
def draft_in(drafts: Path) -> Iterator[Path]:
    """A name to write to. The file is removed unless it has been installed."""
    draft = drafts / uuid.uuid4().hex
    try:
        with writing(drafts.parent):
            yield draft
    finally:
        draft.unlink(missing_ok=True)
