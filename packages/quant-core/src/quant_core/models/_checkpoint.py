"""A model's folder: finding it, and reading its config, tokenizer and tensors one at a time."""

import copy
import functools
import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoTokenizer, GenerationConfig

from .._errors import QuantError, first_line, log
from ..formats._integer_config import combined
from ._tensor_files import Tensors

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5", ".msgpack", ".ot", ".onnx", ".tflite", ".npz")
_SIDE_CONFIGS = ("quantize_config.json", "quant_config.json")
_REWRITTEN = ("config.json", "quantization_config.json", "quant_export.json", *_SIDE_CONFIGS)
_TEMPLATES = "additional_chat_templates"
_MAX_JSON_BYTES = 256 << 20


def _find_folder(model: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        return folder
    if folder.exists():
        raise QuantError(f"{model} is a file; pass the model's folder")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise QuantError(f"there is no folder {model}")
    # Other formats of the same weights, and the subfolders that hold them, are not fetched.
    unwanted = [f"*{suffix}" for suffix in _OTHER_WEIGHTS] + ["consolidated*"]
    unwanted += [f"*/*{suffix}" for suffix in (".safetensors", ".json", ".txt", ".model", "_data")]
    try:
        return Path(huggingface_hub.snapshot_download(model, ignore_patterns=unwanted))
    except (OSError, ValueError) as error:
        raise QuantError(f"{model} is not a folder here, and the Hub did not give it: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise QuantError(f"{path} is larger than the limit of 256 MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise QuantError(f"{path} is not valid JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise QuantError(f"{path} must hold a JSON object")
    return content


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        if len(found := list(folder.glob("*.safetensors"))) == 1 and any(
            (folder / name).exists() for name in _SIDE_CONFIGS
        ):
            return found  # AutoGPTQ names it after its settings
        raise QuantError(f"{folder} has neither {SINGLE} nor {INDEX}; pickled weights are never read")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise QuantError(f"{folder / INDEX} has no weight_map")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise QuantError(f"{folder / INDEX} names {name!r}, which is not a safetensors file of this folder")
    return [folder / name for name in names]


class Checkpoint:
    """A folder, or a Hub id that is downloaded into the cache. Code in it is never run."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.folder = _find_folder(model)
        if not (self.folder / "config.json").is_file():
            raise QuantError(f"{self.folder} has no config.json, so it is not a Hugging Face model")
        self.raw_config = read_json(self.folder / "config.json")
        self.tensors = Tensors(_weight_files(self.folder))

    def config(self) -> Any:
        """A fresh transformers config."""
        model_type = self.raw_config.get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise QuantError(
                f"{self.folder} has the model_type {model_type!r}, which transformers {transformers.__version__} "
                "does not know. Upgrade transformers; a model's own code is never run"
            )
        try:
            return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(self.raw_config))
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, StrictDataclassError) as error:
            raise QuantError(f"{self.folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from error

    def generation_config(self) -> Any:
        """transformers' own reader would silently pass over a file with a byte-order mark, and its end tokens."""
        path = self.folder / "generation_config.json"
        try:
            settings = read_json(path) if path.is_file() else None
        except QuantError as error:
            log.warning("%s. The settings of config.json are used.", error)
            settings = None
        try:
            if settings is None:
                return GenerationConfig.from_model_config(copy.deepcopy(self.raw_config))
            return GenerationConfig.from_dict(settings)
        except (ValueError, TypeError) as error:
            raise QuantError(f"{self.folder} has invalid settings for generation: {first_line(error)}") from error

    @functools.cached_property
    def quantization(self) -> dict[str, Any] | None:
        """With what GPTQ's and AWQ's tools keep in a side file, which early ones wrote alone."""
        found = self.raw_config.get("quantization_config") or self.raw_config.get("compression_config")
        if found is not None and not isinstance(found, dict):
            raise QuantError(f"{self.folder / 'config.json'}: quantization_config must be an object")
        side = next((path for name in _SIDE_CONFIGS if (path := self.folder / name).is_file()), None)
        if side and any(key.endswith((".qweight", ".s_channel")) for key in self.tensors.headers):
            return combined(read_json(side), found or {})
        return found

    @functools.cached_property
    def tokenizer(self) -> Any:
        # Given no files, transformers would make up an empty tokenizer.
        patterns = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
        if not any(next(self.folder.glob(pattern), None) for pattern in patterns):
            raise QuantError(f"{self.folder} has no tokenizer files, so it cannot take text")
        try:
            return AutoTokenizer.from_pretrained(self.folder, config=self.config(), trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises this base class itself
            raise QuantError(f"cannot load the tokenizer of {self.folder}: {first_line(error)}") from error

    def side_files(self) -> list[Path]:
        """Tokenizer, templates, licence and the like, relative to the folder."""
        return sorted(
            path.relative_to(self.folder)
            for path in [*self.folder.iterdir(), *self.folder.glob(f"{_TEMPLATES}/*")]
            if path.is_file()
            and not path.name.startswith(".")
            and path.name not in _REWRITTEN
            and not path.name.endswith((*_OTHER_WEIGHTS, ".safetensors", ".index.json"))
        )

    @functools.cached_property
    def digests(self) -> dict[str, bytes]:
        """The hashes of the config and the weights, by file name."""

        def of_file(path: Path) -> bytes:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()

        files = [self.folder / "config.json", *self.tensors.files]
        with ThreadPoolExecutor(8) as pool:
            return {path.name: digest for path, digest in zip(files, pool.map(of_file, files), strict=True)}
