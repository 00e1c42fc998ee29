"""The grid of an integer format: a float16 scale and a zero point for each group and output."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .._errors import QuantError

# How far the search narrows the range that clips nothing. Fewer levels gain more from clipping.
_NARROWEST = {2: 0.3, 3: 0.5, 4: 0.68, 8: 0.97}
_CANDIDATES = 17
_SMALLEST = 2.0**-24  # of float16
_AT_ONCE = {"cpu": 1 << 18}  # stays in the cache


@dataclass(frozen=True)
class Grid:
    scales: torch.Tensor
    """float32 `[groups, out]`, with float16's values."""
    zeros: torch.Tensor
    """float32, of the same shape."""

    @property
    def underflows(self) -> bool:
        """Whether most scales have under four significant bits."""
        return bool(((self.scales > _SMALLEST) & (self.scales < 16 * _SMALLEST)).float().mean() > 0.5)

    def nearest(self, weight: torch.Tensor, groups: torch.Tensor, bits: int) -> torch.Tensor:
        """uint8 codes, for rows in these groups."""
        return (weight / self.scales[groups]).round_().add_(self.zeros[groups]).clamp_(0, 2**bits - 1).to(torch.uint8)


def _candidate(low: torch.Tensor, high: torch.Tensor, bits: int, sym: bool) -> Grid:
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    step = torch.maximum(high / (top - middle), low / -middle) if sym else (high - low) / top
    scales = step.clamp_min(_SMALLEST).half().float()
    return Grid(scales, torch.full_like(scales, middle) if sym else (-low / scales).round_().clamp_(0, top))


def _searched(
    groups: torch.Tensor, importance: torch.Tensor, low: torch.Tensor, high: torch.Tensor, bits: int, sym: bool
) -> Grid:
    least = torch.full_like(low, torch.inf)
    best = _candidate(low, high, bits, sym)
    for number in range(_CANDIDATES):
        share = 1 - (1 - _NARROWEST[bits]) * number / (_CANDIDATES - 1)
        grid = _candidate(low * share, high * share, bits, sym)
        steps = groups / grid.scales
        miss = steps.round().clamp_(-grid.zeros, 2**bits - 1 - grid.zeros).sub_(steps).square_()
        error = (importance @ miss) * grid.scales.square()
        better, least = error < least, torch.minimum(error, least)
        best = Grid(torch.where(better, grid.scales, best.scales), torch.where(better, grid.zeros, best.zeros))
    return best


def fit(weight: torch.Tensor, group_size: int, bits: int, sym: bool, importance: torch.Tensor | None) -> Grid:
    """For runs of rows of `[in, out]`. With each row's `importance`, scales are searched for the least error."""
    size = len(weight) if group_size == -1 else group_size
    filler = -len(weight) % size
    step = max(_AT_ONCE.get(weight.device.type, 1 << 26) // len(weight), 64)
    parts = []
    for columns in weight.split(step, 1):
        groups = pad(columns, (0, 0, 0, filler)).contiguous().unflatten(0, (-1, size))
        low, high = groups.amin(1, keepdim=True).clamp_max(0), groups.amax(1, keepdim=True).clamp_min(0)
        if importance is None:
            parts.append(_candidate(low, high, bits, sym))
        else:
            parts.append(_searched(groups, pad(importance, (0, filler)).view(-1, 1, size), low, high, bits, sym))
    grid = Grid(torch.cat([part.scales[:, 0] for part in parts], 1), torch.cat([part.zeros[:, 0] for part in parts], 1))
    if not grid.scales.isfinite().all():
        raise QuantError(f"its weights, of up to {float(weight.abs().max()):.1e}, are too large for float16 scales")
    return grid
