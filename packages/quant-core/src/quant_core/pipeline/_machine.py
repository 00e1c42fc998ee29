"""How much memory a device has, and sizes as people write them."""

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from .._errors import QuantError

_TYPICAL_PROCESS = 500_000_000  # Python with torch and transformers, where the system does not tell
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CUDA_CONTEXT = 800_000_000


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from a whole number or from text such as `8GB`, `1.5 GiB` or `512m`."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)?\s*", str(size), re.IGNORECASE)
    if not match or not float(match[1]):
        raise QuantError(f"{name} is {size!r}; write a size such as 8GB, 1.5GiB or 500MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def shown(size: float) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    digits = 2 if size < 10 * unit else 1 if size < 100 * unit else 0
    return f"{math.ceil(round(size / unit * 10**digits, 6)) / 10**digits:.{digits}f} {name}"


@dataclass(frozen=True)
class Memory:
    total: float
    free: float
    used: int
    """By this process, before the run."""


def _field(path: str, name: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(errors="replace"), re.MULTILINE):
            return int(match[1]) << 10
    return None


def _container_limit() -> float:
    """The tightest limit on this process's control group or one above it."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            root, file = ("memory", "memory.limit_in_bytes") if controllers == "memory" else ("", "memory.max")
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", root, folder, file).read_text()))
    return min(limits)


def peak_memory(device: torch.device) -> int | None:
    """Of a GPU's tensors, or of the whole process where the system tells."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _field("/proc/self/status", "VmHWM")


def memory_of(device: torch.device) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        used = torch.cuda.memory_allocated(device)
        return Memory(total, free + torch.cuda.memory_reserved(device) - used, used + _CUDA_CONTEXT)
    whole = _container_limit()
    with contextlib.suppress(AttributeError, ValueError):  # Windows
        whole = min(whole, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    used = _field("/proc/self/status", "VmRSS") or _TYPICAL_PROCESS
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    sharers = max(int(neighbours), 1) if neighbours.isdecimal() else 1
    available = min((_field("/proc/meminfo", "MemAvailable") or whole / 2) / sharers, whole / sharers - used)
    return Memory(whole, available, used)


@functools.cache
def _libc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


def keep_large_tensors_off_the_heap() -> None:
    """glibc comes to serve up to 32 MB from its heap, whose holes then let a long run's peak creep up by a third."""
    if adjust := getattr(_libc(), "mallopt", None):
        adjust(_M_MMAP_THRESHOLD, 16 << 20)
        adjust(_M_TRIM_THRESHOLD, 64 << 20)  # or it would give back, and fault in again, after every small one


def release(device: torch.device | None = None, limit: float = 0) -> None:
    """Hands freed memory back to the system. Allocators otherwise keep it, in pieces that the next step cannot use."""
    if trim := getattr(_libc(), "malloc_trim", None):
        trim(0)
    if device and device.type == "cuda" and torch.cuda.memory_reserved(device) > limit / 2:
        torch.cuda.empty_cache()
