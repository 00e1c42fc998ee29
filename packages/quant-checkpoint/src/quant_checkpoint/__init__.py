"""Crash-safe, resumable state for a long job. Only the names in `__all__` are public."""

from ._errors import Busy, CheckpointError, Damaged, DiskFull, Mismatch
from ._identity import environment
from ._objects import Saved
from ._run import Run
from ._signals import Interrupted, SafeStop

__all__ = [
    "Busy",
    "CheckpointError",
    "Damaged",
    "DiskFull",
    "Interrupted",
    "Mismatch",
    "Run",
    "SafeStop",
    "Saved",
    "environment",
]
