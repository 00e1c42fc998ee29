"""Reads the configs of GPTQ, AWQ and compressed-tensors, in all their spellings."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import QuantError, about, log
from ._integer_layouts import AWQ, COMPRESSED, PLANAR, V1, V2, Layout

METHODS = ("gptq", "awq", COMPRESSED)
MAX_RULES = 100_000
_SPELLINGS = {
    "bits": ("bits", "w_bit", "wbits", "num_bits"),
    "group_size": ("group_size", "q_group_size"),
    "quant_method": ("quant_method", "method"),
    "format": ("format", "checkpoint_format"),
}
_WORDS = {"int8": torch.int8, "int16": torch.int16, "int32": torch.int32, "int64": torch.int64}
_UNSUPPORTED = {
    "is_marlin_format": "Marlin's repacked layout",
    "rotation": "a rotation of the activations",
    "transform_config": "transforms of the activations",
    "sparsity_config": "sparse weights",
    "kv_cache_scheme": "a quantized attention cache",
}


def _mapping(value: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise QuantError(f"{what} must be a JSON object")
    return value


def _text(value: Any) -> str:
    """Also of an enum, as transformers' config objects hold them."""
    return str(getattr(value, "value", value)).strip().lower()


def normalised(config: Mapping[str, Any]) -> dict[str, Any]:
    """With today's keys, and without nulls."""
    found = {_text(key): value for key, value in config.items() if value is not None}
    for key, spellings in _SPELLINGS.items():
        if values := [found.pop(spelling) for spelling in spellings if spelling in found]:
            found[key] = _text(values[0]) if key in ("quant_method", "format") else values[0]
    return found


def method_of(config: Mapping[str, Any]) -> str | None:
    """Early files name no method."""
    found = normalised(config)
    if "quant_method" not in found and "bits" in found:
        return "awq" if "zero_point" in found or _text(found.get("version")).startswith("gem") else "gptq"
    method: str | None = found.get("quant_method")
    return COMPRESSED if method == "compressed_tensors" else method


def combined(side: Mapping[str, Any], main: Mapping[str, Any]) -> dict[str, Any]:
    """A side file and config.json's object. As for GPTQModel, the side file wins."""
    first, second = normalised(side), normalised(main)
    for key in ("bits", "group_size", "format", "sym"):
        if key in first and key in second and first[key] != second[key]:
            log.warning("config.json has %s %r, but the side file's %r is used.", key, second[key], first[key])
    kept = {key: value for key, value in main.items() if first.keys().isdisjoint(normalised({key: value}))}
    return {**kept, **{key: value for key, value in side.items() if value is not None or key not in kept}}


def _whole(settings: Mapping[str, Any], key: str, default: int) -> int:
    value = settings.get(key, default)
    if isinstance(value, bool) or not re.fullmatch(r"-?\d{1,9}(\.0)?", str(value).strip()):
        raise QuantError(f"{key} is {value!r}; it must be a whole number")
    return int(float(value))


def _flag(settings: Mapping[str, Any], key: str, default: bool) -> bool:
    if (text := _text(settings.get(key, default))) not in ("true", "false", "1", "0"):
        raise QuantError(f"{key} is {settings[key]!r}; it must be true or false")
    return text in ("true", "1")


def _changed(layout: Layout, settings: Mapping[str, Any]) -> Layout:
    bits, group_size = _whole(settings, "bits", layout.bits), _whole(settings, "group_size", layout.group_size)
    allowed = {AWQ: (4,), V1: (2, 3, 4, 8), V2: (2, 3, 4, 8)}.get(layout.name, (2, 3, 4, 5, 6, 7, 8))
    if bits not in allowed:
        raise QuantError(f"bits is {bits}; {layout.name} has {', '.join(map(str, allowed))}")
    if group_size < 1 and group_size != -1:
        raise QuantError(f"group_size is {group_size}; it must be positive, or -1 for one group")
    sym = _flag(settings, "sym", not _flag(settings, "zero_point", not layout.sym))
    desc_act = layout.name != AWQ and _flag(settings, "desc_act", layout.desc_act)
    return dataclasses.replace(layout, bits=bits, group_size=group_size, sym=sym, desc_act=desc_act)


def _pattern(text: Any) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise QuantError(f"{text!r} is not a regular expression that Python reads ({error})") from error


@functools.cache
def _warn_of_adapter() -> None:
    log.warning("The config names an adapter. It is applied only if you pass its folder as the adapter.")


def _require_supported(settings: Mapping[str, Any]) -> None:
    for key, what in _UNSUPPORTED.items():
        dense = isinstance(value := settings.get(key), Mapping) and value.get("format") == "dense"
        if value and not dense:
            raise QuantError(f"it sets {key}; {what} is not supported")
    if settings.get("adapter"):
        _warn_of_adapter()


