"""The operators that this process can call: finding, generating and loading them."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from . import _devices, _native, _store
from ._config import Config
from ._generation import run
from ._generation.schedules import ROWS
from ._generation.toolchain import generator_problem
from ._store import Compiled, log

CANDIDATES = 8


class Operator:
    """Loaded on one GPU."""

    def __init__(self, compiled: Compiled, device: torch.device) -> None:
        self._limits = list(compiled.kernels)[:-1]
        self._kernels = [_devices.load(kernel, compiled.config, device) for kernel in compiled.kernels.values()]

    def kernel(self, rows: int) -> _native.Kernel:
        return self._kernels[bisect.bisect_left(self._limits, rows)]


_loaded: dict[tuple[str, int], Operator] = {}
_replaced: list[Operator] = []  # a CUDA graph may still hold their kernels


def describe() -> str:
    """One line about this installation."""
    shipped, cached = (len(_store.files(root)) for root in (_store.SHIPPED, _store.cache_folder()))
    return (
        f"{shipped} operators in the wheel and {cached} in the cache; {generator_problem() or 'it can generate more'}"
    )


def is_at_hand(config: Config, device: torch.device | str = "cuda") -> bool:
    """Whether the wheel or the cache has this operator for the device."""
    if _devices.unavailable_reason(device):
        return False
    device = _devices.usable(device)
    return (config.name, device.index) in _loaded or _devices.find(config, device) is not None


def loaded(config: Config, device: torch.device, rows: Sequence[int] = (), tune: bool = False) -> Operator:
    """If it is not at hand, it is generated for `rows`, unless those are empty."""
    if (operator := _loaded.get((config.name, device.index))) is not None and device.type == "cuda":
        return operator
    if not is_at_hand(config, device := _devices.usable(device)):
        absent = f"the operator {config.name} is neither in the wheel nor in {_store.cache_folder()}"
        if not rows:
            raise RuntimeError(f"{absent}; make it with: quant-bitblas generate {config.name}")
        if problem := generator_problem():
            raise RuntimeError(f"{absent}, and {problem}")
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{absent}; call the layer once before capturing a graph")
        log.warning("Generating%s the operator %s. This is done once.", " and tuning" * tune, config.name)
        generate(config, device=device, rows=rows, tune=tune)
    compiled = _devices.find(config, device)
    assert compiled
    return _loaded.setdefault((config.name, device.index), Operator(compiled, device))


def generate(
    configs: Config | Iterable[Config],
    *,
    device: torch.device | str | None = None,
    architectures: Iterable[int] | None = None,
    rows: int | Iterable[int] = ROWS,
    tune: bool = True,
    candidates: int = CANDIDATES,
    force: bool = False,
    progress: Callable[[int, int, Config], object] | None = None,
) -> list[Path]:
    """Puts operators into the cache, and returns the new files. Those at hand are passed over, unless `force`.

    On a GPU, each kernel is checked against the reference, and with `tune` the fastest of `candidates` is kept for each
    bucket of `rows`. With `architectures`, such as `[80, 90]`, no GPU is used: the schedules are those of the most
    similar tuned operator. `progress` is called before each operator, with how many are done, of how many, and which.
    """
    unique = list(dict.fromkeys([configs] if isinstance(configs, Config) else configs))
    buckets = run.buckets(rows)
    if type(candidates) is not int or candidates < 1:
        raise ValueError(f"the number of candidates is {candidates!r}; it must be at least 1")
    if architectures is None:
        if device is None and (reason := _devices.unavailable_reason()):
            raise RuntimeError(f"{reason}; to generate for another machine, name its architectures, such as 90")
        gpu = _devices.usable(device or "cuda")
        targets, driver = [_devices.architecture(gpu)], _native.driver_version()
    else:
        gpu, targets, driver = None, list(architectures), 2**31
        if device is not None or not targets or not all(type(target) is int for target in targets):
            raise ValueError("give either a device, or architectures as numbers, such as [80, 90]")

    def is_wanted(config: Config) -> bool:
        found = [(target, _store.find(config, target, driver)) for target in targets]
        return force or not all(own and (gpu or target in own.architectures) for target, own in found)

    def wanted() -> list[Config]:
        return list(filter(is_wanted, unique))

    if not wanted():
        return []
    try:
        return run.build(
            wanted, _store.cache_folder(), targets, buckets, gpu, candidates if gpu and tune else 1, progress
        )
    finally:
        names = {config.name for config in unique}
        _replaced.extend(_loaded.pop(key) for key in list(_loaded) if key[0] in names)
