"""How the package speaks to its user: one exception type and one logger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("quant_core")


class QuantError(ValueError):
    """A mistake in the input, settings or environment. The message names the cause."""


class WriteError(QuantError, OSError):
    """The disk is full, or refuses a write."""


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        failure = WriteError(f"cannot write {what}: {error}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts the name of the file or module at work in front of any QuantError."""
    try:
        yield
    except QuantError as error:
        raise QuantError(f"{subject}: {error}") from error.__cause__


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some(names: list[str], limit: int = 3) -> str:
    """The first few of many names, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
