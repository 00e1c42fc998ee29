"""Values as JSON and byte buffers. Only the types named here are ever built from a file."""

import base64
import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from . import _generators, _tensors
from ._errors import CheckpointError

MAX_DEPTH = 100
_TREE = "tree"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_NUMERIC = "biufc"


def _bytes_tensor(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(content), np.uint8))


class _Encoder:
    """A node is a JSON scalar, or a list that starts with a tag."""

    def __init__(self, name_of: Callable[[Any], str | None]) -> None:
        self._name_of = name_of
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def node(self, value: Any, path: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{path[:60]}... contains itself, or is nested over {MAX_DEPTH} deep")
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**63 else ["int", hex(value)]
        if kind is float:
            return ["float", value.hex()]
        if kind in _MAPPINGS.values():
            pairs = [[self.node(x, f"{path}[{pair[0]!r}]", depth + 1) for x in pair] for pair in value.items()]
            versions = self.node(getattr(value, "_metadata", None), path, depth + 1)  # a state_dict's
            return [_TAGS[kind], pairs, versions]
        if kind in _TAGS:
            return [_TAGS[kind], [self.node(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]]
        if kind in _generators.TYPES:
            return ["generator", self.node(_generators.state_of(value), path)]
        if leaf := self._leaf(value):
            return leaf
        described = f"{value.layout} {kind.__name__} on {value.device}" if torch.is_tensor(value) else kind.__name__
        raise CheckpointError(
            f"cannot store {path}, a {described}; use dicts, lists, tuples, sets, numbers, strings, bytes, "
            "dense tensors, numeric arrays and generators"
        )

    def _leaf(self, value: Any) -> list[Any] | None:
        if isinstance(value, torch.Tensor) and _tensors.is_plain(value):
            return ["tensor", self._number(value)]
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMERIC:
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, value.dtype.str, value.shape, self._number(_bytes_tensor(value.tobytes()))]
        if type(value) is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, torch.dtype):
            return ["dtype", _tensors.dtype_name(value)]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        return ["saved", name] if (name := self._name_of(value)) else None

    def _number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]


def encode(value: Any, name_of: Callable[[Any], str | None]) -> dict[str, torch.Tensor]:
    """Byte tensors on the CPU. `name_of` gives the name of a value that is stored elsewhere."""
    encoder = _Encoder(name_of)
    root = encoder.node(value, "state")
    views, buffers = _tensors.split(encoder.tensors)
    return {_TREE: _bytes_tensor(json.dumps({"root": root, "tensors": views}).encode()), **buffers}


class _Decoder:
    """Not a closure, which would refer to itself and so keep its tensors until a garbage collection."""

    def __init__(self, tensors: list[torch.Tensor], named: Callable[[str], Any]) -> None:
        self._tensors, self._named = tensors, named

    def value(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | str():
                return node
            case ["int", text]:
                return int(text, 16)
            case ["float", text]:
                return float.fromhex(text)
            case [tag, pairs, versions] if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag]((self.value(key), self.value(item)) for key, item in pairs)
                if versions is not None:
                    mapping._metadata = self.value(versions)
                return mapping
            case [tag, items] if tag in _SEQUENCES:
                return _SEQUENCES[tag]([self.value(item) for item in items])
            case ["generator", state]:
                return _generators.build(*self.value(state))
            case ["tensor", number]:
                return self._tensors[number]
            case ["array" | "scalar" as tag, dtype, shape, number] if np.dtype(dtype).kind in _NUMERIC:
                array = np.frombuffer(bytearray(self._tensors[number].numpy()), dtype).reshape(shape)
                return array if tag == "array" else array[()]
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["dtype", name]:
                return _tensors.dtype_named(name)
            case ["device", name]:
                return torch.device(name)
            case ["saved", name]:
                return self._named(name)
        raise ValueError(f"unknown entry {str(node)[:40]}")


def decode(buffers: Mapping[str, torch.Tensor], named: Callable[[str], Any]) -> Any:
    tree = json.loads(buffers[_TREE].numpy().tobytes())
    return _Decoder(_tensors.join(tree["tensors"], buffers), named).value(tree["root"])
