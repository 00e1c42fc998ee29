"""Takes a problem into the scaled and rotated frame in which EXL3 searches, and the result back out."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .._errors import QuantError, about
from ..calibration._importance import diagonal_of
from ..formats._trellis import padded, rotate_both
from . import _exl3_scales, _ldlq
from ._base import Problem
from ._objective import DAMPING, Objective, objectives


@dataclass(frozen=True)
class Frame:
    """The target is `unit * diag(u) H M H diag(v)`, where `M` is the matrix that is searched."""

    problem: Problem
    objective: Objective
    bias: torch.Tensor | None
    """As stored."""
    unit: torch.Tensor
    u: torch.Tensor
    v: torch.Tensor
    live_rows: torch.Tensor | None
    live_columns: torch.Tensor
    suh: torch.Tensor | None
    """For a range. A linear has one scale for each input, so its ranges take theirs from the sample and keep them."""

    def stored_scales(self, quantized: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
        """`suh` and `svh`, refitted to what `gain * M` was quantized to. That is overwritten."""
        (inputs, outputs), sample = self.problem.weight.shape, self.problem.sample
        u, v = self.u, self.v * self.live_columns
        u, v = (u, v / gain) if self.live_rows is None else (u * self.live_rows / gain, v)
        matrix = torch.mul(rotate_both(quantized), u[:, None], out=quantized).mul_(v)[:inputs, :outputs]
        objective = dataclasses.replace(self.objective, target=self.objective.target / self.unit)
        rows, columns = _exl3_scales.refit(matrix, objective, self.problem.fisher, rows_too=sample is None)
        v[:outputs] *= columns
        with about(self.problem.name):
            if self.suh is not None and sample is not None:
                unit = float(self.unit)
                return self.suh, _exl3_scales.range_scales(v * (unit / float(self.suh.abs().max())), unit, sample)
            u[:inputs] *= rows * self.unit
            return _exl3_scales.to_float16(u, v)


def enter(
    problems: Sequence[Problem], drift: float, power: float
) -> tuple[list[Frame], torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """For problems of one shape: their frames, the matrices `[count, k, n]`, and the feedbacks along their rows
    `[count, k, k]` and along their columns `[count, panels, width, width]`."""
    frames, matrices, feedbacks = map(list, zip(*(_enter(problem, drift, power) for problem in problems), strict=True))
    sides = [panel_feedbacks(frame.problem.fisher, frame.v) for frame in frames if frame.problem.fisher is not None]
    return frames, _stacked(matrices), _stacked(feedbacks), _stacked(sides) if sides else None


def panel_feedbacks(fisher: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For channels with the scales `v`. A panel that does not factor gets no feedback."""
    scales = pad(v / v.square().mean().sqrt(), (0, diagonal_of(fisher).numel() - len(v)), value=1).view(len(fisher), -1)
    sides = torch.zeros_like(fisher)
    for side, panel, own in zip(sides, fisher, scales, strict=True):
        hessian = panel * own[:, None] * own
        hessian.diagonal().add_(1e-5 * hessian.diagonal().mean())
        if (feedback := _ldlq.feedback_matrix(rotate_both(hessian))) is not None:
            side.copy_(feedback)
    return sides


def _stacked(parts: list[torch.Tensor]) -> torch.Tensor:
    """Empties the list, which frees the parts."""
    whole = parts[0][None] if len(parts) == 1 else torch.stack(parts)
    parts.clear()
    return whole


def _enter(problem: Problem, drift: float, power: float) -> tuple[Frame, torch.Tensor, torch.Tensor]:
    weight, bias = problem.weight, problem.bias
    if bias is not None:
        bias = pad(bias, (0, padded(len(bias)) - len(bias))).half()
        if not bias.isfinite().all():
            raise QuantError(f"{problem.name}: its bias is beyond the range of float16")
    generator = torch.Generator().manual_seed(problem.seed)
    coins = (torch.randint(2, (padded(size),), generator=generator, device="cpu") for size in weight.shape)
    u, v = ((1 - 2 * each).to(weight) for each in coins)
    for objective in objectives(weight, problem.statistics, drift):
        frame, matrix = _scaled(problem, objective, bias, u, v, power)
        if (feedback := _ldlq.feedback_matrix(_rotated_hessian(objective, frame.u))) is not None:
            return frame, matrix, feedback
        del frame, matrix
    raise QuantError(f"{problem.name}: its scales overflow float32")


def _scaled(
    problem: Problem, objective: Objective, bias: torch.Tensor | None, u: torch.Tensor, v: torch.Tensor, power: float
) -> tuple[Frame, torch.Tensor]:
    """`u` and `v` are signs."""
    inputs, outputs = objective.target.shape
    unit = objective.target.abs().max()  # keeps squares inside float32
    unit.masked_fill_(unit == 0, 1)
    matrix = pad(objective.target / unit, (0, len(v) - outputs, 0, len(u) - inputs))
    suh = live_rows = None
    of_rows = objective.hessian.diagonal()
    of_columns = None if problem.fisher is None else diagonal_of(problem.fisher).flatten()[:outputs]
    if problem.sample is None:
        rows, columns, live_rows, live_columns = _exl3_scales.both_scales(matrix, power, of_rows, of_columns)
    else:
        suh = (u * _exl3_scales.shared_input_scales(problem.sample, power, of_rows)).half()
        rows = suh.abs().float() / float(suh.abs().max())
        columns, live_columns = _exl3_scales.scales_to_unit_rms(matrix / rows[:, None], power, of_columns)
    u, v = u * rows, v * columns
    frame = Frame(problem, objective, bias, unit, u, v, live_rows, live_columns, suh)
    return frame, rotate_both(matrix.div_(v).div_(u[:, None]))


def _rotated_hessian(objective: Objective, u: torch.Tensor) -> torch.Tensor:
    # Padding rows meet only zeros, so the feedback may push error there, as far as damping allows.
    inputs = len(objective.hessian)
    hessian = pad(objective.hessian, (0, len(u) - inputs, 0, len(u) - inputs))
    hessian.diagonal()[inputs:].fill_(max(objective.damping, DAMPING))
    hessian.mul_(u[:, None]).mul_(u / u.square().mean())
    hessian.diagonal().add_(1e-5 * hessian.diagonal().mean())  # scales can undo the damping
    return rotate_both(hessian)
