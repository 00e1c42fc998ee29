"""From a config to its format, and from one layer's tensors to a module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._errors import QuantError, about
from ..formats import _integer_config, _paro, _qqq
from ._exl3_layer import Exl3Format
from ._integer_layer import IntegerFormat
from ._packed import Format
from ._paro_layer import ParoFormat
from ._qqq_layer import QqqFormat

PACKED_SUFFIXES = Exl3Format.suffixes | IntegerFormat.suffixes | QqqFormat.suffixes | ParoFormat.suffixes
_FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "exl3": Exl3Format,
    **dict.fromkeys(_integer_config.METHODS, IntegerFormat),
    _qqq.NAME: QqqFormat,
    _paro.NAME: ParoFormat,
}


def format_of(config: Mapping[str, Any]) -> Format:
    if (method := _integer_config.method_of(config)) is None or method not in _FORMATS:
        raise QuantError(f"its quant_method is {method!r}; this release runs {', '.join(_FORMATS)}")
    return _FORMATS[method](config)


def linear(
    tensors: Mapping[str, torch.Tensor],
    config: Mapping[str, Any],
    backend: str = "auto",
    *,
    name: str | None = None,
    in_features: int | None = None,
    out_features: int | None = None,
) -> nn.Module:
    """One quantized layer, on the device of its tensors.

    `tensors` maps stored suffixes (`trellis`, `qweight`, ...) to tensors, and `config` is the
    checkpoint's `quantization_config`. `name` is the layer's name there, for per-module rules. The
    sizes are needed only for a padded layer. The output has the input's dtype.
    """
    settings = config if isinstance(config, Mapping) else config.to_dict()
    with about(name or "the layer"):
        layer = format_of(settings).layer(tensors, [name] if name else [], in_features, out_features)
        layer.start(backend, None)
    return layer
