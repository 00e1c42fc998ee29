"""Which library multiplies float32 matrices on a CPU."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def _mkl_is_slow() -> bool:
    """It leaves AMD's AVX-512 unused."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open("rb") as file:
        return b"AuthenticAMD" in file.read(256) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


def _products_are_exact() -> bool:
    values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    return torch.equal(values @ torch.eye(256, dtype=torch.float32, device="cpu"), values)


@contextlib.contextmanager
def fastest_float32(device: torch.device) -> Iterator[None]:
    """Allowing bfloat16 is what makes torch use oneDNN, which stays in float32 on a CPU with no matrix unit."""
    if device.type != "cpu" or not _mkl_is_slow():
        yield
        return
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        if not _products_are_exact():
            settings.fp32_precision = before
        yield
    finally:
        settings.fp32_precision = before
