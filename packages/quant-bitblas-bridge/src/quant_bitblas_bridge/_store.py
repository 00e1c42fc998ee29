"""Compiled operators on disk: in the user's cache, and in the wheel.

An operator is one zip file, `FORMAT/configuration/architectures-cuda-bitblas[-tuned].zip`, which holds `operator.json`
and GPU code for each bucket of rows. It has no paths and no host code, so it can be copied to any machine.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._config import Config

FORMAT = "1"
SHIPPED = Path(__file__).parent / "operators"
MOST_BYTES = 64 << 20
_MOST_HEADER_BYTES = 1 << 16

log = logging.getLogger("quant_bitblas_bridge")
_chosen_folder: Path | None = None


@dataclass(frozen=True)
class Kernel:
    schedule: str
    name: str
    arguments: list[str]
    threads: list[int]
    blocks: int
    """Along the outputs."""
    block_rows: int
    shared_bytes: int
    image: bytes = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Compiled:
    config: Config
    architectures: list[int]
    """Such as 90. There is also PTX, which the driver compiles for later GPUs."""
    cuda: list[int]
    """nvcc's major and minor version."""
    bitblas: str
    tuned_on: str | None
    kernels: dict[int, Kernel]
    """By the most rows that each is meant for. The last also takes any more."""

    def fit(self, architecture: int, driver: int) -> int:
        """0 if it cannot run on such a GPU, and higher the better it suits. Driver 13020 is that of CUDA 13.2."""
        major, minor = self.cuda
        if driver < 1000 * major:
            return 0
        if any(own // 10 == architecture // 10 and own <= architecture for own in self.architectures):
            return 3 if architecture in self.architectures else 2
        return int(self.architectures[0] < architecture and driver >= 1000 * major + 10 * minor)


def cache_folder() -> Path:
    """What `set_cache_folder` chose, or `$QUANT_BITBLAS_CACHE`, or `quant/bitblas` in the user's cache."""
    if chosen := _chosen_folder or os.environ.get("QUANT_BITBLAS_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "quant" / "bitblas"


def set_cache_folder(folder: str | os.PathLike[str] | None) -> None:
    """For every later lookup. None restores the default. Operators are native code, so trust the folder."""
    global _chosen_folder
    _chosen_folder = None if folder is None else Path(folder).expanduser().absolute()


def write(compiled: Compiled, root: Path) -> Path:
    """Readers see the old file or the whole new one."""
    targets = "_".join(map(str, compiled.architectures))
    stem = f"sm_{targets}-cuda{compiled.cuda[0]}-bitblas{compiled.bitblas}{'-tuned' if compiled.tuned_on else ''}"
    path = root / FORMAT / compiled.config.name / f"{stem}.zip"
    header: dict[str, Any] = dataclasses.asdict(compiled) | {"config": compiled.config.name}
    images = {f"{rows}.fatbin": kernel.pop("image") for rows, kernel in header["kernels"].items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in {"operator.json": json.dumps(header, indent=1), **images}.items():
                    archive.writestr(zipfile.ZipInfo(name), content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED or info.file_size > limit:
        raise ValueError(f"{name} is compressed, or larger than {limit} bytes")
    return archive.read(info)  # which checks its CRC


def _numbers(values: Any, count: int) -> bool:
    return len(values) == count > 0 and all(type(value) is int and 0 <= value < 2**31 for value in values)


def read(path: Path) -> Compiled:
    """Raises `ValueError` if the file is damaged, or is not the operator that its folder names."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES} bytes")
        with zipfile.ZipFile(path) as archive:
            header = json.loads(_member(archive, "operator.json", _MOST_HEADER_BYTES))
            kernels = {
                int(rows): Kernel(**fields, image=_member(archive, f"{rows}.fatbin", MOST_BYTES))
                for rows, fields in header["kernels"].items()
            }
        found = Compiled(
            **header | {"config": Config.from_name(header["config"]), "kernels": dict(sorted(kernels.items()))}
        )
        sizes = [[*own.threads, own.blocks, own.block_rows, own.shared_bytes] for own in kernels.values()]
        targets = _numbers(found.cuda, 2) and _numbers(found.architectures, len(found.architectures))
        if not (sizes and targets and all(_numbers(own, 6) for own in sizes)):
            raise ValueError("its description is incomplete")
    except (OSError, EOFError, zipfile.BadZipFile, RuntimeError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(str(error) or type(error).__name__) from error
    if found.config.name != path.parent.name:
        raise ValueError(f"it is the operator {found.config.name}")
    return found


def files(root: Path, name: str = "*") -> list[Path]:
    return sorted((root / FORMAT).glob(f"{name}/sm_*.zip"))


@functools.lru_cache(256)
def _remembered(path: Path, *state: int) -> Compiled | None:
    """A model asks once for each layer. A file that has changed is in another state."""
    try:
        return read(path)
    except ValueError as error:
        log.warning("The operator %s is not used, since it is damaged: %s. Delete it.", path, error)
        return None


def stored(root: Path, name: str = "*") -> Iterator[tuple[Path, Compiled]]:
    """Damaged files are reported and passed over."""
    for path in files(root, name):
        with contextlib.suppress(FileNotFoundError):
            state = path.stat()
            if found := _remembered(path, state.st_ino, state.st_size, state.st_mtime_ns):
                yield path, found


def find(config: Config, architecture: int, driver: int) -> Compiled | None:
    """The one that suits the GPU best: tuned here if there is one, and then the wheel's."""
    found = [own for root in (SHIPPED, cache_folder()) for _, own in stored(root, config.name)]

    def rank(own: Compiled) -> tuple[Any, ...]:
        return own.fit(architecture, driver), own.tuned_on is not None, own.cuda

    return max((own for own in found if own.fit(architecture, driver)), key=rank, default=None)
