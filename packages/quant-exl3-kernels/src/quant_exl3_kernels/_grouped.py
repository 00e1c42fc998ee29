"""Products in which each group of rows chooses its own matrix, as in a mixture of experts."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from . import _devices, _launch
from ._format import Codebook, aligned, require_dtype
from ._matmul import SCHEMA, fields_of, from_fields, linear_many, require_input
from ._weight import Weight

_MAX_GROUPS = 65535


class Stack:
    """Matrices of one shape, rate and codebook: the tensors of `Weight`, each with one more dimension in front."""

    def __init__(
        self,
        trellis: torch.Tensor,
        suh: torch.Tensor,
        svh: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        codebook: Codebook,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        for name, tensor, ndim in (("trellis", trellis, 4), ("suh", suh, 2), ("svh", svh, 2), ("bias", bias, 2)):
            if tensor is not None and (tensor.ndim != ndim or not 0 < len(tensor) == len(trellis)):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; it must have {ndim} dimensions, "
                    "the first with one entry for each matrix"
                )
        self.trellis, self.suh, self.svh = (aligned(tensor, 16) for tensor in (trellis, suh, svh))
        self.bias = None if bias is None else aligned(bias, 16)
        self.codebook, self._sizes = codebook, {"in_features": in_features, "out_features": out_features}
        self._first = self[0]
        self.in_features, self.out_features = self._first.in_features, self._first.out_features

    def __len__(self) -> int:
        return len(self.trellis)

    def __getitem__(self, index: int) -> Weight:
        """It shares the stack's memory."""
        bias = None if self.bias is None else self.bias[index]
        return Weight(
            self.trellis[index], self.suh[index], self.svh[index], bias, codebook=self.codebook, **self._sizes
        )


def linear_grouped(x: torch.Tensor, stacks: Sequence[Stack], choices: torch.Tensor) -> list[torch.Tensor]:
    """For each stack, `x[g] @ stack[choices[g]] + bias` of `x [groups, rows, in_features]` and int64 `choices`.

    A choice outside the stack gives zeros. On a GPU the choices are never read by the host, and the
    number of launches does not depend on them. It passes no gradients.
    """
    require_input(x, [stack._first for stack in stacks])
    require_dtype("choices", choices, torch.int64)
    if x.ndim != 3 or choices.shape != x.shape[:1] or choices.device != x.device:
        raise ValueError(
            f"x is {list(x.shape)} on {x.device} and choices {list(choices.shape)} on {choices.device}; "
            "they must be [groups, rows, in_features] and [groups], on one device"
        )
    if len(x) > _MAX_GROUPS:
        raise ValueError(f"x has {len(x)} groups; the limit is {_MAX_GROUPS}")
    if any(len(stack) != len(stacks[0]) for stack in stacks):
        raise ValueError(f"the stacks hold {[len(stack) for stack in stacks]} matrices; they must hold equally many")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("linear_grouped passes no gradients; use linear with each of the stack's weights")
    if stacks and torch.compiler.is_compiling():
        return cast(list[torch.Tensor], _grouped_op(x, choices, *fields_of(stacks)))
    return _run(x, stacks, choices) if stacks else []


def _run(x: torch.Tensor, stacks: Sequence[Stack], choices: torch.Tensor) -> list[torch.Tensor]:
    if x.is_cuda and x.numel():
        x = x if x[0].is_contiguous() else x.contiguous()  # groups may share their rows
        with _devices.entered(x.device):
            firsts = [stack._first for stack in stacks]
            return _launch.product(x, x.shape[1], firsts, choices.contiguous(), len(stacks[0])) or []
    outputs = [x.new_zeros((*x.shape[:2], stack.out_features)) for stack in stacks]
    for expert in set(choices.tolist() if x.numel() else ()).intersection(range(len(stacks[0]))):
        own = choices == expert
        for output, y in zip(outputs, linear_many(x[own], [stack[expert] for stack in stacks]), strict=True):
            output[own] = y
    return outputs


@torch.library.custom_op(
    "quant_exl3::linear_grouped", mutates_args=(), schema=f"(Tensor x, Tensor choices, {SCHEMA}) -> Tensor[]"
)
def _grouped_op(x: torch.Tensor, choices: torch.Tensor, *fields: Any) -> list[torch.Tensor]:
    return _run(x, from_fields(Stack, x.shape[-1], *fields), choices)


_grouped_op.register_fake(lambda x, choices, *fields: [x.new_empty((*x.shape[:-1], n)) for n in fields[-1]])
