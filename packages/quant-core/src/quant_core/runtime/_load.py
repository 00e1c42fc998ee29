"""The strict loader."""

import json
import os
from typing import Any

import torch

from .._errors import QuantError, about
from .._kernels import choose_device
from ..formats._integer_config import IntegerConfig, method_of, normalised
from ..formats._integer_peers import integer_config
from ..models._checkpoint import Checkpoint
from ..models._names import skeleton
from ..models._whole import load_whole, natural_dtype
from . import _backends, _bitblas
from ._adapter_folder import Adapter, mention_own_adapter
from ._install import Installed, install_layers, start_layers
from ._integer_layer import IntegerLinear
from ._packed import PackedLinear
from ._transformers import LABEL, stored_config

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    backend: str = "auto",
    *,
    adapter: str | os.PathLike[str] | None = None,
) -> Any:
    """A folder or a Hub model, quantized or not, as an ordinary transformers model.

    `device` defaults to a GPU if there is one. `dtype` is that of the activations and the plain
    weights: by default the model's own on a GPU, and float32 on a CPU. A `backend` other than
    `auto` raises if it cannot run. So does a missing or mis-shaped tensor. `bitblas` generates the
    operators that are not at hand. `adapter` is a PEFT LoRA folder or Hub id to apply; it stays
    out of the state dict.
    """
    return load_checkpoint(Checkpoint(path), device, dtype, backend, adapter)


def load_checkpoint(
    checkpoint: Checkpoint,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    backend: str,
    adapter: str | os.PathLike[str] | None = None,
) -> Any:
    device = choose_device(device)
    _backends.require_known(backend)
    if dtype is None or dtype == "auto":
        dtype = natural_dtype(checkpoint.config(), device)
    dtype, config = float_dtype(dtype), checkpoint.config()
    empty, installed = checked_skeleton(checkpoint)
    expected, quantization = installed.layers, checkpoint.quantization
    fitted = None if adapter is None else Adapter(adapter).fitted(checkpoint, empty, installed, dtype)
    for name, layer in expected.items() if backend != "auto" else ():
        with about(name):
            layer.choose(backend, device, dtype)  # a forced one fails before the weights are read
    if backend == "bitblas" and expected:
        outlines = [layer.outline for layer in expected.values() if isinstance(layer, IntegerLinear)]
        _bitblas.generate([_bitblas.operator(outline, dtype) for outline in outlines], device=device, tune=False)
    if quantization and (method := method_of(quantization)) != "exl3":
        stored = _in_any_order(quantization | {"quant_method": method}, empty, installed)
        config.quantization_config = {"quant_method": LABEL, "stored": stored}
    with about(checkpoint.folder):
        model = load_whole(checkpoint, device, dtype, config)
        layers = {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}
        if len(layers) != len(expected):
            raise QuantError("another library has registered 'exl3' with transformers; import quant_core before it")
        if fitted:
            fitted.attach(model)
        start_layers(model, layers, backend, dtype)
    if fitted:
        fitted.mention_idle(model)
    else:
        mention_own_adapter(checkpoint.folder)
    return model


def _in_any_order(config: dict[str, Any], model: Any, installed: Installed) -> dict[str, Any]:
    """`save_pretrained` sorts the config's keys. Rules that would change their meaning by that are replaced."""
    layers: dict[str, Any] = installed.layers
    if not all(isinstance(layer, IntegerLinear) for layer in layers.values()):
        return config
    names, shuffled = installed.stored_names, IntegerConfig(json.loads(json.dumps(config, sort_keys=True)))
    if all(shuffled.layout([names[name], name]) == layer.layout for name, layer in layers.items()):
        return config
    layouts = {names[name]: layer.layout for name, layer in layers.items()}
    return normalised(config) | {"dynamic": None} | integer_config(layouts, *installed.plain_linears(model))


def float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = DTYPES.get(dtype.strip().lower(), dtype) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or found not in DTYPES.values():
        raise QuantError(f"dtype is {dtype}; use one of {', '.join(DTYPES)}")
    return found


def checked_skeleton(checkpoint: Checkpoint) -> tuple[Any, Installed]:
    """The model without weights and its quantized layers, with every check that the file headers allow."""
    model, config = skeleton(checkpoint, torch.float32), checkpoint.quantization
    with about(checkpoint.folder):
        config = None if config is None else stored_config(checkpoint.folder, config)
        return model, install_layers(model, checkpoint.tensors.headers, config)
