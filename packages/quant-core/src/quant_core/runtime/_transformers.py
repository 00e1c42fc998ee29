"""Registers EXL3 with transformers, so that `from_pretrained` opens it."""

import contextlib
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._errors import QuantError
from ..models._checkpoint import read_json
from ..models._tensor_files import Tensors
from ._install import finish_layers, install_layers


class Exl3Config(QuantizationConfigMixin):
    """Keeps the checkpoint's keys as they are. The tensors alone say how to decode."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings, quant_method="exl3")


class Exl3Quantizer(HfQuantizer):
    requires_calibration = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or []]
        if not files:
            raise QuantError("an EXL3 model must be loaded from its safetensors files")
        config = stored_config(files[0].parent, self.quantization_config.to_dict())
        self._layers = install_layers(model, Tensors(files).headers, config)
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        finish_layers(vars(self).pop("_layers"))
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def stored_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """exllamav3 lists the stored tensors in a side file only. It is advisory, so a broken one is passed over."""
    if "tensor_storage" not in config:
        with contextlib.suppress(OSError, QuantError):
            return read_json(folder / "quantization_config.json") | config
    return config


with contextlib.suppress(ValueError):  # another library has registered the name; `load` notices
    register_quantization_config("exl3")(Exl3Config)
    register_quantizer("exl3")(Exl3Quantizer)
