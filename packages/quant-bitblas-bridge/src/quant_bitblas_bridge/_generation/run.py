"""From configurations to operators in the cache."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from .. import _devices, _native, _store
from .._config import Config
from .._store import Compiled, Kernel, log
from . import schedules
from .schedules import Schedule
from .toolchain import BITBLAS, KernelError, Toolchain, toolchain
from .trial import Trial

MOST_BUCKETS, MOST_BUCKET_ROWS = 32, 65536
_MOST_FAILURES = 8


def buckets(rows: int | Iterable[int]) -> list[int]:
    """One row always gets a kernel of its own."""
    given = list(rows) if isinstance(rows, Iterable) else [rows]
    if len(given) > MOST_BUCKETS or not all(type(own) is int and 0 < own <= MOST_BUCKET_ROWS for own in given):
        raise ValueError(f"the rows to tune for are {rows!r}; give up to {MOST_BUCKETS} from 1 to {MOST_BUCKET_ROWS}")
    return sorted({1, *given})


@contextlib.contextmanager
def _alone(root: Path) -> Iterator[None]:
    """Processes take turns, so that none repeats another's work or disturbs its timing."""
    import fcntl  # generating is for Linux, but this module is imported everywhere

    root.mkdir(parents=True, exist_ok=True)
    with (root / "generate.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("Waiting for another process that is generating operators in %s.", root)
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # a file system without locks, where writing is still safe
            pass
        yield


class _Chooser:
    """Picks one operator's kernels. Without a GPU, a kernel is good if it compiles."""

    def __init__(self, config: Config, tools: Toolchain, device: torch.device | None) -> None:
        self._config, self._tools, self._device = config, tools, device
        self._trial = None if device is None else Trial(config, device)
        self._loaded: dict[Schedule, _native.Kernel] = {}
        self._failures: list[str] = []

    def _good(self, rows: int) -> Iterator[tuple[Schedule, Kernel]]:
        self._failures = []
        for schedule in schedules.candidates(self._config, rows):
            try:
                kernel = self._tools.kernel(self._config, schedule).result()
                if self._trial and self._device:
                    if schedule not in self._loaded:
                        self._loaded[schedule] = _devices.load(kernel, self._config, self._device)
                    if not self._trial.is_right(self._loaded[schedule], rows):
                        raise KernelError("its results are wrong")
            except KernelError as error:
                log.info("%s: the schedule %s is discarded: %s", self._config.name, schedule, error)
                self._failures.append(str(error))
                if len(self._failures) == _MOST_FAILURES:
                    return
            else:
                yield schedule, kernel

    def best(self, rows: int, count: int) -> Kernel:
        good = dict(itertools.islice(self._good(rows), count))
        if not good:
            raise RuntimeError(f"no kernel of {self._config.name} works for {rows} rows: {self._failures[0]}")
        if len(good) == 1 or not (trial := self._trial):
            return next(iter(good.values()))
        return good[min(good, key=lambda schedule: trial.microseconds(self._loaded[schedule], rows))]


@contextlib.contextmanager
def _aside(device: torch.device | None) -> Iterator[None]:
    """Trials run on a stream of their own, since the default one cannot be captured."""
    if device is None:
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        try:
            yield
        finally:
            torch.cuda.current_stream().synchronize()


def build(
    wanted: Callable[[], Sequence[Config]],
    root: Path,
    architectures: Sequence[int],
    rows: Sequence[int],
    device: torch.device | None = None,
    count: int = 1,
    progress: Callable[[int, int, Config], object] | None = None,
) -> list[Path]:
    """Tries `count` schedules for each bucket. `wanted` is asked once no other process is generating."""
    paths = []
    with toolchain(architectures) as tools, _alone(root), _aside(device):
        configs = wanted()
        if device and _native.driver_version() < 1000 * tools.cuda[0]:
            raise RuntimeError(f"nvcc is CUDA {tools.cuda[0]}, which this driver cannot run; upgrade the driver")
        for config, most in itertools.product(configs, rows):  # all compile while the first are tried
            for schedule in schedules.candidates(config, most)[:count]:
                tools.kernel(config, schedule)
        for done, config in enumerate(configs):
            if progress:
                progress(done, len(configs), config)
            chooser = _Chooser(config, tools, device)
            chosen = [chooser.best(most, count) for most in rows]
            # Neighbours with one kernel become one bucket.
            kernels = {
                most: own
                for most, own, after in zip(rows, chosen, [*chosen[1:], None], strict=True)
                if own is not after
            }
            tuned_on = torch.cuda.get_device_name(device) if device and count > 1 else None
            paths.append(
                _store.write(Compiled(config, tools.architectures, tools.cuda, BITBLAS, tuned_on, kernels), root)
            )
    return paths
