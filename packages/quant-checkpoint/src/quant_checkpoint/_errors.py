"""How the package speaks to its user: exceptions, and events on the standard logger."""

import logging
from collections.abc import Sequence

log = logging.getLogger("quant_checkpoint")


class CheckpointError(Exception):
    """The message names the cause."""


class Busy(CheckpointError):
    """Another writer holds the folder."""


class Damaged(CheckpointError):
    """A stored file is missing, or is not what was written."""


class DiskFull(CheckpointError):
    """There was no room for a write. What was committed before is whole."""


class Mismatch(CheckpointError):
    """The folder holds another run. `fields` names all that differs."""

    def __init__(self, message: str, fields: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.fields = tuple(fields)


def event(kind: str, message: str, level: int = logging.INFO, **fields: object) -> None:
    """Logs a record that has `event` and the fields as attributes."""
    log.log(level, "%s", message, extra={"event": kind, **fields})
