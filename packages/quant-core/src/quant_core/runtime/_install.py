"""Puts quantized layers into a model that has no weights yet, after checking the files against it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._errors import QuantError, about
from ..models import _internals
from ..models._linears import is_linear, linears_in, matrix_of
from ..models._names import Names
from ._layer import PACKED_SUFFIXES, format_of
from ._packed import PackedLinear
from ._routed import RoutedExperts
from ._siblings import form_teams


@dataclass(frozen=True)
class Installed:
    layers: dict[str, PackedLinear]
    stored_names: dict[str, str]
    """What the files call each module that they have tensors for."""
    names: Names
    unused: list[str]
    """Stored matrices that the model class does not load, such as a vision tower's."""

    def plain_linears(self, model: Any) -> tuple[list[str], str | None]:
        """The stored names of all that another program may take for a plain linear, routers too; and of the head."""
        stored = {module: self.stored_names.get(name, name) for name, module in model.named_modules()}
        plain = [
            name
            for module, name in stored.items()
            if not isinstance(module, nn.Embedding) and any(own.ndim > 1 for own in module.parameters(recurse=False))
        ]
        return [*plain, *self.unused], stored.get(model.get_output_embeddings())


def install_layers(model: Any, headers: Mapping[str, torch.Tensor], config: Mapping[str, Any] | None) -> Installed:
    """Replaces every module that the files hold packed. The new layers' buffers are still to be loaded."""
    names, form = Names(model), None if config is None else format_of(config)
    stored: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    stored_names: dict[str, str] = {}
    for key, header in headers.items():
        if module := names.module_of(key):
            stored_names[module], _, suffix = key.rpartition(".")
            stored[module][suffix] = header
    packed = dict.fromkeys(name for name, own in stored.items() if names.is_packed(name, own, PACKED_SUFFIXES))
    if packed and form is None:
        raise QuantError("it holds packed tensors, but config.json has no quantization_config")

    replaced = set(packed)
    for experts in {name.rsplit(".", 2)[0] for name in packed} & names.experts.keys():
        split = RoutedExperts(names.experts[experts], names.projections(experts, stored))
        model.set_submodule(experts, split)
        replaced.add(experts)
        if absent := next((name for name in linears_in(split, experts) if name not in packed), None):
            raise QuantError(f"{absent}: its packed tensors are missing; a layer's experts must all be quantized")

    modules, layers = dict(model.named_modules()), {}
    for name in packed if form else ():
        with about(stored_names[name]):
            layers[name] = _layer_for(modules.get(name), stored[name], [stored_names[name], name], form)
        model.set_submodule(name, layers[name])
        for owner in (layers[name], modules[name.rpartition(".")[0]]):
            _internals.skip_initialisation(owner)
        if f"{name}.weight" in names.tied:
            del names.tied[f"{name}.weight"]
            _internals.untie(model, f"{name}.weight")
    names.require_complete(headers, replaced)
    matrices = [key for key, header in headers.items() if key.endswith(".weight") and header.ndim == 2]
    return Installed(
        layers, stored_names, names, [key.removesuffix(".weight") for key in matrices if not names.module_of(key)]
    )


def _layer_for(module: Any, headers: dict[str, torch.Tensor], names: list[str], form: Any) -> PackedLinear:
    if headers.keys() == {"scales"} and not (module is not None and is_linear(module)):
        raise QuantError(
            "it is an activation with scales of its own, as AutoAWQ writes for some models; that is not supported"
        )
    if module is None or not is_linear(module):
        raise QuantError(
            "it is stored packed, but is not a linear layer of this model; quantized embeddings are not supported"
        )
    if module.bias is not None and "bias" not in headers:
        raise QuantError("the tensor 'bias' is missing")
    return form.layer(
        {suffix: torch.empty_like(header) for suffix, header in headers.items()}, names, *matrix_of(module).shape
    )


def start_layers(model: Any, layers: Mapping[str, PackedLinear], backend: str, dtype: torch.dtype) -> None:
    for name, layer in layers.items():
        layer.input_dtype = dtype
        if layer.device.type != "meta":
            with about(name):
                layer.start(backend, dtype)
    form_teams(model)
