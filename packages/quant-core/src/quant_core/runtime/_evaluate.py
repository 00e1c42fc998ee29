"""How far a model's predictions are from its original's."""

import math
from typing import Any

import torch

from .._errors import QuantError

_POSITIONS = 256  # at a time, to bound the memory that log-probabilities take


@torch.no_grad()
def compare(model: Any, reference: Any, rows: list[torch.Tensor]) -> dict[str, float]:
    """Mean KL(reference || model) in nats and top-1 agreement over all positions, and both perplexities."""
    kl = agreed = 0.0
    losses = [0.0, 0.0]
    for row in rows:
        ids = row.to(model.device)
        logits, expected = (each(input_ids=ids[None], use_cache=False).logits[0] for each in (model, reference))
        for start in range(0, len(ids), _POSITIONS):
            ours, theirs = (each[start : start + _POSITIONS].float().log_softmax(-1) for each in (logits, expected))
            kl += float(torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours)).sum())
            agreed += float((ours.argmax(-1) == theirs.argmax(-1)).sum())
            following = ids[start + 1 : start + 1 + _POSITIONS, None]
            for which, log_probabilities in enumerate((ours, theirs)):
                losses[which] -= float(log_probabilities.gather(1, following).sum())
    if not math.isfinite(kl):
        raise QuantError("its output, or the reference's, holds NaN or infinity")
    tokens = sum(map(len, rows))
    if tokens == len(rows):
        raise QuantError("the text has no row of two tokens or more")
    ours_perplexity, reference_perplexity = (math.exp(min(loss / (tokens - len(rows)), 700)) for loss in losses)
    return {
        "kl": kl / tokens,
        "perplexity": ours_perplexity,
        "reference_perplexity": reference_perplexity,
        "top1_agreement": agreed / tokens,
        "tokens": tokens,
    }
