"""EXL3's scales: per channel before the search, one global gain, and a refit after it.

The refit and the scaled Hessian are exllamav3's ideas.
"""

import math

import torch
from torch.nn.functional import pad

from .._errors import QuantError
from ..calibration._importance import from_panels, in_panels
from ..formats._trellis import BLOCK, padded, to_tiles
from ._ldlq import Search
from ._objective import Objective

# The RMS at which each rate quantizes Gaussian noise best, as a multiple of the codebook's RMS.
GAUSSIAN_GAIN = {1: 1.1, 1.5: 1.05, 2: 1.0, 2.5: 0.97, 3: 0.95, 3.5: 0.93, 4: 0.92, 5: 0.88, 6: 0.85, 7: 0.8, 8: 0.77}
_GAIN_STEP = 1.25


def _fineness(importance: torch.Tensor) -> torch.Tensor:
    """A power of -1/4 is best without error feedback, and 0 with ideal feedback. That cannot cancel all of an
    outlier's error, since the last 16 rows have none after them."""
    return importance**-0.1 * (1 + importance / 30) ** -0.15


def column_scales(
    matrix: torch.Tensor, power: float, importance: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Positive scales that grow with each column's RMS to `power`, and which columns are not zero.

    Unless `power` is 0, every block of 128 scaled columns has an RMS of 1, its padding included. A column
    with more `importance`, a Hessian's diagonal, gets a somewhat finer scale.
    """
    rms = matrix.square().mean(0).sqrt()
    live = rms > 1e-9 * rms.max()
    if not power:
        return torch.ones_like(rms), live
    scales = torch.where(live, rms, torch.where(live, rms, torch.nan).nanmedian().nan_to_num(1)) ** power
    if importance is not None:
        scales[: len(importance)] *= _fineness(importance / importance.median())
    blocks = (rms * live / scales).view(-1, BLOCK).square().mean(1).sqrt()
    return scales * torch.where(blocks > 0, blocks, 1).repeat_interleave(BLOCK), live


def both_scales(
    matrix: torch.Tensor, power: float, of_rows: torch.Tensor, of_columns: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Scales for the rows and the columns that leave an RMS of 1, and which of each are not zero."""
    columns, live_columns = column_scales(matrix, power, of_columns)
    columns = columns / columns.mean()
    rows, live_rows = column_scales((matrix / columns).T, 1.0, of_rows)
    return rows, columns, live_rows, live_columns


def shared_input_scales(sample: torch.Tensor, power: float, importance: torch.Tensor) -> torch.Tensor:
    """Positive, also as float16. Columns outside the sample may be larger, so no row's scale is very small."""
    unit = float(sample.abs().max()) or 1.0
    inputs, outputs = sample.shape
    rows, *_ = both_scales(
        pad(sample / unit, (0, padded(outputs) - outputs, 0, padded(inputs) - inputs)), power, importance
    )
    rows = rows.clamp_min(max(float(rows.median()) / 8, float(rows.max()) / 1024)) * unit
    largest = float(rows.max())
    return rows if 2**-10 < largest < 2**12 else rows * (min(max(largest**0.5, 2**-10), 2**12) / largest)


def scales_to_unit_rms(
    matrix: torch.Tensor, power: float, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `column_scales`, but with any power the whole has an RMS of 1."""
    scales, live = column_scales(matrix, power, importance)
    return scales if power else scales * (float(matrix.square().mean().sqrt()) or 1.0), live


def search_gains(
    matrices: torch.Tensor, growths: list[float], bits: float, codebook_rms: float, search: Search
) -> list[float]:
    """The factor that brings each rotated matrix of RMS 1 to where the codebook serves it best.

    Rotated weights are nearly Gaussian, so the known best gain is left only for a clear win on a
    sample of tiles. It is then lowered by the growth that error feedback will cause.
    """
    tiles = to_tiles(matrices.flatten(0, 1)).view(len(matrices), -1, 256)
    count = min(max(tiles.shape[1] // 256, 4), 128)
    ranks = (2 * torch.arange(count, device=tiles.device) + 1) * tiles.shape[1] // (2 * count)
    samples = tiles.take_along_dim(tiles.square().sum(2).argsort(stable=True)[:, ranks, None], 1)

    def errors(trials: dict[int, float]) -> dict[int, float]:
        own, factors = samples[list(trials)], samples.new_tensor(list(trials.values()))[:, None, None]
        values = search((own * factors).flatten(0, 1))[0].view(own.shape)
        return dict(zip(trials, (values / factors - own).square().sum((1, 2)).tolist(), strict=True))

    gains = dict.fromkeys(range(len(matrices)), GAUSSIAN_GAIN[bits] * codebook_rms)
    least = errors(gains)
    for step in (1 / _GAIN_STEP, _GAIN_STEP):
        moving = list(gains)
        for _ in range(8):
            found = errors({i: gains[i] * step for i in moving})
            if not (moving := [i for i in moving if found[i] < least[i] * (1 - 0.2 / math.sqrt(count))]):
                break
            for i in moving:
                gains[i], least[i] = gains[i] * step, found[i]
    return [gains[i] * math.sqrt(1 - min(1.1 * 4.0**-bits * growth, 0.5)) for i, growth in enumerate(growths)]


def refit(
    matrix: torch.Tensor, objective: Objective, fisher: torch.Tensor | None, rows_too: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Factors for the rows and the columns of a quantized matrix that lower its error."""
    hessian, outputs = objective.hessian, matrix.shape[1]

    def weighed(x: torch.Tensor) -> torch.Tensor:
        return x if fisher is None else from_panels(in_panels(x, fisher) @ fisher, outputs)

    wanted = weighed(hessian @ objective.target)
    rows, columns = matrix.new_ones(matrix.shape[0]), matrix.new_ones(outputs)
    for _ in range(2):
        current = matrix * rows[:, None] * columns
        weighted = hessian @ current
        if fisher is None:
            factors = _usable((current * wanted).sum(0) / (current * weighted).sum(0))
        else:
            slope = in_panels((current * (wanted - weighed(weighted))).sum(0, keepdim=True), fisher)
            system = (in_panels(current, fisher).mT @ in_panels(weighted, fisher)).mul_(fisher)
            factors = _factors(system, slope.mT).flatten()[:outputs]
        columns, current, weighted = columns * factors, current.mul_(factors), weighted.mul_(factors)
        if not rows_too:
            break
        slope = (current * (wanted - weighed(weighted))).sum(1, keepdim=True)
        rows = rows * _factors((weighed(current) @ current.T).mul_(hessian), slope)
    return rows, columns


def _factors(system: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    """One Newton step from factors of 1."""
    diagonal = system.diagonal(dim1=-2, dim2=-1)
    diagonal.mul_(1 + 1e-5).add_(1e-9 * diagonal.mean())
    factor, failed = torch.linalg.cholesky_ex(system)
    del system, diagonal
    return _usable(1 + torch.cholesky_solve(slope, factor)[..., 0] * (failed == 0)[..., None])


def _usable(factors: torch.Tensor) -> torch.Tensor:
    return factors.nan_to_num(1, 1, 1).masked_fill_(factors <= 0, 1)


def to_float16(inputs: torch.Tensor, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both scales as stored. Output scales stay near 1, unless the input scales need their range."""
    largest = float(inputs.abs().max())
    if largest and not 2**-10 < largest < 2**12:
        shift = 2.0 ** round(math.log2(largest / float(outputs.abs().max())) / 2)
        inputs, outputs = inputs / shift, outputs * shift
    return _checked_half(inputs, largest), _checked_half(outputs, largest)


def range_scales(outputs: torch.Tensor, magnitude: float, sample: torch.Tensor) -> torch.Tensor:
    """A range that is tiny beside the rest of its linear may lose its precision."""
    return outputs.half() if magnitude < 1e-3 * float(sample.abs().max()) else _checked_half(outputs, magnitude)


def _checked_half(scales: torch.Tensor, magnitude: float) -> torch.Tensor:
    if not (scales.half() - scales).norm() <= 0.01 * scales.norm():
        raise QuantError(f"its weights, of about {magnitude:.1e}, are too large or too small for float16 scales")
    return scales.half()
