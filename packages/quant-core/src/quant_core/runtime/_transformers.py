"""Lets transformers' `from_pretrained` fill our layers.

EXL3 is registered under its own name. The integer formats' names belong to transformers, so `load`
hands those over under a private label, which is never saved.
"""

import contextlib
import copy
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._errors import QuantError
from ..models import _internals
from ..models._checkpoint import read_json
from ..models._tensor_files import Tensors
from ._install import install_layers, start_layers

LABEL = "quant_core"


class Exl3Config(QuantizationConfigMixin):
    """Keeps the checkpoint's keys as they are. The tensors alone say how to decode."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings, quant_method="exl3")


class LabelledConfig(QuantizationConfigMixin):
    """Saves as the config that it was given."""

    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        vars(self).update({key: value for key, value in stored.items() if not hasattr(type(self), key)})
        vars(self).update(quant_method=LABEL, _stored=stored)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self)["_stored"])


class Quantizer(HfQuantizer):
    requires_calibration = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or []]
        if not files:
            raise QuantError("a quantized model must be loaded from its safetensors files")
        config = stored_config(files[0].parent, self.quantization_config.to_dict())
        self._layers = install_layers(model, Tensors(files).headers, config).layers
        self._declared = {name: weight.dtype for name, weight in model.named_parameters()}
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        layers = vars(self).pop("_layers")
        _internals.cast_renamed(model, self._declared)
        # PEFT prepares for k-bit training only the methods that it lists, and this is the one mark that nothing else
        # reads. Without it, PEFT would cast the model to float32 and leave gradient checkpointing off.
        model.hqq_quantized = True
        if not isinstance(self.quantization_config, LabelledConfig):  # `load` starts those, on their device
            start_layers(model, layers, "auto", model.dtype)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def stored_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """exllamav3 lists the stored tensors in a side file only. It is advisory, so a broken one is passed over."""
    if config.get("quant_method") == "exl3" and "tensor_storage" not in config:
        with contextlib.suppress(OSError, QuantError):
            return read_json(folder / "quantization_config.json") | config
    return config


for _name, _config in (("exl3", Exl3Config), (LABEL, LabelledConfig)):
    with contextlib.suppress(ValueError):  # another library has registered the name; `load` notices
        register_quantization_config(_name)(_config)
        register_quantizer(_name)(Quantizer)
