"""A whole model in memory: loading it, and sampling calibration text from it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from .._errors import QuantError, first_line
from . import _internals
from ._checkpoint import Checkpoint
from ._streams import intercepted

_CACHE_BYTES = 2 << 30  # on a CPU; a GPU gives an eighth of its memory


def natural_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The model's own on a GPU. Most CPUs are fastest in float32."""
    stored = config.dtype or config.get_text_config().dtype
    return stored if device.type != "cpu" and stored in (torch.float16, torch.bfloat16) else torch.float32


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return length if isinstance(length, int) and length > 0 else None


def load_whole(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    try:
        with _internals.quiet():
            model: Any = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                config=checkpoint.config(),
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
            )
    except (RuntimeError, OSError) as error:
        raise QuantError(f"transformers cannot load the model: {first_line(error)}") from error
    return model.to(device)


def sample_rows(model: Any, rows: int, length: int, seed: int, advance: Callable[[int], object]) -> torch.Tensor:
    """Token rows drawn from the model's own distribution, each from its start token."""
    config = model.config.get_text_config()
    specials = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    starts = [token[0] if isinstance(token, list) else token for token in specials if token not in (None, [])]
    start = next((token for token in starts if 0 <= token < model.get_input_embeddings().num_embeddings), 0)
    draws = torch.rand((rows, length), generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")

    room = (
        torch.cuda.get_device_properties(model.device).total_memory // 8
        if model.device.type == "cuda"
        else _CACHE_BYTES
    )
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    row_bytes = 2 * config.num_hidden_layers * length * width * model.dtype.itemsize
    parts = draws.to(model.device).split(max(1, room // row_bytes))
    linears = [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]
    with intercepted({linear: functools.partial(_few_rows_product, linear) for linear in linears}):
        return torch.cat([_sample_batch(model, start, part, advance) for part in parts]).cpu()


def _few_rows_product(linear: nn.Linear, _forward: Any, x: torch.Tensor) -> torch.Tensor:
    """As `W x^T`: with few rows, a CPU's BLAS spends half the time of `x W^T` on repacking the weight."""
    y = (linear.weight @ x.reshape(-1, x.shape[-1]).T.contiguous()).T.contiguous().view(*x.shape[:-1], -1)
    return y if linear.bias is None else y + linear.bias


def _sample_batch(model: Any, start: int, draws: torch.Tensor, advance: Callable[[int], object]) -> torch.Tensor:
    ids = torch.full_like(draws, start, dtype=torch.int64)
    last_token = model.get_input_embeddings().num_embeddings - 1
    argument, cache = _internals.cache_argument(model), None
    for position in range(1, ids.shape[1]):
        output = model(input_ids=ids[:, position - 1 : position], use_cache=True, **{argument: cache})
        if cache is None:
            cache = next(value for name, value in output.items() if "cache" in name or name == "past_key_values")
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
