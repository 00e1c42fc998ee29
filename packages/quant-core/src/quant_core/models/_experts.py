"""Mixtures of experts, turned from stacked 3-D parameters into one linear per expert and projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ._internals import expert_activation

_STACKED = {f"{name}{bias}" for name in ("gate_up_proj", "up_proj", "down_proj") for bias in ("", "_bias")}


def is_stacked_experts(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()} if hasattr(module, "is_transposed") else set()
    return "down_proj" in names and names <= _STACKED and module.get_parameter("down_proj").ndim == 3


def default_projections(stacked: nn.Module) -> list[str]:
    return ["gate_proj", "up_proj", "down_proj"] if stacked.has_gate else ["up_proj", "down_proj"]


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def _projections(stacked: Any, parameter: str, expert: int) -> list[nn.Linear]:
    weight = getattr(stacked, parameter).detach()[expert]
    weight = weight.T if stacked.is_transposed else weight
    bias = getattr(stacked, f"{parameter}_bias").detach()[expert] if stacked.has_bias else None
    parts = [slice(None)]
    if parameter == "gate_up_proj":
        half = len(weight) // 2
        parts = [slice(half), slice(half, None)] if stacked.is_concatenated else [slice(0, None, 2), slice(1, None, 2)]
    return [_linear(weight[part], None if bias is None else bias[part]) for part in parts]


def restacked(stacked: Any, parts: Sequence[tuple[torch.Tensor, torch.Tensor | None]]) -> dict[str, torch.Tensor]:
    """One expert's slice of each parameter, from the `[in, out]` matrices and the biases of gate, up and down."""
    found = {}
    for name, own in (("gate_up_proj" if stacked.has_gate else "up_proj", parts[:-1]), ("down_proj", parts[-1:])):
        axis = -2 if stacked.is_concatenated else -1
        matrix = torch.stack([matrix for matrix, _ in own], axis).flatten(-2)
        found[name] = matrix if stacked.is_transposed else matrix.T
        if stacked.has_bias:
            found[f"{name}_bias"] = torch.stack([bias for _, bias in own if bias is not None], axis).flatten()
    return found


class SplitExperts(nn.ModuleList):
    """Takes the place, and the parameters, of an experts module. `names` are gate, up and down on disk."""

    def __init__(self, stacked: Any, names: Sequence[str]) -> None:
        super().__init__()
        first = "gate_up_proj" if stacked.has_gate else "up_proj"
        for expert in range(len(stacked.down_proj)):
            linears = _projections(stacked, first, expert) + _projections(stacked, "down_proj", expert)
            self.append(nn.ModuleDict(dict(zip(names, linears, strict=True))))
        stacked.to("meta")
        self.names = list(names)
        self.num_experts = len(self)
        self._join_at = -2 if stacked.is_concatenated else -1
        self._activation = expert_activation(stacked)

    def activate(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """From the outputs of gate and up to the input of down."""
        return self._activation(torch.stack(outputs, self._join_at).flatten(-2))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        choices = top_k_index.flatten()
        counts = torch.bincount(choices, minlength=len(self)).tolist()
        output = torch.zeros_like(hidden_states)
        # An index past the last expert means "none", and zip leaves it out.
        for expert, slots in zip(self, choices.argsort(stable=True).split(counts), strict=False):
            if not len(slots):
                continue
            tokens = slots // top_k_index.shape[-1]
            *inward, down = (expert.get_submodule(name) for name in self.names)
            x = hidden_states[tokens]
            y = down(self.activate([linear(x) for linear in inward]))
            output.index_add_(0, tokens, (y * top_k_weights.flatten()[slots, None]).to(output.dtype))
        return output
