"""The gradient with which a backward pass starts, from the model's own predictions."""

import functools
from typing import Any

import torch

from ._linears import matrix_of
from ._source import Source
from ._streams import Batch, backward, intercepted, run_head

LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}
_PATTERNS = 64


def _part(head: Any, words: slice, _forward: Any, x: torch.Tensor) -> torch.Tensor:
    logits = x @ matrix_of(head)[:, words]
    return logits if head.bias is None else logits + head.bias[words]


def label_gradient(source: Source, batch: Batch, generator: torch.Generator) -> torch.Tensor:
    """At the last block's output, a random gradient whose covariance is the Fisher matrix of the predictions.

    The logits get `sqrt(p) e - p (sqrt(p) . e)` for random signs `e`. That has the covariance of a sampled label's
    gradient, without its rare huge values. The head is read a part of the vocabulary at a time.
    """
    head: Any = source.model.get_output_embeddings()
    hidden, tokens = batch.hidden.detach().requires_grad_(), batch.ids.numel()
    step = max(LOGITS_AT_ONCE.get(hidden.device.type, 1 << 22) // max(tokens, hidden.shape[-1]), 1)
    parts = [slice(start, start + step) for start in range(0, matrix_of(head).shape[1], step)]

    def coins(*shape: int) -> torch.Tensor:
        return (1 - 2 * torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")).to(hidden.device)

    patterns, own = coins(_PATTERNS, parts[-1].stop), coins(tokens, 1)
    choices = torch.randint(_PATTERNS, (tokens,), generator=generator, device="cpu").to(hidden.device)

    def logits(words: slice) -> torch.Tensor:
        with intercepted({head: functools.partial(_part, head, words)}):
            return run_head(source, batch, hidden).reshape(tokens, -1).float()

    def signed(roots: torch.Tensor, words: slice) -> torch.Tensor:
        return roots * patterns[:, words][choices, : roots.shape[1]]

    sizes, shares = [], []
    for words in parts:
        found = logits(words).detach()
        sizes.append(size := found.logsumexp(1, keepdim=True))
        shares.append(signed(found.sub_(size).div_(2).exp_().nan_to_num_(0), words).sum(1, keepdim=True))
    whole = torch.cat(sizes, 1).logsumexp(1, keepdim=True)
    mean = (((torch.cat(sizes, 1) - whole) / 2).exp() * torch.cat(shares, 1)).sum(1, keepdim=True)
    gradient = torch.zeros_like(hidden, dtype=torch.float32)
    for words in parts:
        with torch.enable_grad():
            found = logits(words)
        roots = (found.detach() - whole).div_(2).exp_()
        wanted = signed(roots, words).sub_(roots.square_().mul_(mean)).mul_(own)
        gradient += backward(found, [hidden], wanted)[0]
    return gradient.to(hidden.dtype)
