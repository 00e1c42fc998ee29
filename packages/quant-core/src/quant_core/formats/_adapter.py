"""A LoRA folder as PEFT writes it: each adapted linear adds `scale * x A^T B^T` to its output."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._errors import QuantError, some

FOLDER = "eora"
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"

_PREFIX = "base_model.model."
_HALVES = (".lora_A.weight", ".lora_B.weight")
_BASE = ".base_layer."
_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
}
_WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "eva_config", "megatron_core", "qalora_group_size"),
    "merge_weights",  # early releases wrote it
    *("bias", "ensure_weight_tying"),  # these act only through tensors, which are checked themselves
}
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
"""The other initialisations change the base model's weights or the form of the product."""
_OTHER_TENSORS = {"lora_embedding_": "an embedding's LoRA", "lora_magnitude_vector": "DoRA's", ".bias": "a bias"}


def keys(module: str) -> tuple[str, str]:
    """Those of A `[rank, in]` and of B `[out, rank]`."""
    return _PREFIX + module + _HALVES[0], _PREFIX + module + _HALVES[1]


def config(rank: int, modules: Sequence[str]) -> dict[str, Any]:
    """For a scale of 1. Names are whole, since a last name would also select the modules that are left out."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(set(modules)),
    }


def contents(stored: Iterable[str]) -> tuple[dict[str, tuple[str, str]], dict[str, str]]:
    """The keys of A and B by module; and by their names in the model, those of the base layers' own tensors.

    PEFT saves a copy of an adapted head.
    """
    halves: dict[str, dict[str, str]] = defaultdict(dict)
    copies = {}
    for key in stored:
        name = key.removeprefix(_PREFIX)
        if half := next((half for half in _HALVES if name.endswith(half)), None):
            if (other := halves[name.removesuffix(half)].setdefault(half, key)) != key:
                raise QuantError(f"{key} and {other} are the same tensor")
        elif _BASE in name:
            copies[name.replace(_BASE, ".")] = key
        else:
            kind = next((kind for part, kind in _OTHER_TENSORS.items() if part in name), "not a LoRA matrix")
            raise QuantError(f"the tensor {key} is {kind}; only lora_A and lora_B of linear layers are supported")
    if lone := [key for own in halves.values() if len(own) == 1 for key in own.values()]:
        raise QuantError(f"the other half of the pair is missing for {some(lone)}")
    if not halves:
        raise QuantError(f"{WEIGHTS} holds no LoRA matrices")
    return {module: (own[_HALVES[0]], own[_HALVES[1]]) for module, own in halves.items()}, copies


def _wrong(name: str, value: object, needed: str) -> QuantError:
    return QuantError(f"{name} is {json.dumps(value)[:80]}; it must be {needed}")


def _rank(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise _wrong(name, value, "a whole number from 1")
    return value


def _alpha(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _wrong(name, value, "a finite number")
    return float(value)


def _compiled(name: str, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, RecursionError, OverflowError) as error:
        raise QuantError(f"{name} holds an invalid regular expression, {expression[:80]}: {error}") from error


def _listed(settings: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    value = settings.get(name)
    items = [] if value in (None, "") else value if isinstance(value, list) else [value]
    if any(type(item) is not kind for item in items):
        raise _wrong(name, value, f"a list of {'names' if kind is str else 'numbers'}")
    return items


class _Selection:
    """A regular expression for whole names, or a list of their ends."""

    def __init__(self, settings: Mapping[str, Any], name: str) -> None:
        self.names = set(_listed(settings, name, str))
        self.expression = _compiled(name, settings[name]) if isinstance(settings.get(name), str) else None

    def __contains__(self, module: str) -> bool:
        if self.expression:
            return bool(self.expression.fullmatch(module))
        parts = module.split(".")
        return any(".".join(parts[start:]) in self.names for start in range(len(parts)))


class Settings:
    """A checked config. A module is given by all its spellings. A setting that is unknown and set is refused."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (kind := settings.get("peft_type")) != "LORA":
            raise _wrong("peft_type", kind, '"LORA"')
        if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise QuantError(
                f"init_lora_weights is {start!r}, which is not supported; have PEFT save the adapter as a plain LoRA"
            )
        if others := [name for name, value in settings.items() if value and name not in _READ | _WITHOUT_EFFECT]:
            raise QuantError(
                f"it sets {some(others)}, which this release does not support; it runs plain LoRA on linear layers. "
                "Use PEFT on the loaded model, or remove the setting if it is only a note"
            )
        self._is_stabilised = settings.get("use_rslora") or False
        if not isinstance(self._is_stabilised, bool):
            raise _wrong("use_rslora", self._is_stabilised, "true or false")
        self._ranks = self._rules(settings, "r", "rank_pattern", _rank)
        self._alphas = self._rules(settings, "lora_alpha", "alpha_pattern", _alpha)
        self._targets, self._excluded = (_Selection(settings, name) for name in ("target_modules", "exclude_modules"))
        self._weights = _Selection(
            {"target_parameters": _listed(settings, "target_parameters", str)}, "target_parameters"
        )
        if others := sorted(name for name in self._weights.names if not name.endswith(".weight")):
            raise QuantError(
                f"it sets target_parameters to {some(others)}; of those, only routers' weights are supported"
            )
        self._blocks = _listed(settings, "layers_to_transform", int)
        lists = [rf"(?:^|.*?\.){name}" for name in _listed(settings, "layers_pattern", str)] or [r".*?\.[^.]*"]
        self._numberings = [_compiled("layers_pattern", rf"{start}\.(?P<number>\d+)\.") for start in lists]

    @staticmethod
    def _rules(settings: Mapping[str, Any], name: str, table: str, checked: Any) -> list[tuple[re.Pattern[str], Any]]:
        """The first that matches holds. PEFT's default is 8 for both."""
        if not isinstance(patterns := settings.get(table) or {}, dict):
            raise _wrong(table, patterns, "an object")
        rules = [(_compiled(table, rf"(.*\.)?({key})$"), checked(f"{table}[{key}]", n)) for key, n in patterns.items()]
        return [*rules, (re.compile(""), checked(name, settings.get(name, 8)))]

    def rank(self, spellings: Sequence[str]) -> int:
        return next(rank for pattern, rank in self._ranks if any(map(pattern.match, spellings)))

    def scale(self, spellings: Sequence[str]) -> float:
        alpha = next(alpha for pattern, alpha in self._alphas if any(map(pattern.match, spellings)))
        return alpha / (math.sqrt(self.rank(spellings)) if self._is_stabilised else self.rank(spellings))

    def targeted(self, spellings: Sequence[str], is_router: bool) -> list[str]:
        """The names that its rank and scale go by. Raises if PEFT would pass over its tensors."""
        weights = [f"{name}.weight" for name in spellings]
        if is_router and any(name in self._weights for name in weights):
            return weights
        if not self._targets_module(spellings):
            raise QuantError(f"it has tensors, but target_modules and the other filters of {CONFIG} leave it out")
        return list(spellings)

    def _targets_module(self, spellings: Sequence[str]) -> bool:
        """Without any targets, or with "all-linear", the tensors alone decide."""
        if any(name in self._excluded for name in spellings):
            return False
        names = self._targets.names
        if not names:
            return not self._weights.names
        if self._targets.expression and self._targets.expression.pattern.lower() == "all-linear":
            return True
        return any(name in names or (name in self._targets and self._is_in_a_block(name)) for name in spellings)

    def _is_in_a_block(self, module: str) -> bool:
        found = next(filter(None, (pattern.match(module) for pattern in self._numberings)), None)
        return not self._blocks or (found is not None and int(found["number"] or -1) in self._blocks)
