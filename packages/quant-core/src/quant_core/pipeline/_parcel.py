"""The one shape in which results go to the disk and to other ranks. Nothing is pickled."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
import torch

_INFO = ""


@dataclass(frozen=True)
class Parcel:
    info: Any = None
    """JSON."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """On the CPU."""

    def to_bytes(self) -> bytes:
        info = torch.frombuffer(bytearray(json.dumps(self.info).encode()), dtype=torch.uint8)
        # Copies, because safetensors refuses tensors that share memory.
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self.tensors.items()}
        return safetensors.torch.save({_INFO: info, **copies})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)
        return cls(json.loads(tensors.pop(_INFO).numpy().tobytes()), tensors)

    @classmethod
    def of_rows(cls, rows: list[torch.Tensor]) -> Self:
        return cls([len(row) for row in rows], {"ids": torch.cat(rows)})

    def rows(self) -> list[torch.Tensor]:
        return list(self.tensors["ids"].split(self.info))
