"""How far a model's predictions are from its original's."""

import math
from typing import Any

import torch

from .._errors import QuantError

_POSITIONS = 256  # at a time, to bound the memory that log-probabilities take


def standard_error(sums: list[float], counts: list[int]) -> float | None:
    """Of the mean over tokens. Those of one row are not independent, so each row is one observation."""
    if len(sums) < 2:
        return None
    mean = sum(sums) / sum(counts)
    spread = sum((own - mean * count) ** 2 for own, count in zip(sums, counts, strict=True))
    return math.sqrt(spread * len(sums) / (len(sums) - 1)) / sum(counts)


@torch.no_grad()
def compare(model: Any, reference: Any, rows: list[torch.Tensor]) -> dict[str, Any]:
    """Mean KL(reference || model) in nats and top-1 agreement over all positions, and both perplexities."""
    kls, agreed, losses = [0.0] * len(rows), 0.0, [0.0, 0.0]
    for number, row in enumerate(rows):
        ids = row.to(model.device)
        logits, expected = (each(input_ids=ids[None], use_cache=False).logits[0] for each in (model, reference))
        for start in range(0, len(ids), _POSITIONS):
            ours, theirs = (each[start : start + _POSITIONS].float().log_softmax(-1) for each in (logits, expected))
            kls[number] += float(torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours)).sum())
            agreed += float((ours.argmax(-1) == theirs.argmax(-1)).sum())
            following = ids[start + 1 : start + 1 + _POSITIONS, None]
            for which, log_probabilities in enumerate((ours, theirs)):
                losses[which] -= float(log_probabilities.gather(1, following).sum())
    if not math.isfinite(sum(kls)):
        raise QuantError("its output, or the reference's, holds NaN or infinity")
    tokens = sum(map(len, rows))
    if tokens == len(rows):
        raise QuantError("the text has no row of two tokens or more")
    ours_perplexity, reference_perplexity = (math.exp(min(loss / (tokens - len(rows)), 700)) for loss in losses)
    return {
        "kl": sum(kls) / tokens,
        "kl_standard_error": standard_error(kls, list(map(len, rows))),
        "perplexity": ours_perplexity,
        "reference_perplexity": reference_perplexity,
        "top1_agreement": agreed / tokens,
        "tokens": tokens,
    }


@torch.no_grad()
def block_errors(model: Any, reference: Any, rows: list[torch.Tensor]) -> list[float]:
    """After each block, the mean over tokens of the hidden state's squared error, as a share of its square.

    Empty if the two models do not have the same shape.
    """
    shares = []
    for row in rows:
        ids = row.to(model.device)[None]
        outputs = (each(input_ids=ids, use_cache=False, output_hidden_states=True) for each in (model, reference))
        ours, theirs = (list(output.hidden_states or ())[1:] for output in outputs)
        if not ours or [state.shape for state in ours] != [state.shape for state in theirs]:
            return []
        norms = [((a.float() - b).norm(dim=-1), b.float().norm(dim=-1)) for a, b in zip(ours, theirs, strict=True)]
        shares.append(torch.stack([(miss / size.clamp_min(1e-20)).square().mean() for miss, size in norms]) * len(row))
    return (torch.stack(shares).sum(0) / sum(map(len, rows))).tolist()
