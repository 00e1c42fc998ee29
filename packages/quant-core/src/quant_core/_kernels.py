"""Finds the optional kernel packages, which announce themselves by entry point."""

import functools
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from ._errors import QuantError, first_line

GROUP = "quant_core.kernels"
INTERFACES = {"exl3": 1, "machete": 1, "bitblas": 1}
_OLDEST = {"exl3": (0, 2), "machete": (0, 2), "bitblas": (0, 1)}  # the releases that have everything we call
PACKAGES = {"exl3": "quant-exl3-kernels", "machete": "quant-machete", "bitblas": "quant-bitblas-bridge"}


@dataclass(frozen=True)
class Kernels:
    """A kernel package's module, or the reason why there is none to use."""

    module: Any = None
    problem: str | None = None
    version: str = ""

    def unavailable_reason(self, device: torch.device) -> str | None:
        reason: str | None = self.problem or self.module.unavailable_reason(device)
        return reason


@functools.cache
def find(name: str) -> Kernels:
    entry = next(iter(metadata.entry_points(group=GROUP, name=name)), None)
    if entry is None:
        return Kernels(problem=f"{PACKAGES[name]} is not installed; in a clone, run: pip install '.[{name}]'")
    try:
        module = entry.load()
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        return Kernels(problem=f"{entry.value} is installed but fails to import ({first_line(error)}); reinstall it")
    interface = getattr(module, "INTERFACE", None)
    if interface != INTERFACES[name]:
        return Kernels(
            problem=f"{entry.value} has interface {interface}, and this quant-core knows {INTERFACES[name]}; "
            "upgrade the older of the two"
        )
    if entry.dist and tuple(map(int, re.findall(r"\d+", entry.dist.version)[:2])) < _OLDEST[name]:
        return Kernels(problem=f"{PACKAGES[name]} {entry.dist.version} is too old for this quant-core; upgrade it")
    return Kernels(module, version=entry.dist.version if entry.dist else "")


def choose_device(device: torch.device | str | None) -> torch.device:
    """The device that was asked for if it works, or else by default a GPU if there is one."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.zeros(1, device=device).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise QuantError(f"cannot use the device {str(device)!r}: {first_line(error)}") from error
    return found
