"""Which GPUs can run the kernels, and what a plan needs to know of one."""

import functools
from typing import NamedTuple

import torch

from . import _native

MOST_SPLIT = 8


class Gpu(NamedTuple):
    multiprocessors: int
    clusters: tuple[int, ...]
    """How many clusters of 1, 2, ... blocks run at once. Empty unless it is a Hopper that this build serves."""


def describe() -> str:
    """One line about this build."""
    return "CUDA: " + (", ".join(f"sm_{name}" for name in _native.architectures.split()) or "not built")


def unavailable_reason(device: torch.device | str = "cuda") -> str | None:
    """Why the kernels cannot run on a device, or None if they can."""
    device = torch.device(device)
    if device.type != "cuda" or torch.version.hip:
        return "it has kernels for NVIDIA GPUs only"
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if not _native.architectures:
        return "it was built without CUDA; install a release wheel, or rebuild it where nvcc and the GPU are"
    index = torch.cuda.current_device() if device.index is None else device.index
    return _reason_of(index) if index < torch.cuda.device_count() else f"there is no {device}"


@functools.cache
def _reason_of(index: int) -> str | None:
    if (capability := torch.cuda.get_device_capability(index)) < (8, 0):
        return "it needs compute capability 8.0, and the GPU has {}.{}".format(*capability)
    with torch.cuda.device(index):
        return _native.unavailable_reason() or None


@functools.cache
def gpu(device: torch.device) -> Gpu:
    """Raises if the kernels cannot run there."""
    if reason := unavailable_reason(device):
        raise RuntimeError(f"quant-machete cannot run on {device}: {reason}")
    facts = torch.cuda.get_device_properties(device)
    sizes = range(1, MOST_SPLIT + 1) if facts.major == 9 and "90a" in _native.architectures.split() else ()
    with torch.cuda.device(device):
        return Gpu(facts.multi_processor_count, tuple(map(_native.resident_clusters, sizes)) if sizes else ())
