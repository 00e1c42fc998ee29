"""Every use of a private name of transformers. The architecture tests run all of it."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import conversion_mapping, core_model_loading, masking_utils, modeling_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
from transformers.utils import logging


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides transformers' progress bars, which would print once per block."""
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


class Conversions:
    """How transformers renames and fuses a checkpoint's tensors for one model."""

    def __init__(self, model: Any) -> None:
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        self._prefix = model.base_model_prefix
        self._state = model.state_dict()

    def renamed(self, key: str) -> str:
        """The key as the model spells it, but for the base model's prefix."""
        return core_model_loading.rename_source_key(key, self._renamings, [])[0]

    def targets(self, key: str) -> tuple[list[str], bool]:
        """The model's tensors that a stored one goes into, and whether it is converted on the way."""
        target, pattern = core_model_loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._state
        )
        if target not in self._state:
            return [key] if key in self._state else [], False
        if pattern is None:
            return [target], False
        names = next(rule.target_patterns for rule in self._converters if pattern in rule.source_patterns)
        return [target.replace(names[0], name) for name in names], True

    def expert_names(self, parameter: str) -> list[str]:
        """What one expert's parts of a fused parameter are called on disk, where they are stored apart."""
        for rule in self._converters:
            if rule.target_patterns[0].endswith(f"experts.{parameter}") and all("*" in p for p in rule.source_patterns):
                return [pattern.replace("\\", "").split(".")[-2] for pattern in rule.source_patterns]
        return []


def load_tensors(
    model: Any, tensors: Mapping[str, torch.Tensor], device: torch.device, dtype: torch.dtype
) -> list[str]:
    """Puts some stored tensors into a model on the meta device. Returns the names that did not fit."""
    config = modeling_utils.LoadStateDictConfig(
        weight_mapping=cast(Any, conversion_mapping.get_model_conversion_mapping(model)),
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        device_map={"": device},
    )
    with quiet():
        info, _ = core_model_loading.convert_and_load_state_dict_in_model(model, dict(tensors), config)
    return sorted([*info.conversion_errors, *(entry[0] for entry in info.mismatched_keys)])


def rebuild_buffers(model: Any, modules: list[nn.Module], device: torch.device) -> None:
    """Computes the buffers that checkpoints leave out, such as rotary frequencies."""
    for module in modules:
        empty = [name for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        for name in empty:
            setattr(module, name, torch.zeros_like(getattr(module, name), device=device))
        if empty:
            owners = [m for m in model.modules() if hasattr(m, "_init_weights") and module in m.modules()]
            owners[-1]._init_weights(module)


def has_own_dtype(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether the model keeps this weight in float32."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))


def cast_renamed(model: Any, declared: Mapping[str, torch.dtype]) -> None:
    """In a quantized model, transformers 5.17 leaves a plain weight that it renames in the type of the file."""
    for name, weight in model.named_parameters():
        if weight.dtype != (dtype := declared.get(name, weight.dtype)) and not has_own_dtype(model, name, dtype):
            weight.data = weight.data.to(dtype)


def has_eager_attention(model: Any) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == "eager")


def may_be_missing(model: Any) -> list[str]:
    """Patterns of the tensors that a checkpoint need not hold."""
    return list(model._keys_to_ignore_on_load_missing or [])


def untie(model: Any, weight: str) -> None:
    model.all_tied_weights_keys.pop(weight, None)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def skip_initialisation(parent: Any) -> None:
    """Some modules initialise a child's `weight`, which a packed child lacks. Computed buffers still need it."""
    if not parent._non_persistent_buffers_set:
        parent._is_hf_initialized = True


def expert_activation(experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """What an experts module does between its two products."""
    return cast(Callable[[torch.Tensor], torch.Tensor], experts._apply_gate if experts.has_gate else experts.act_fn)


def cache_argument(model: Any) -> str:
    names = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def cache_of(output: Any) -> Any:
    return next((value for name, value in output.items() if "cache" in name or name == "past_key_values"), None)


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def can_fix_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


@contextlib.contextmanager
def decoding(model: Any, attention: str) -> Iterator[None]:
    """Sets a model up for single tokens as `generate` does, and with another attention in the place of `sdpa`."""
    config = model.config.get_text_config()
    before = config._attn_implementation
    if before == "sdpa" and model._supports_attention_backend:
        config._attn_implementation_internal = attention
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    eager_mask, masks["eager"] = masks["eager"], masks[attention]  # the stock one makes the host wait
    vars(model.base_model)["warn_if_padding_and_no_attention_mask"] = lambda *_: None  # and so does this
    try:
        with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
            yield
    finally:
        config._attn_implementation_internal, masks["eager"] = before, eager_mask
        del model.base_model.warn_if_padding_and_no_attention_mask


class _ReservedLayer(DynamicLayer):
    """Appends in place. The stock layer copies the whole cache for every token."""

    def __init__(self, layer: Any, length: int) -> None:
        vars(self).update(vars(layer))
        self._room = [t.new_empty((*t.shape[:-2], length, t.shape[-1])) for t in (layer.keys, layer.values)]
        self._used = 0
        self.update(layer.keys, layer.values)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start, self._used = self._used, self._used + key_states.shape[-2]
        for room, states in zip(self._room, (key_states, value_states), strict=True):
            room[..., start : self._used, :] = states
        self.keys, self.values = (room[..., : self._used, :] for room in self._room)
        return self.keys, self.values


def reserve_cache(cache: Any, length: int) -> None:
    """Gives a cache's full-attention layers room for so many tokens."""
    for index, layer in enumerate(getattr(cache, "layers", [])):
        if type(layer) in (DynamicLayer, _ReservedLayer) and layer.get_seq_length():
            cache.layers[index] = _ReservedLayer(layer, length)


class _FixedLayer(StaticLayer):
    """For one token at a time, at a position that all layers share. The stock layer spends three kernels on its own."""

    def __init__(self, layer: Any, length: int, position: torch.Tensor) -> None:
        super().__init__(max_cache_len=length)
        self.lazy_initialization(layer.keys, layer.values)
        self.cumulative_length, end = position, int(layer.get_seq_length())
        for room, states in ((self.keys, layer.keys[..., :end, :]), (self.values, layer.values[..., :end, :])):
            cast(torch.Tensor, room)[..., end - states.shape[-2] : end, :] = states  # a window has lost its start

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        pairs: Any = (self.keys, key_states), (self.values, value_states)
        return tuple(room.index_copy_(2, self.cumulative_length[None], states) for room, states in pairs)


def fixed_cache(cache: Any, length: int, position: torch.Tensor) -> Any:
    """A copy that a CUDA graph can use, or None if the cache holds more than attention's keys and values."""
    layers = getattr(cache, "layers", [])
    kinds = DynamicLayer, DynamicSlidingWindowLayer, _FixedLayer
    plain = [type(own) in kinds and int(own.get_seq_length()) > 0 for own in layers]
    # A layer that reads another's keys has a dummy.
    if not any(plain) or any(
        type(own).__name__ != "DummyLayer" for own, known in zip(layers, plain, strict=True) if not known
    ):
        return None
    fixed, length = copy.copy(cache), -(-length // 64) * 64
    fixed.layers = [
        _FixedLayer(own, length, position) if known else own for own, known in zip(layers, plain, strict=True)
    ]
    return fixed
