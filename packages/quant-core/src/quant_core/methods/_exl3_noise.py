"""The shape of EXL3's error before any search: white noise, taken back through feedback, rotation and scales."""

import torch
from torch.nn.functional import pad

from ..calibration._importance import diagonal_of, from_panels, in_panels
from ..formats._trellis import padded, rotate
from . import _exl3_scales
from ._exl3_frame import panel_feedbacks


def _padded(weight: torch.Tensor) -> torch.Tensor:
    return pad(weight.float(), (0, padded(weight.shape[1]) - weight.shape[1], 0, padded(len(weight)) - len(weight)))


def _undone(rows: torch.Tensor, feedbacks: torch.Tensor, transposed: bool) -> torch.Tensor:
    triangle, parts = feedbacks.mT if transposed else feedbacks, in_panels(rows, feedbacks)
    solved = torch.linalg.solve_triangular(triangle, parts, upper=transposed, left=False, unitriangular=True)
    return from_panels(solved, rows.shape[1])


def _signed(scales: torch.Tensor) -> torch.Tensor:
    coins = torch.randint(2, scales.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return scales * (1 - 2 * coins).to(scales)


def along_inputs(weight: torch.Tensor, hessian: torch.Tensor, noise: torch.Tensor, power: float) -> torch.Tensor:
    """`noise` has a column for each padded input."""
    matrix, inputs = _padded(weight), len(weight)
    matrix = matrix / _exl3_scales.scales_to_unit_rms(matrix, power, None)[0]
    u = _signed(_exl3_scales.column_scales(matrix.T, 1.0, diagonal_of(hessian).flatten()[:inputs])[0])
    return (rotate(_undone(noise[:, : len(u)], panel_feedbacks(hessian, u), transposed=False)) * u)[:, :inputs]


def along_outputs(
    weight: torch.Tensor, fisher: torch.Tensor | None, gradients: torch.Tensor, power: float
) -> torch.Tensor:
    importance = None if fisher is None else diagonal_of(fisher).flatten()[: weight.shape[1]]
    v = _signed(_exl3_scales.scales_to_unit_rms(_padded(weight), power, importance)[0])
    gradients = pad(gradients, (0, len(v) - gradients.shape[1])) * v
    return gradients if fisher is None else _undone(rotate(gradients), panel_feedbacks(fisher, v), transposed=True)
