"""A whole model in memory: loading it, and sampling calibration text from it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from .._errors import QuantError, first_line
from . import _internals
from ._checkpoint import Checkpoint
from ._streams import intercepted

_CPU_SPARE_BYTES = 2 << 30  # for the attention cache, and again for repacked weights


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
        else _CPU_SPARE_BYTES
    )
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    row_bytes = 2 * config.num_hidden_layers * length * width * model.dtype.itemsize
    parts = draws.to(model.device).split(max(1, room // row_bytes))
    with growing_attention(), intercepted(_prepacked_linears(model, len(parts[0]))):
        return torch.cat([_sample_batch(model, start, part, advance) for part in parts]).cpu()


def _prepacked_linears(model: Any, rows: int) -> dict[nn.Module, Callable[..., Any]]:
    """With few rows, a CPU's BLAS spends 40% of its time repacking weights. oneDNN can do that once."""
    operators = torch.ops.mkldnn
    if model.device.type != "cpu" or not hasattr(operators, "_reorder_linear_weight"):
        return {}

    def product(weight: torch.Tensor, bias: torch.Tensor | None, _forward: Any, x: torch.Tensor) -> torch.Tensor:
        return operators._linear_pointwise(x, weight, bias, "none", [], "")

    products: dict[nn.Module, Callable[..., Any]] = {}
    room = _CPU_SPARE_BYTES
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
