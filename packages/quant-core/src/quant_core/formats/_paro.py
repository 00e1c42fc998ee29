"""ParoQuant: an AWQ weight behind channel scales and rounds of plane rotations. docs/qqq-paro.md has the layout."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .._errors import QuantError
from . import _integer_layouts
from ._checks import FLOATS, checked, matrix_shape, require_exactly
from ._integer import IntegerWeight, require_width
from ._integer_layouts import AWQ, Layout

NAME = "paroquant"
ROTATION_SUFFIXES = ("channel_scales", "pairs", "theta")
SUFFIXES = ("qweight", "scales", "qzeros", *ROTATION_SUFFIXES)
MOST_ROUNDS = 64


def layout_of(group_size: int) -> Layout:
    """Of the integer weight. The config calls it symmetric, but its zero points vary."""
    return Layout(AWQ, 4, group_size, False)


@dataclass(frozen=True)
class Rotation:
    channel_scales: torch.Tensor
    """`[1, in]`."""
    pairs: torch.Tensor
    """int16 `[rounds, in]`: places within a group, two by two."""
    theta: torch.Tensor
    """`[rounds, in / 2]`."""
    group_size: int

    def tensors(self) -> dict[str, torch.Tensor]:
        return {suffix: getattr(self, suffix) for suffix in ROTATION_SUFFIXES}

    def matrices(self) -> torch.Tensor:
        """float32 `[groups, size, size]`. Each group of the input is multiplied by its own."""
        rounds, size = len(self.pairs), self.group_size
        angles = self.theta.float().view(rounds, -1, size // 2, 1)
        # The channels are rows here, so that a round moves whole rows.
        rows = torch.diag_embed(self.channel_scales.float().view(-1, size)).flatten(0, 1)
        starts = torch.arange(len(rows), device=rows.device) // size * size
        for places, cos, sin in zip(self.pairs + starts, angles.cos(), angles.sin(), strict=True):
            u, v = rows.index_select(0, places).view(-1, size // 2, 2, size).unbind(2)
            turned = torch.stack([u * cos + v * sin, v * cos - u * sin], 2).flatten(0, 2)
            rows = rows.index_copy(0, places, turned)
        return rows.view(-1, size, size).mT

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """float32, for `[..., in]`."""
        with torch.autocast(x.device.type, enabled=False):
            groups = x.float().unflatten(-1, (-1, self.group_size))
            return torch.einsum("...gi,gij->...gj", groups, self.matrices()).flatten(-2)


@dataclass(frozen=True)
class ParoWeight:
    rotation: Rotation
    inner: IntegerWeight
    """Its inputs are padded to whole groups, which only we read."""
    in_features: int

    @property
    def out_features(self) -> int:
        return self.inner.out_features

    def tensors(self) -> dict[str, torch.Tensor]:
        return _integer_layouts.write(self.inner, layout_of(self.rotation.group_size)) | self.rotation.tensors()

    def matrix(self) -> torch.Tensor:
        """float32 `[in, out]`, for inputs as the model has them."""
        inner = self.inner.matrix().unflatten(0, (-1, self.rotation.group_size))
        return (self.rotation.matrices() @ inner).flatten(0, 1)[: self.in_features]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Computed in float32, returned in `x`'s dtype."""
        require_width(x, self.in_features)
        return self.inner.forward(self.rotation.apply(pad(x, (0, self.inner.in_features - x.shape[-1])))).to(x.dtype)


def read(
    tensors: Mapping[str, torch.Tensor], in_features: int | None = None, out_features: int | None = None
) -> ParoWeight:
    """The tensors alone give the group size and the number of rounds."""
    require_exactly(tensors, SUFFIXES, NAME)
    (k, _), (groups, _), (rounds, _) = (matrix_shape(tensors, suffix) for suffix in ("qweight", "scales", "pairs"))
    size, inputs = k // groups, in_features or k
    if k % (2 * groups) or not 0 <= k - inputs < size:
        raise QuantError(f"'qweight' has {k} rows and 'scales' {groups}; they do not make groups of {inputs} inputs")
    if rounds > MOST_ROUNDS:
        raise QuantError(f"it has {rounds} rounds of rotations, and the limit is {MOST_ROUNDS}")
    rotation = Rotation(
        checked(tensors, "channel_scales", (1, k), *FLOATS),
        checked(tensors, "pairs", (rounds, k), torch.int16),
        checked(tensors, "theta", (rounds, k // 2), *FLOATS),
        size,
    )
    places = rotation.pairs.reshape(-1, size)
    if not places.is_meta and places.sort().values.ne(torch.arange(size, device=places.device)).any():
        raise QuantError(f"'pairs' must name each of a group's {size} inputs once in every round")
    own = {suffix: tensor for suffix, tensor in tensors.items() if suffix not in ROTATION_SUFFIXES}
    return ParoWeight(rotation, _integer_layouts.read(own, layout_of(size), k, out_features), inputs)
