"""For one token, most of a step is the gaps between small kernels. These stand-ins need fewer."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from . import _internals
from ._streams import intercepted

_ATTENTION = "quant_core_step"


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    """transformers would copy the cache for each head that shares it."""
    batch, heads, tokens, size = query.shape
    if tokens > 1 or attention_mask is None or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    attend = functools.partial(
        nn.functional.scaled_dot_product_attention, attn_mask=attention_mask, scale=options.get("scaling")
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if query.is_cuda and can_use_cudnn_attention(SDPAParams(query, key, value, attention_mask, 0.0, False, True)):
            return attend(query, key, value, enable_gqa=True).transpose(1, 2), None
    return attend(query.reshape(batch, key.shape[1], -1, size), key, value).reshape(batch, 1, heads, -1), None


def _mask(*args: Any, dtype: torch.dtype, **options: Any) -> torch.Tensor | None:
    """As numbers to add, or else every layer would convert it."""
    allowed = AttentionMaskInterface()["sdpa"](*args, **options | {"allow_is_causal_skip": False})
    return None if allowed is None else torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, _mask)


def _epsilon(module: nn.Module) -> float | None:
    found = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_norm = type(module).__name__.endswith("RMSNorm") and [n for n, _ in module.named_parameters()] == ["weight"]
    return found if is_norm and isinstance(found, float) else None


def _is_plain_norm(module: Any, epsilon: float) -> bool:
    """By trying it: some add 1 to their weight, or normalise in groups."""
    shape = module.weight.shape
    x = (
        torch.linspace(-1, 2, shape.numel(), dtype=torch.float32, device=module.weight.device).view(1, 1, *shape)
        * epsilon**0.5
    )
    weight = torch.linspace(0.5, 1, shape.numel(), dtype=torch.float32, device=x.device).view(shape)
    try:
        found = torch.func.functional_call(module, {"weight": weight}, (x,))
        return torch.allclose(found, nn.functional.rms_norm(x, shape, weight, epsilon), atol=1e-5)
    except (RuntimeError, TypeError):
        return False


def _norm(weight: torch.Tensor, epsilon: float, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].dtype != weight.dtype or args[0].shape[-weight.ndim :] != weight.shape:
        return forward(*args, **kwargs)
    return nn.functional.rms_norm(args[0], weight.shape, weight, epsilon)


@contextlib.contextmanager
def fewer_kernels(model: Any) -> Iterator[None]:
    norms: dict[nn.Module, Any] = {
        module: functools.partial(_norm, module.weight, epsilon)
        for module in model.modules()
        if (epsilon := _epsilon(module)) and _is_plain_norm(module, epsilon)
    }
    with intercepted(norms), _internals.decoding(model, _ATTENTION):
        yield
