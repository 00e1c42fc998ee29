"""Which code runs a layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._errors import QuantError, log

BACKENDS = ("auto", "torch", "exl3", "machete", "bitblas")


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    is_fallback: bool = False


def require_known(backend: str) -> None:
    if backend not in BACKENDS:
        raise QuantError(f"backend is {backend!r}; use one of {', '.join(BACKENDS)}")


def choose(requested: str, device: torch.device, native: str, problem_of_native: Callable[[], str | None]) -> Choice:
    """Between torch and the `native` backend of a layer's format."""
    require_known(requested)
    if requested == "torch":
        return Choice("torch", "asked for")
    if requested not in ("auto", native):
        raise QuantError(f"the {requested} backend does not run this format; use auto, {native} or torch")
    if (problem := problem_of_native()) is None:
        return Choice(native, "asked for" if requested == native else f"native kernels for {device.type}")
    if requested == native:
        raise QuantError(f"the {native} backend cannot run on {device}: {problem}")
    return Choice("torch", problem, is_fallback=True)


@functools.cache
def announce_fallback(layers: str, reason: str) -> None:
    log.warning("%s layers run on a slow fallback in torch: %s", layers, reason)
