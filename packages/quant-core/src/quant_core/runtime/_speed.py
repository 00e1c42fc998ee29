"""How fast a loaded model reads a prompt and writes an answer."""

import statistics
import time
from typing import Any

import torch

from .._errors import QuantError
from ..models._whole import context_length
from ._adapter_plain import updates_in
from ._decoding import Decoder

_WARM_UP = 3


def _likeliest(ids: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.argmax(-1), ids.new_zeros(1)


def held_bytes(model: Any) -> int:
    tensors = {(t.device, t.data_ptr()): t.nbytes for t in (*model.parameters(), *model.buffers())}
    return sum(tensors.values()) + sum(update.nbytes for update in updates_in(model))


@torch.no_grad()
def speed(model: Any, prompt_tokens: int, new_tokens: int, graphs: bool = True) -> dict[str, Any]:
    """Tokens a second for one sequence of random tokens: the median of three prompts, and the mean of an answer."""
    length = prompt_tokens + new_tokens + _WARM_UP
    if length > (context := context_length(model.config) or length):
        raise QuantError(
            f"the run takes {length} tokens, and the model's context is {context}; "
            "lower --prompt-tokens or --new-tokens"
        )
    draws = torch.Generator().manual_seed(0)
    ids = torch.randint(model.get_input_embeddings().num_embeddings, (1, prompt_tokens), generator=draws).to(
        model.device
    )
    decoder, prefills = Decoder(model, length, graphs), []
    for _ in range(4):
        began = time.perf_counter()
        decoder.prefill(ids).cpu()
        prefills.append(time.perf_counter() - began)
    arrivals = [time.perf_counter() for _ in decoder.tokens(ids, _likeliest)]
    return {
        "prefill_tokens_per_second": prompt_tokens / statistics.median(prefills[1:]),
        "decode_tokens_per_second": new_tokens / (arrivals[-1] - arrivals[_WARM_UP - 1]),
        "cuda_graph": decoder.has_graph,
        "model_bytes": held_bytes(model),
    }
