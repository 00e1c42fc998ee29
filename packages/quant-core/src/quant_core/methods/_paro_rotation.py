"""Learns ParoQuant's scales and angles.

The paper trains through the rounding, on tokens. We lower a smooth estimate of the error that feedback leaves: each
group's squared step, times the sum of the Cholesky pivots of its inputs. That takes no token, and no product that is
larger than a group.
"""

import math

import torch
from torch.nn.functional import pad

from ..calibration._statistics import Statistics
from ..formats._paro import Rotation
from ._objective import DAMPING
from ._scaling import in_groups

_PACE = 0.2
_LIMIT = math.log(32)  # the scales' reach, which leaves room in float16


def _conditional_blocks(statistics: Statistics, size: int) -> torch.Tensor:
    """Each group's part of the Hessian, less what the groups before it explain."""
    filler = -len(statistics.hessian) % size
    hessian = pad(statistics.hessian / statistics.hessian.diagonal().mean(), (0, filler, 0, filler))
    damping = max(DAMPING, 0.1 * len(hessian) / max(statistics.tokens, 1))
    hessian.diagonal().mul_(1 + damping).add_(damping * hessian.diagonal().median() + 1e-6)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    blocks = factor.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    if failed or not blocks.isfinite().all():
        return torch.eye(size, dtype=blocks.dtype, device=blocks.device).expand_as(blocks)
    return blocks @ blocks.mT


def _pairs(rounds: int, groups: int, size: int, generator: torch.Generator) -> torch.Tensor:
    """Butterflies over shuffled inputs. They connect all inputs of a group, which random pairs do not."""
    shuffled = torch.rand((groups, size), generator=generator, dtype=torch.float32, device="cpu").argsort(stable=True)
    strides = [1 << number % (size.bit_length() - 1) for number in range(rounds)]
    return torch.stack([shuffled.view(groups, -1, 2, stride).mT.flatten() for stride in strides]).short()


def learn(weight: torch.Tensor, statistics: Statistics, size: int, rounds: int, steps: int, seed: int) -> Rotation:
    """With float16's values. `weight` may be a sample of the columns."""
    groups, blocks = (
        in_groups(weight / weight.abs().max().clamp_min(1e-30), size),
        _conditional_blocks(statistics, size),
    )
    pairs = _pairs(rounds, len(groups), size, torch.Generator().manual_seed(seed)).to(weight.device)
    # Where the rotations spread all errors evenly, these scales are the best.
    powers = groups.square().mean(2)
    logs = ((powers + 1e-2 * powers.mean() + 1e-12) / blocks.diagonal(dim1=1, dim2=2)).log() / 4
    logs = (logs - logs.mean()).clamp(-_LIMIT, _LIMIT).view(1, -1).requires_grad_()
    angles = logs.new_full((rounds, pairs.shape[1] // 2), math.pi / 4).requires_grad_()

    def loss() -> torch.Tensor:
        scales = logs.clamp(-_LIMIT, _LIMIT).exp()
        forward = Rotation(scales, pairs, angles, size).matrices()
        turned = forward.mT @ (groups / scales.view(-1, size, 1).square())
        steps = (turned.amax(1) - turned.amin(1)).square().sum(1) + 1e-12
        factors = torch.linalg.cholesky_ex(forward.mT @ blocks @ forward).L
        return (steps * factors.diagonal(dim1=1, dim2=2).square().sum(1)).log().sum()

    optimizer = torch.optim.Adam([logs, angles], betas=(0.8, 0.95))
    for step in range(steps):
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(), [logs, angles])
        logs.grad, angles.grad = (gradient.nan_to_num_(0, 0, 0) for gradient in gradients)
        optimizer.param_groups[0]["lr"] = _PACE * (1 - step / steps)
        optimizer.step()
    return Rotation(logs.detach().clamp(-_LIMIT, _LIMIT).exp().half(), pairs, angles.detach().half(), size)


def working_bytes(inputs: int, size: int, rounds: int) -> int:
    """What the backward pass keeps."""
    return 4 * inputs * (size * (3 * rounds + 12) + 8 * 512)
