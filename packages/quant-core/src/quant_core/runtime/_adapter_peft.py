"""Lets PEFT load its own adapters for packed experts.

PEFT saves one pair of matrices for each expert's projection. On loading, it joins them for transformers' stacked
experts, whether or not the model has those, and would leave ours at their initial values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._errors import QuantError


def split_joined(experts: nn.ModuleList, names: Sequence[str], state: dict[str, Any], prefix: str) -> None:
    """Changes a state dict that is being loaded. `names` are those of gate, up and down."""
    for place, own in ((f"{prefix}base_layer.", names[:-1]), (prefix, names[-1:])):
        key, other = f"{place}lora_A.weight", f"{place}lora_B.weight"
        held = [list(getattr(expert.get_submodule(own[0]), "lora_A", ())) for expert in experts if key in state]
        if other not in state or not (adapters := set().union(*held)):
            continue
        if len(adapters) > 1:
            raise QuantError(f"PEFT does not say which adapter {key} is for; packed experts can load only one")
        numbers, adapter = [number for number, found in enumerate(held) if found], adapters.pop()
        pairs = _apart(state.pop(key), state.pop(other), len(numbers), len(own))
        if pairs is None:
            raise QuantError(f"{key} does not split into the experts that the adapter's config targets")
        for name, halves in zip(own, pairs, strict=True):
            for half, stack in zip(("lora_A", "lora_B"), halves, strict=True):
                for number, tensor in zip(numbers, stack, strict=True):
                    state[f"{prefix}{number}.{name}.{half}.{adapter}.weight"] = tensor.contiguous()


def _apart(a: torch.Tensor, b: torch.Tensor, experts: int, parts: int) -> list[tuple[torch.Tensor, ...]] | None:
    """A is `[(expert, part, rank), in]`, and B `[(part, out), (part, rank, expert)]` with zeros between parts."""
    if len(a) != b.shape[1] or len(a) % (experts * parts) or len(b) % parts:
        return None
    a, b = a.unflatten(0, (experts, parts, -1)), b.unflatten(1, (parts, -1, experts)).unflatten(0, (parts, -1))
    if any(b[row, :, column].any() for row in range(parts) for column in range(parts) if row != column):
        return None
    return [(a[:, part], b[part, :, part].permute(2, 0, 1)) for part in range(parts)]
