"""The `quantization_config` that exllamav3 and GPTQModel both accept, and what each cannot read."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import QuantError, some
from ._exl3 import MARKED, Exl3Weight
from ._trellis import BLOCK, MULTIPLIERS, TILE


def storage_entry(name: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """One module's part of `tensor_storage`. The peers spell the dtype differently, so both are there."""
    bits = tensors["trellis"].shape[2] / TILE
    return {
        "quant_format": "exl3",
        "bits_per_weight": int(bits) if bits.is_integer() else bits,
        **{f"{codebook}_multiplier": MULTIPLIERS[codebook] for codebook in MARKED if codebook in tensors},
        "stored_tensors": {
            f"{name}.{suffix}": {
                "shape": list(tensor.shape),
                "torch_dtype": str(tensor.dtype).removeprefix("torch."),
                "dtype": str(tensor.dtype),
                "n_bytes": tensor.nbytes,
            }
            for suffix, tensor in tensors.items()
        },
    }


def check_listed(name: str, weight: Exl3Weight, config: Mapping[str, Any]) -> None:
    """Notices a lost marker, which would otherwise decode as noise under the unmarked codebook."""
    storage = config.get("tensor_storage")
    entry = storage.get(name) if isinstance(storage, Mapping) else None
    listed = entry.get("stored_tensors") if isinstance(entry, Mapping) else None
    for codebook in MARKED:
        if isinstance(listed, Mapping) and f"{name}.{codebook}" in listed and weight.codebook == "3inst":
            raise QuantError(f"the tensor '{codebook}' is listed in the config but missing")


def peer_limits(layers: Mapping[str, tuple[int, int, float]], hidden_size: int) -> list[str]:
    """What keeps another program from opening a model with these `(in, out, bits)` per layer."""
    notes = []
    if halves := [name for name, (_, _, bits) in layers.items() if bits % 1]:
        notes.append(
            f"GPTQModel and exllamav3 1.4 cannot read half-bit rates ({some(halves, 1)}). --whole-bits leaves them out."
        )
    if unaligned := [name for name, (k, n, _) in layers.items() if k % BLOCK or n % BLOCK]:
        notes.append(f"GPTQModel cannot read layers that are padded to a multiple of 128 ({some(unaligned, 1)}).")
    if hidden_size % BLOCK:
        notes.append(f"exllamav3 cannot run a gated MLP whose hidden size ({hidden_size}) is not a multiple of 128.")
    if fused := [name for name in layers if name.endswith((".qkv_proj", ".gate_up_proj"))]:
        notes.append(f"exllamav3 cannot read fused projections ({some(fused, 1)}).")
    return notes
