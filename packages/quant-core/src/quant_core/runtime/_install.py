"""Puts quantized layers into a model that has no weights yet, after checking the files against it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import QuantError, about
from ..formats import _exl3, _exl3_config
from ..models import _internals
from ..models._experts import SplitExperts
from ..models._linears import is_linear, linears_in, matrix_of
from ..models._names import Names
from ._layer import Exl3Linear

_PACKED_ONLY = set(_exl3.SUFFIXES) - {"bias"}


def install_layers(model: Any, headers: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> dict[str, Exl3Linear]:
    """Replaces every module that the files hold packed. The new layers' buffers are still to be loaded."""
    names = Names(model)
    stored: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    packed: dict[str, str] = {}  # module -> its name in the files
    for key, header in headers.items():
        stored_name, _, suffix = key.rpartition(".")
        if module := names.module_of(key):
            stored[module][suffix] = header
            if suffix in _PACKED_ONLY:
                packed[module] = stored_name

    replaced = set(packed)
    for experts in {name.rsplit(".", 2)[0] for name in packed} & names.experts.keys():
        split = SplitExperts(names.experts[experts], names.projections(experts, stored))
        model.set_submodule(experts, split)
        replaced.add(experts)
        if absent := next((name for name in linears_in(split, experts) if name not in packed), None):
            raise QuantError(f"{absent}: the tensor 'trellis' is missing; a layer's experts must all be quantized")

    modules, layers = dict(model.named_modules()), {}
    for name, stored_name in packed.items():
        with about(stored_name):
            layers[name] = _layer_for(modules.get(name), stored[name], stored_name, config)
        model.set_submodule(name, layers[name])
        _internals.skip_initialisation(modules[name.rpartition(".")[0]])
        if f"{name}.weight" in names.tied:
            del names.tied[f"{name}.weight"]
            _internals.untie(model, f"{name}.weight")
    names.require_complete(headers, replaced)
    return layers


def _layer_for(
    module: Any, headers: dict[str, torch.Tensor], stored_name: str, config: Mapping[str, Any]
) -> Exl3Linear:
    if module is None or not is_linear(module):
        raise QuantError(
            "it is stored packed, but is not a linear layer of this model; quantized embeddings are not supported"
        )
    if module.bias is not None and "bias" not in headers:
        raise QuantError("the tensor 'bias' is missing")
    weight = _exl3.read(headers, *matrix_of(module).shape)
    _exl3_config.check_listed(stored_name, weight, config)
    layer = Exl3Linear(weight)
    layer.hold({suffix: torch.empty_like(header) for suffix, header in headers.items()})
    return layer


def finish_layers(layers: Mapping[str, Exl3Linear]) -> None:
    """Checks the loaded values, and brings legacy tensors into today's form."""
    for name, layer in layers.items():
        if not layer.get_buffer("trellis").is_meta:
            with about(name):
                layer.hold(_exl3.read(layer.stored(), layer.in_features, layer.out_features).tensors())
            layer.bind()
