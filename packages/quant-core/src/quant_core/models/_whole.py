"""A whole model in memory: loading it, and sampling calibration text from it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from .._errors import QuantError, first_line
from . import _internals
from ._checkpoint import INDEX, SINGLE, Checkpoint
from ._streams import intercepted


def natural_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The model's own on a GPU. Most CPUs are fastest in float32."""
    stored = config.dtype or config.get_text_config().dtype
    return stored if device.type != "cpu" and stored in (torch.float16, torch.bfloat16) else torch.float32


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return length if isinstance(length, int) and length > 0 else None


def growing_attention() -> AbstractContextManager[object]:
    """For token-by-token runs. cuDNN's attention plans anew for each length, which takes longer than a step."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def load_whole(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, config: Any = None) -> Any:
    config = config or checkpoint.config()
    if (first := checkpoint.tensors.files[0].name) != SINGLE and not (checkpoint.folder / INDEX).exists():
        config.transformers_weights = first
    try:
        with _internals.quiet():
            model: Any = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                config=config,
                generation_config=checkpoint.generation_config(),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
            )
    except (RuntimeError, OSError) as error:
        raise QuantError(f"transformers cannot load the model: {first_line(error)}") from error
    vars(model.config).pop("transformers_weights", None)
    return model.to(device)


def never_called(model: Any, modules: Mapping[str, nn.Module]) -> list[str]:
    """Those that two tokens do not reach, experts aside. None if the model does not run on two tokens."""
    idle = {name for name in modules if "experts." not in name}

    def note(name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        idle.discard(name)
        return forward(*args, **kwargs)

    try:
        with torch.no_grad(), intercepted({module: functools.partial(note, name) for name, module in modules.items()}):
            model(input_ids=torch.ones((1, 2), dtype=torch.int64, device=model.device), use_cache=False)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
        return []
    return sorted(idle)


def _row_bytes(config: Any, dtype: torch.dtype, length: int) -> int:
    """The attention cache and the logits of one sampled row."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * length * width * dtype.itemsize + 16 * config.vocab_size)


def sampling_bytes(
    skeleton: Any, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, length: int
) -> tuple[int, int, int]:
    """The memory for the model, for its files' pages while they are converted, and for each row."""
    weights = sum(weight.numel() for weight in skeleton.parameters()) * dtype.itemsize
    pages = sum(header.nbytes for header in checkpoint.tensors.headers.values() if header.dtype != dtype)
    return weights, pages if device.type == "cpu" else 0, _row_bytes(skeleton.config.get_text_config(), dtype, length)


def sample_rows(model: Any, draws: torch.Tensor, room: int, advance: Callable[[int], object]) -> torch.Tensor:
    """Token rows from the model's own distribution, each from its start token, for uniform `draws` of that shape.

    `room` is the memory for the attention cache. On a CPU, what that leaves goes to repacked weights.
    """
    config = model.config.get_text_config()
    specials = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    starts = [token[0] if isinstance(token, list) else token for token in specials if token not in (None, [])]
    start = next((token for token in starts if 0 <= token < model.get_input_embeddings().num_embeddings), 0)
    row_bytes = _row_bytes(config, model.dtype, draws.shape[1])
    parts = draws.to(model.device).split(max(1, room // row_bytes))
    with growing_attention(), intercepted(_prepacked_linears(model, len(parts[0]), room - len(parts[0]) * row_bytes)):
        return torch.cat([_sample_batch(model, start, part, advance) for part in parts]).cpu()


def _prepacked_linears(model: Any, rows: int, room: int) -> dict[nn.Module, Callable[..., Any]]:
    """With few rows, a CPU's BLAS spends 40% of its time repacking weights. oneDNN can do that once."""
    operators = torch.ops.mkldnn
    if model.device.type != "cpu" or not hasattr(operators, "_reorder_linear_weight"):
        return {}

    def product(weight: torch.Tensor, bias: torch.Tensor | None, _forward: Any, x: torch.Tensor) -> torch.Tensor:
        return operators._linear_pointwise(x, weight, bias, "none", [], "")

    products: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if type(module) is nn.Linear and (room := room - module.weight.nbytes) >= 0:
            packed = operators._reorder_linear_weight(module.weight.detach(), rows)
            products[module] = functools.partial(product, packed, module.bias)
    return products


def _sample_batch(model: Any, start: int, draws: torch.Tensor, advance: Callable[[int], object]) -> torch.Tensor:
    ids = torch.full_like(draws, start, dtype=torch.int64)
    last_token = model.get_input_embeddings().num_embeddings - 1
    argument, cache = _internals.cache_argument(model), None
    for position in range(1, ids.shape[1]):
        output = model(input_ids=ids[:, position - 1 : position], use_cache=True, **{argument: cache})
        if cache is None:
            cache = _internals.cache_of(output)
            _internals.reserve_cache(cache, ids.shape[1])
        cumulative = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        if cumulative[:, -1].isnan().any():
            broken = next((name for name, weight in model.named_parameters() if not weight.isfinite().all()), None)
            raise QuantError(f"{broken or 'the output of the model'} holds NaN or infinity")
        drawn = torch.searchsorted(cumulative, draws[:, position, None] * cumulative[:, -1:])
        ids[:, position] = drawn[:, 0].clamp_max(last_token)
        advance(len(ids))
    advance(len(ids))
    return ids
