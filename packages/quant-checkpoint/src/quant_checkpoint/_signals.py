"""Puts SIGINT and SIGTERM off until the job reaches a safe point."""

import contextlib
import os
import signal
import threading
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the job at a safe point. `signal` is its number."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signal).name}"


class SafeStop:
    """A context in which the first signal waits for `check`, and a second acts as it would outside.

    Python gives signals to the main thread alone, so on any other this does nothing.
    """

    def __init__(self) -> None:
        self.pending: int | None = None
        """The signal that is waiting."""
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler from outside Python, which could not be put back.
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._previous[number] = handler
                    signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if kind is None:
            self.check()  # a signal is never swallowed

    def check(self) -> None:
        """A safe point: raises `Interrupted` if a signal is waiting."""
        number, self.pending = self.pending, None
        if number is not None:
            if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                handler(number, None)  # the program's own, which has been kept waiting
            raise Interrupted(number)

    def _note(self, number: int, _frame: object) -> None:
        self.pending = number
        self._restore()
        with contextlib.suppress(OSError):  # not through logging, whose stream the signal may have interrupted
            os.write(2, b"\nStopping at the next safe point. A second signal stops at once.\n")

    def _restore(self) -> None:
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            signal.signal(number, handler)
