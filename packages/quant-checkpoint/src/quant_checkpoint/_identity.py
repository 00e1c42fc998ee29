"""What makes a run this run: settings of any shape, flattened to named values that can be compared."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import os
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import _disk, _generators, _tensors
from ._codec import MAX_DEPTH
from ._errors import CheckpointError

_SHOWN = 8


def environment(packages: Iterable[str] = ("torch",), devices: Iterable[torch.device | str] = ()) -> dict[str, Any]:
    """For an identity: the packages' versions, and what kind of hardware each device is."""
    found: dict[str, Any] = {}
    for package in [packages] if isinstance(packages, str) else packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found | {"devices": [_hardware(torch.device(device)) for device in devices]}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu {torch.backends.cpu.get_cpu_capability()}" if device.type == "cpu" else device.type


def _hash(content: Any) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', None)}.{getattr(thing, '__qualname__', thing.__name__)}"


def _code(code: Any) -> str:
    """Without file names and line numbers."""
    if isinstance(code, types.CodeType):
        constants = [_code(constant) for constant in code.co_consts]
        return repr((code.co_code, code.co_exceptiontable, code.co_names, constants))
    return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)


def _scalar(value: Any, path: str) -> list[Any]:
    """The value in a list if it has no parts."""
    if isinstance(value, enum.Enum):
        return [f"{type(value).__name__}.{value.name}"]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return [value]
    if isinstance(value, float):
        return [value if np.isfinite(value) else repr(value)]
    if isinstance(value, complex | range | slice | torch.dtype | torch.device | np.dtype):
        return [repr(value)]
    if isinstance(value, bytes | bytearray):
        return [_hash(value)]
    if isinstance(value, re.Pattern):
        return [f"{value.pattern!r}, flags {value.flags}"]
    if isinstance(value, torch.Tensor) and _tensors.is_plain(value):
        flat = value.detach().cpu().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        return [f"{value.dtype} {list(value.shape)} {_hash(flat.view(torch.uint8).numpy() if len(flat) else b'')}"]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [f"{value.dtype} {list(value.shape)} {_hash(value.tobytes())}"]
    if isinstance(value, set | frozenset):
        return [_hash(repr(sorted(repr(list(_walk(item, path, ()))) for item in value)).encode())]
    if isinstance(value, os.PathLike) and not Path(value).is_dir():
        try:
            return [f"sha256:{_disk.file_digest(Path(value))}"]
        except OSError as error:
            raise CheckpointError(f"{path} stands for the content of {value}: {error.strerror}") from error
    if isinstance(value, type | types.ModuleType | np.ufunc | types.MethodDescriptorType):
        return [_name(value)]
    return []


def _parts(value: Any, path: str) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, os.PathLike):
        return {child.name: child for child in sorted(Path(value).iterdir()) if not child.name.startswith(".")}
    if dataclasses.is_dataclass(value):
        compared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        return {"__class__": type(value).__name__, **compared}
    if type(value) in _generators.TYPES:
        return {"state": _hash(repr(flatten(_generators.state_of(value))).encode())}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.BuiltinFunctionType):
        return {"function": _name(value), "self": value.__self__}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {
            "function": value.__name__,
            "code": _hash(_code(value.__code__).encode()),
            "defaults": (value.__defaults__, value.__kwdefaults__),
            "closure": {name: cell.cell_contents for name, cell in cells},
        }
    if not isinstance(value, torch.Tensor | Iterator):
        with contextlib.suppress(TypeError):  # it has native state that it does not show
            _, *state = value.__reduce_ex__(4)[:3]
            own = {"__call__": type(value).__call__} if isinstance(type(value).__call__, types.FunctionType) else {}
            named = state.pop() if isinstance(state[-1], dict) else {}
            return {"__class__": type(value).__name__, **own, "__state__": state, **named}
    raise CheckpointError(f"cannot tell whether {path}, a {type(value).__name__}, has changed; pass what defines it")


def _walk(value: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if len(above) > MAX_DEPTH:
        raise CheckpointError(f"the identity's {path[:60]}... is nested over {MAX_DEPTH} deep")
    if id(value) in above:
        yield path, f"<level {above.index(id(value))}>"
    elif scalar := _scalar(value, path or "the identity"):
        yield path, scalar[0]
    elif not (parts := _parts(value, path or "the identity")):
        yield path, "<empty>"
    else:
        for key, part in parts.items():
            yield from _walk(part, path + _step(key, first=not path), (*above, id(value)))


def _step(key: Any, first: bool) -> str:
    if isinstance(key, str) and key.isidentifier():
        return key if first else f".{key}"
    return f"[{', '.join(repr(value) for value in flatten(key).values())}]"


def flatten(identity: Any) -> dict[str, Any]:
    """JSON values by paths such as `solver.steps[2]`."""
    return dict(_walk(identity, "", ()))


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[list[str], str]:
    """The fields that differ, and a sentence about the first few."""
    absent = object()
    fields = [name for name in {**given, **stored} if stored.get(name, absent) != given.get(name, absent)]

    def shown(side: Mapping[str, Any], name: str) -> str:
        return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{56}\b", r"\1", repr(side[name]))[:120] if name in side else "absent"

    changes = [f"{name or 'it'} was {shown(stored, name)} and is {shown(given, name)}" for name in fields[:_SHOWN]]
    return fields, "; ".join(changes) + (f"; and {len(fields) - _SHOWN} more" if len(fields) > _SHOWN else "")
