"""What a folder holds and how it would run, from its headers alone."""

from typing import Any

import torch

from ..models._checkpoint import Checkpoint
from ..models._linears import is_linear, matrix_of
from ..models._whole import natural_dtype
from ._load import checked_skeleton


def describe(checkpoint: Checkpoint, device: torch.device) -> dict[str, Any]:
    """Every linear layer, and totals. Bits per weight are counted from stored bytes."""
    model, installed = checked_skeleton(checkpoint)
    packed, dtype = installed.layers, natural_dtype(checkpoint.config(), device)
    plain = [header for header in checkpoint.tensors.headers.values() if header.is_floating_point()]
    plain_dtype = max(plain, key=torch.Tensor.numel).dtype
    layers = []
    for name, module in model.named_modules():
        entry: dict[str, Any]
        if name in packed:
            inputs, outputs = module.in_features, module.out_features
            size = sum(tensor.nbytes for tensor in module.stored().values())
            choice = module.choose("auto", device, dtype)
            entry = {"codebook": None, **module.facts(), "backend": choice.backend, "reason": choice.reason}
            entry["memory_bytes"] = module.memory_bytes(choice)
        elif is_linear(module):
            inputs, outputs = matrix_of(module).shape
            size = sum(parameter.numel() for parameter in module.parameters()) * plain_dtype.itemsize
            entry = {
                "format": str(plain_dtype).removeprefix("torch."),
                "bits": 8 * plain_dtype.itemsize,
                "codebook": None,
            }
            tied = f"{name}.weight" in model.all_tied_weights_keys
            entry |= {"backend": "torch", "reason": "tied to the embedding" if tied else "not quantized"}
        else:
            continue
        sizes = {"in_features": inputs, "out_features": outputs, "bytes": size, "memory_bytes": size}
        layers.append({"name": name, **sizes, "bits_per_weight": 8 * size / (inputs * outputs), **entry})
    counted = [layer for layer in layers if layer["name"] in packed] or layers
    weights = sum(layer["in_features"] * layer["out_features"] for layer in counted)
    return {
        "device": str(device),
        "bytes": sum(path.stat().st_size for path in checkpoint.tensors.files),
        "quantized_layers": len(packed),
        "bits_per_weight": 8 * sum(layer["bytes"] for layer in counted) / max(weights, 1),
        "layers": layers,
    }