def require_plain_four_bits(config: Mapping[str, Any]) -> None:
    """For QQQ and ParoQuant, whose tensors say all else."""
    with about("the quantization config"):
        _require_supported(settings := normalised(config))
        if (bits := _whole(settings, "bits", 4)) != 4:
            raise QuantError(f"bits is {bits}; {method_of(config)} has 4")


class IntegerConfig:
    """Gives each layer's layout. The first rule that matches from the start of its name counts."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings, method = normalised(config), method_of(config)
        self._rules: list[tuple[re.Pattern[str], Layout]] = []
        self._default: Layout | None = None
        with about("the quantization config"):
            _require_supported(settings)
            if method == COMPRESSED:
                self._read_groups(settings)
            else:
                self._read_dynamic(settings, method)

    def _read_dynamic(self, settings: Mapping[str, Any], method: str | None) -> None:
        name = settings.get("format", V1)
        if method == "awq":
            name = "llm-awq" if _text(settings.get("backend")) == "llm-awq" else settings.get("format")
            name = name or _text(settings.get("version", "gemm"))
        if name not in (("gemm",) if method == "awq" else (V1, V2, PLANAR)):
            raise QuantError(f"its layout is {name!r}; this release reads gptq, gptq_v2, gptq_p and AWQ's gemm")
        if (word := _text(settings.get("pack_dtype", "int32")).removeprefix("torch.")) not in _WORDS:
            raise QuantError(f"pack_dtype is {word!r}; it must be one of {', '.join(_WORDS)}")
        start = Layout(AWQ, 4, 128, False) if method == "awq" else Layout(name, 4, 128, True, word=_WORDS[word])
        self._default = _changed(start, settings)
        if len(dynamic := _mapping(settings.get("dynamic") or {}, "dynamic")) > MAX_RULES:
            raise QuantError(f"dynamic has {len(dynamic)} rules, and the limit is {MAX_RULES}")
        for text, changes in dynamic.items():
            if not text.startswith("-:"):  # a layer that is left out has no packed tensors to ask about
                with about(f"the rule {text!r}"):
                    layout = _changed(self._default, normalised(_mapping(changes, "its value")))
                    self._rules.append((_pattern(text.removeprefix("+:")), layout))

    def _read_groups(self, settings: Mapping[str, Any]) -> None:
        """Module names go before patterns, and those before class names."""
        patterns = []
        for name, group in _mapping(settings.get("config_groups"), "config_groups").items():
            with about(name):
                layout = _group_layout(normalised(_mapping(group, "it")), settings.get("format"))
                targets = group.get("targets")
                if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
                    raise QuantError("targets must be a list of names")
                for target in targets:
                    if target.startswith("re:"):
                        patterns.append((_pattern(target[3:]), layout))
                    elif "." in target or not target[:1].isupper():
                        self._rules.append((re.compile(f"{re.escape(target)}$"), layout))
                    elif "Embedding" not in target and (target == "Linear" or not self._default):
                        self._default = layout
        self._rules += patterns
        if self._default is None and len({layout for _, layout in self._rules}) == 1:
            self._default = self._rules[0][1]

    def layout(self, names: Sequence[str]) -> Layout:
        """`names` are the layer's spellings."""
        found = next((layout for rule, layout in self._rules if any(map(rule.match, names))), self._default)
        if found is None:
            raise QuantError("it is stored packed, but no group of the config targets its name")
        return found


def _group_layout(group: Mapping[str, Any], file_format: str | None) -> Layout:
    if (name := group.get("format", file_format)) != "pack-quantized":
        raise QuantError(f"its format is {name!r}; this release reads pack-quantized")
    if group.get("input_activations") or group.get("output_activations"):
        raise QuantError("it quantizes activations; this release runs quantized weights only")
    weights = normalised(_mapping(group.get("weights"), "weights"))
    strategy = _text(weights.get("strategy", "group" if weights.get("group_size", -1) != -1 else "channel"))
    if _text(weights.get("type", "int")) != "int" or strategy not in ("group", "channel"):
        raise QuantError(f"its weights are {weights.get('type')} by {strategy}; they must be int, by group or channel")
    settings = {
        "bits": weights.get("bits", 8),
        "group_size": weights.get("group_size") if strategy == "group" else -1,
        "sym": weights.get("symmetric", True),
        "desc_act": _text(weights.get("actorder")) in ("group", "dynamic", "true"),
    }
    return _changed(Layout(COMPRESSED, 4, -1, True), settings)
