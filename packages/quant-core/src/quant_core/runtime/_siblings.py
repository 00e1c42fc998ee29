"""Finds the layers of a loaded model that can share their launches, by running it once."""

import functools
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn

from .._errors import first_line, log
from ..models._streams import intercepted
from ._packed import PackedLinear
from ._routed import RoutedExperts
from ._teams import Siblings

_MOST_SIBLINGS = 4


def form_teams(model: Any) -> None:
    routed = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    for experts in routed:
        experts.form_teams()
    parents = {
        layer: parent
        for parent in model.modules()
        for layer in parent.children()
        if isinstance(layer, PackedLinear) and layer.team is None
    }
    is_offloaded = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    if not is_offloaded and any(layer.backend != "torch" for layer in parents):
        for layers in _sharing_an_input(model, parents, routed):
            Siblings(parents[layers[0]], layers[:_MOST_SIBLINGS])
    for module in model.modules():
        if isinstance(module, PackedLinear) and isinstance(module.team, Siblings):
            module.team.product()  # now, since compiled code cannot
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # of the tensors that were copied together


def _sharing_an_input(
    model: Any, parents: dict[PackedLinear, nn.Module], routed: list[RoutedExperts]
) -> list[list[PackedLinear]]:
    """Children of one module that are called once each with the very same tensor. No packed layer computes."""
    calls: list[tuple[PackedLinear, torch.Tensor, int]] = []

    def record(layer: PackedLinear, _forward: Any, x: torch.Tensor) -> torch.Tensor:
        calls.append((layer, x, x._version))
        return x.new_zeros((*x.shape[:-1], layer.out_features))

    replacements: dict[nn.Module, Any] = {layer: functools.partial(record, layer) for layer in parents}
    replacements |= dict.fromkeys(routed, lambda _forward, hidden_states, *_, **__: torch.zeros_like(hidden_states))
    try:
        with torch.inference_mode(False), torch.no_grad(), intercepted(replacements):
            model(input_ids=torch.ones((1, 2), dtype=torch.int64, device=model.device), use_cache=False)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        log.debug("layers run one by one, since the model does not run on two tokens: %s", first_line(error))
        return []
    counts, groups = Counter(layer for layer, _, _ in calls), defaultdict(list)
    for layer, x, version in calls:
        if counts[layer] == 1:
            groups[parents[layer], id(x), version].append(layer)
    return [layers for layers in groups.values() if len(layers) > 1]
