"""Mixtures of experts, turned from stacked 3-D parameters into one linear per expert and projection."""

from collections.abc import Callable, Sequence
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


def matrices_of(stacked: Any, projection: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Views `[experts, out, in]` and `[experts, out]`. Projections are numbered in the order gate, up, down."""
    name = (("gate_up_proj", "gate_up_proj", "down_proj") if stacked.has_gate else ("up_proj", "down_proj"))[projection]
    weight, part = getattr(stacked, name), slice(None)
    weight = weight.mT if stacked.is_transposed else weight
    if name == "gate_up_proj":
        half = weight.shape[1] // 2
        start = projection * half
        part = slice(start, start + half) if stacked.is_concatenated else slice(projection, None, 2)
    return weight[:, part], getattr(stacked, f"{name}_bias")[:, part] if stacked.has_bias else None


def _one_by_one(
    run: Callable[[int, torch.Tensor], torch.Tensor],
    experts: int,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    choices = top_k_index.flatten()
    counts = torch.bincount(choices, minlength=experts).tolist()
    output = torch.zeros_like(hidden_states)
    # An index past the last expert means "none", and zip leaves it out.
    for expert, slots in zip(range(experts), choices.argsort(stable=True).split(counts), strict=False):
        if len(slots):
            tokens = slots // top_k_index.shape[-1]
            y = run(expert, hidden_states[tokens])
            output.index_add_(0, tokens, (y * top_k_weights.flatten()[slots, None]).to(output.dtype))
    return output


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
        parts = [matrices_of(stacked, projection) for projection in range(len(default_projections(stacked)))]
        for expert in range(len(stacked.down_proj)):
            linears = [
                _linear(weight.detach()[expert], None if bias is None else bias.detach()[expert])
                for weight, bias in parts
            ]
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
        experts = list(self)

        def run(expert: int, x: torch.Tensor) -> torch.Tensor:
            *inward, down = (experts[expert].get_submodule(name) for name in self.names)
            return down(self.activate([linear(x) for linear in inward]))

        return _one_by_one(run, len(experts), hidden_states, top_k_index, top_k_weights)


class LoopedExperts(nn.Module):
    """Takes the place of an experts module and keeps its parameters stacked, but runs one projection at a time."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        for name in ("has_gate", "has_bias", "is_transposed", "is_concatenated"):
            setattr(self, name, getattr(stacked, name))
        for name, parameter in list(stacked.named_parameters()):
            self.register_parameter(name, parameter)
            delattr(stacked, name)
        self.num_experts = len(self.get_parameter("down_proj"))
        self._activation = expert_activation(stacked)

    def project(self, expert: int, projection: int, x: torch.Tensor) -> torch.Tensor:
        weight, bias = matrices_of(self, projection)
        return nn.functional.linear(x, weight[expert], None if bias is None else bias[expert])

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        *inward, down = range(len(default_projections(self)))

        def run(expert: int, x: torch.Tensor) -> torch.Tensor:
            joined = torch.stack([self.project(expert, own, x) for own in inward], -2 if self.is_concatenated else -1)
            return self.project(expert, down, self._activation(joined.flatten(-2)))

        return _one_by_one(run, self.num_experts, hidden_states, top_k_index, top_k_weights)
