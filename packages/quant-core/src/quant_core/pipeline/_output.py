"""The output folder. It is built next to its place and appears there by one rename, or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .._errors import QuantError
from ..models._checkpoint import INDEX, SINGLE, Checkpoint, Tensors
from . import _report

SHARD_BYTES = 2 << 30
_MARKER = "quant-work.lock"


def check_destination(out: Path, source: Path) -> _report.Report | None:
    """The report of a finished run that is already there. Raises if anything else is in the way."""
    if out == source.resolve():
        raise QuantError(f"the output {out} is the source model; choose another folder")
    if not out.exists():
        return None
    if (out / _report.FILE).is_file():
        return _report.read_report(out)
    if not out.is_dir() or any(out.iterdir()):
        raise QuantError(f"{out} already exists and was not made by this tool; choose another folder")
    if out.is_mount() or out == Path.cwd():
        raise QuantError(
            f"{out} is a mount point or the current folder, and cannot be replaced; name a folder inside it"
        )
    return None


@contextlib.contextmanager
def work_folder(out: Path, needed_bytes: int) -> Iterator["WorkFolder"]:
    path = out.with_name(f".{out.name}.quant-work")
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()) and not (path / _MARKER).exists():
            raise QuantError(f"{path} is in the way and was not made by this tool; move it")
        lock = filelock.FileLock(path / _MARKER)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise QuantError(f"another run is writing to {out}") from None
    except OSError as error:
        raise QuantError(f"cannot write to {out.parent}: {error.strerror}") from error
    try:
        work = WorkFolder(path)
        if (free := shutil.disk_usage(path).free) < needed_bytes:
            raise QuantError(
                f"{out.parent} has {free / 1e6:.0f} MB free, and the run needs {needed_bytes / 1e6:.0f} MB"
            )
        yield work
    finally:
        shutil.rmtree(path, ignore_errors=True)
        lock.release()
        shutil.rmtree(path, ignore_errors=True)  # Windows cannot remove a held lock


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _save(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise QuantError(f"cannot write {path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves its files readable by their owner alone


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self._blocks, self._staging = path / "blocks", path / "model"
        self._block_files: list[Path] = []
        for folder in (self._blocks, self._staging):
            shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
            folder.mkdir()

    def add_block(self, layers: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
        self._block_files.append(self._blocks / f"{len(self._block_files)}.safetensors")
        flat = {f"{name}.{suffix}": tensor for name, tensors in layers.items() for suffix, tensor in tensors.items()}
        _save(flat, self._block_files[-1])

    def publish(self, out: Path, source: Checkpoint, carried: Mapping[str, str], documents: Mapping[str, Any]) -> None:
        """`carried` maps names in the output to the source's tensors, and `documents` file names to JSON."""
        for file in source.side_files():
            (self._staging / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / file, self._staging / file)
        packed = Tensors(self._block_files)
        origins = {name: (packed, name) for name in packed.headers}
        origins |= {name: (source.tensors, key) for name, key in carried.items()}
        for name, content in {**documents, **self._write_shards(origins)}.items():
            (self._staging / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        for path in [*self._staging.rglob("*"), self._staging]:
            _sync(path)
        if out.exists():
            out.rmdir()  # fails unless it is still empty
        self._staging.rename(out)
        _sync(out.parent)

    def _write_shards(self, origins: Mapping[str, tuple[Tensors, str]]) -> dict[str, Any]:
        """Returns the index, if one is needed."""
        shards: list[list[str]] = [[]]
        filled = total = 0
        for name, (store, key) in sorted(origins.items()):
            size = store.headers[key].nbytes
            if filled and filled + size > SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled, total = filled + size, total + size
        weight_map: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            stores = {origins[name][0] for name in names}
            read = {
                store: store.read([origins[name][1] for name in names if origins[name][0] is store]) for store in stores
            }
            _save({name: read[origins[name][0]][origins[name][1]] for name in names}, self._staging / file)
            weight_map |= dict.fromkeys(names, file)
        return {} if len(shards) == 1 else {INDEX: {"metadata": {"total_size": total}, "weight_map": weight_map}}
