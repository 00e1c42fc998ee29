"""Which code runs a layer."""

import functools
from dataclasses import dataclass

import torch

from .. import _kernels
from .._errors import QuantError, log

BACKENDS = ("auto", "torch", "exl3")


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    is_fallback: bool = False


def require_known(backend: str) -> None:
    if backend not in BACKENDS:
        raise QuantError(f"backend is {backend!r}; an EXL3 layer runs on {', '.join(BACKENDS)}")


def choose(requested: str, device: torch.device) -> Choice:
    require_known(requested)
    if requested == "torch":
        return Choice("torch", "asked for")
    problem = _kernels.find("exl3").unavailable_reason(device)
    if problem is None:
        return Choice("exl3", "asked for" if requested == "exl3" else f"native kernels for {device.type}")
    if requested == "exl3":
        raise QuantError(f"the exl3 backend cannot run on {device}: {problem}")
    return Choice("torch", problem, is_fallback=True)


@functools.cache
def announce_fallback(reason: str) -> None:
    log.warning("EXL3 layers run on the slow torch reference: %s", reason)
