"""What can run here: instruction sets on the CPU, and the build and driver for a GPU."""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from . import _native
from ._schedule import Gpu

_FASTEST = _native.cpu_instruction_sets()[0]
_forced = threading.local()
_STAY = nullcontext()


def instruction_sets() -> list[str]:
    """Those of `avx512`, `avx2` and `portable` that this processor runs, fastest first."""
    return _native.cpu_instruction_sets()


def current_instruction_set() -> str:
    return getattr(_forced, "name", _FASTEST)


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Makes this thread's CPU calls use the named instruction set instead of the fastest."""
    if name not in instruction_sets():
        raise ValueError(f"this processor cannot run {name!r}; it has {', '.join(instruction_sets())}")
    before = current_instruction_set()
    _forced.name = name
    try:
        yield
    finally:
        _forced.name = before


def describe() -> str:
    """One line about this build and processor."""
    cuda = ", ".join(f"sm_{name}" for name in _native.cuda_architectures.split()) or "not built"
    return f"CPU: {current_instruction_set()}; CUDA: {cuda}"


def unavailable_reason(device: torch.device | str) -> str | None:
    """Why the kernels cannot run on a device, or None if they can."""
    device = torch.device(device)
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "there are kernels only for CPUs and NVIDIA GPUs"
    if not _native.cuda_architectures:
        return "this build has no CUDA code; install a release wheel, or rebuild it with nvcc on the PATH"
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    return _gpu_reason(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_reason(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"the GPU has compute capability {major}.{minor}, and the kernels need 8.0"
    with torch.cuda.device(index):
        return _native.cuda_unavailable_reason() or None


@functools.cache
def _require(device: torch.device) -> None:
    if reason := unavailable_reason(device):
        raise RuntimeError(f"the EXL3 kernels cannot run on {device}: {reason}")


def entered(device: torch.device) -> AbstractContextManager[object]:
    """Checks a tensor's device once, and makes it current for the length of a launch."""
    _require(device)
    if device.index is None or device.index == torch.cuda.current_device():
        return _STAY
    return torch.cuda.device(device)


def stream_of(device: torch.device) -> int:
    # The public route builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def gpu(device: torch.device) -> Gpu:
    facts = torch.cuda.get_device_properties(device)
    is_hopper = (facts.major, facts.minor) == (9, 0) and "90a" in _native.cuda_architectures.split()
    return Gpu(facts.multi_processor_count, is_hopper)
