"""A prepacked ParoQuant weight: an integer weight behind channel scales and rounds of plane rotations."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from . import _rotation
from ._layout import CHUNK, rounded_up
from ._weight import FLOATS, Weight, complete, require

_MOST_ROUNDS = 64


@dataclass(frozen=True, eq=False)
class ParoWeight:
    """Made by `ParoWeight.prepack`. It keeps what it was made from, for saving."""

    inner: Weight
    table: torch.Tensor
    channel_scales: torch.Tensor
    pairs: torch.Tensor
    theta: torch.Tensor
    group_size: int
    in_features: int
    out_features: int

    def __post_init__(self) -> None:
        complete(self.table)

    @staticmethod
    def unsupported_reason(channels: int, group_size: int, rounds: int) -> str | None:
        """Why such a rotation cannot be prepacked, or None if it can."""
        if type(group_size) is not int or group_size not in (32, 64, 128):
            return f"its rotation has groups of {group_size!r}; they must be 32, 64 or 128"
        if channels % group_size:
            return f"its {channels} inputs leave a last group shorter than {group_size}"
        if not 0 < rounds <= _MOST_ROUNDS:
            return f"it has {rounds} rounds of rotations; they must be from 1 to {_MOST_ROUNDS}"
        return None

    @staticmethod
    def packed_bytes(channels: int, rounds: int) -> int:
        """Its memory beyond the tensors that it is made from."""
        return rounded_up(channels, CHUNK) // CHUNK * (1 + rounds) * _rotation.RECORD_WORDS * 4

    @classmethod
    def prepack(
        cls,
        inner: Weight,
        channel_scales: torch.Tensor,
        pairs: torch.Tensor,
        theta: torch.Tensor,
        *,
        group_size: int,
        in_features: int | None = None,
    ) -> Self:
        """From `channel_scales [1, in]`, `pairs [rounds, in]` and `theta [rounds, in / 2]`, as files have them.

        With `in_features`, x has only so many of the inner weight's inputs, and the rest of the last group is zero.
        """
        if not isinstance(inner, Weight):
            raise ValueError(f"the inner weight is a {type(inner).__name__}; it must be a Weight")
        k, device, rounds = inner.in_features, inner.items.device, len(pairs) if pairs.ndim else 0
        if reason := cls.unsupported_reason(k, group_size, rounds):
            raise ValueError(reason)
        if not 0 <= k - (inputs := k if in_features is None else in_features) < group_size:
            raise ValueError(f"in_features is {inputs}; it must be from {k - group_size + 1} to {k}")
        require("channel_scales", channel_scales, (1, k), FLOATS, device)
        require("pairs", pairs, (rounds, k), (torch.int16, torch.int32, torch.int64), device)
        require("theta", theta, (rounds, k // 2), FLOATS, device)
        if pairs.reshape(-1, group_size).sort().values.ne(torch.arange(group_size, device=device)).any():
            raise ValueError(f"pairs must name each of a group's {group_size} inputs once in every round")
        channel_scales, pairs, theta = (tensor.detach().clone() for tensor in (channel_scales, pairs, theta))
        table = _rotation.table_of(channel_scales[0, :inputs], pairs, theta, group_size)
        return cls(inner, table, channel_scales, pairs, theta, group_size, inputs, inner.out_features)

    def rotation(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.inner.tensors() | self.rotation()

    def to(self, device: torch.device | str) -> Self:
        moved = {name: tensor.to(device) for name, tensor in self.rotation().items()}
        return dataclasses.replace(self, inner=self.inner.to(device), **moved)  # type: ignore[arg-type]
