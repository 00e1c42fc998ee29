"""The one form that every integer format is read into, and its reference forward pass."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from .._errors import QuantError
from . import _bits

_DECODED_AT_ONCE = 1 << 24


def group_count(inputs: int, group_size: int) -> int:
    return 1 if group_size == -1 else -(-inputs // group_size)


def plain_groups(inputs: int, group_size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(inputs, dtype=torch.int32, device=device) // (inputs if group_size == -1 else group_size)


@dataclass(frozen=True)
class IntegerWeight:
    """`W[k, n] = scales[j, n] * (code[k, n] - zeros[j, n])`, where `j` is the group of input `k`."""

    words: torch.Tensor
    """int32 `[in * bits / 32, out]`. Each column is a bit stream of codes, in the model's order of inputs."""
    scales: torch.Tensor
    zeros: torch.Tensor | None
    """uint8 `[groups, out]`. None if all are the middle code."""
    groups: torch.Tensor | None
    """int32 `[in]`. None if groups are runs of inputs."""
    bias: torch.Tensor | None
    bits: int
    group_size: int
    """-1 for one group."""
    in_features: int

    @property
    def out_features(self) -> int:
        return self.scales.shape[1]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device) -> Self:
        return dataclasses.replace(self, **{name: t.to(device) for name, t in self.tensors().items()})  # type: ignore[arg-type]

    def codes(self, columns: slice = slice(None)) -> torch.Tensor:
        return _bits.unpack(self.words[:, columns], self.bits, self.in_features)

    def all_zeros(self) -> torch.Tensor:
        if self.zeros is None:
            return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)
        return self.zeros

    def all_groups(self) -> torch.Tensor:
        if self.groups is None:
            return plain_groups(self.in_features, self.group_size, self.scales.device)
        return self.groups

    def regrouped(self, size: int) -> Self:
        """With smaller runs of inputs, each of which repeats its former group's scales."""
        former = plain_groups(self.in_features, self.group_size, self.scales.device)[::size].long()
        zeros = None if self.zeros is None else self.zeros[former]
        return dataclasses.replace(self, scales=self.scales[former], zeros=zeros, group_size=size)

    def matrix(self, columns: slice = slice(None)) -> torch.Tensor:
        """float32 `[in, out]`."""
        codes, scales = self.codes(columns).float(), self.scales[:, columns].float()
        zeros = self.all_zeros()[:, columns].float()
        if self.groups is None and (self.group_size == -1 or self.in_features % self.group_size == 0):
            return codes.unflatten(0, (len(scales), -1)).sub_(zeros[:, None]).mul_(scales[:, None]).flatten(0, 1)
        return codes.sub_(zeros[self.all_groups()]).mul_(scales[self.all_groups()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Computed in float32, returned in `x`'s dtype."""
        require_width(x, self.in_features)
        step = max(_DECODED_AT_ONCE // self.in_features, 1)
        with torch.autocast(x.device.type, enabled=False):
            parts = [x.float() @ self.matrix(slice(n, n + step)) for n in range(0, self.out_features, step)]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def require_width(x: torch.Tensor, inputs: int) -> None:
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise QuantError(f"the input has shape {list(x.shape)}; its last dimension must be {inputs}")
