"""The strict loader."""

import os
from typing import Any

import torch

from .._errors import QuantError, about
from .._kernels import choose_device
from ..models._checkpoint import Checkpoint
from ..models._names import skeleton
from ..models._whole import load_whole, natural_dtype
from . import _backends
from ._install import install_layers
from ._layer import Exl3Linear, require_supported
from ._transformers import stored_config

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    backend: str = "auto",
) -> Any:
    """A folder or a Hub model, quantized or not, as an ordinary transformers model.

    `device` defaults to a GPU if there is one. `dtype` is that of the activations and the plain
    weights: by default the model's own on a GPU, and float32 on a CPU. A `backend` other than
    `auto` raises if it cannot run. So does a missing or mis-shaped tensor.
    """
    return load_checkpoint(Checkpoint(path), device, dtype, backend)


def load_checkpoint(
    checkpoint: Checkpoint, device: torch.device | str | None, dtype: torch.dtype | str | None, backend: str
) -> Any:
    device = choose_device(device)
    _backends.require_known(backend)
    if dtype is None or dtype == "auto":
        dtype = natural_dtype(checkpoint.config(), device)
    dtype = DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES.values():
        raise QuantError(f"dtype is {dtype}; use one of {', '.join(DTYPES)}")
    _, expected = checked_skeleton(checkpoint)
    if expected:
        _backends.choose(backend, device)  # a forced one fails before the weights are read
    with about(checkpoint.folder):
        model = load_whole(checkpoint, device, dtype)
    layers = [module for module in model.modules() if isinstance(module, Exl3Linear)]
    if len(layers) != len(expected):
        raise QuantError("another library has registered 'exl3' with transformers; import quant_core before it")
    for layer in layers:
        layer.use_backend(backend)
    return model


def checked_skeleton(checkpoint: Checkpoint) -> tuple[Any, dict[str, Exl3Linear]]:
    """The model without weights and its quantized layers, with every check that the file headers allow."""
    model, config = skeleton(checkpoint, torch.float32), checkpoint.quantization
    with about(checkpoint.folder):
        if config is not None:
            require_supported(config)
        layers = install_layers(model, checkpoint.tensors.headers, stored_config(checkpoint.folder, config or {}))
        if layers and config is None:
            raise QuantError(
                "it holds EXL3 tensors, but config.json has no quantization_config with quant_method 'exl3'"
            )
    return model, layers
