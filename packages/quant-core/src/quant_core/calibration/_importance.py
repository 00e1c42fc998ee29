"""How much each token and each output of a linear matters to the model's predictions."""

import itertools
import math

import torch
from torch.nn.functional import pad

from ._statistics import add_product

_STEP = 128  # what EXL3 rotates together
_LARGEST = 6e4  # panels are stored as float16, and only their shape counts


def position_weights(length: int, device: torch.device) -> torch.Tensor:
    """Every later token attends to a row's first ones, so an error in those costs more."""
    return 1 + length / 8 * torch.arange(1, length + 1, dtype=torch.float32, device=device) ** -1.5


def token_weights(x: torch.Tensor, length: int) -> torch.Tensor:
    """For inputs `[rows * length, channels]`. A token that is far larger than the others has its weight already."""
    energies = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square().view(-1, length)
    wanted, excess = position_weights(length, x.device), (energies / energies.median()).nan_to_num(1).clamp_min(1)
    return ((wanted / excess).clamp_min(1) / wanted.mean()).flatten()


def panel_shape(size: int, widest: int) -> tuple[int, int]:
    """The number and width of the equal panels that cover so many channels."""
    count = math.ceil(size / widest)
    return count, math.ceil(size / count / _STEP) * _STEP


def in_panels(x: torch.Tensor, panels: torch.Tensor) -> torch.Tensor:
    """`[rows, channels]` -> `[count, rows, width]`."""
    count, width, _ = panels.shape
    return pad(x, (0, count * width - x.shape[1])).view(len(x), count, width).transpose(0, 1)


def from_panels(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.transpose(0, 1).flatten(1)[:, :size]


def diagonal_of(panels: torch.Tensor) -> torch.Tensor:
    return panels.diagonal(dim1=1, dim2=2)


def columns_of(panels: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """float32 panels for a range of the channels."""
    width = panels.shape[1]
    count, own = panel_shape(end - start, width)
    result = panels.new_zeros((count, own, own), dtype=torch.float32)
    diagonal_of(result).fill_(float(diagonal_of(panels).min()))
    edges = sorted({*range(start, end, own), *(edge for edge in range(0, end, width) if edge > start), end})
    for first, last in itertools.pairwise(edges):
        to = slice((first - start) % own, (first - start) % own + last - first)
        source = slice(first % width, first % width + last - first)
        result[(first - start) // own, to, to] = panels[first // width, source, source]
    return result


class PanelSums:
    """The blocks on the diagonal of `X^T X`. The whole of a wide layer's would outweigh its weights."""

    def __init__(self, size: int, widest: int, device: torch.device) -> None:
        count, width = panel_shape(size, widest)
        self.size = size
        self.sums = torch.zeros((count, width, width), dtype=torch.float32, device=device)
        self.tokens = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, x: torch.Tensor) -> None:
        self.tokens += len(x)
        x = x.bfloat16() if x.is_cuda else x.float()
        for total, part in zip(self.sums, in_panels(x, self.sums), strict=True):
            add_product(total, part.T, part)

    def damped(self, absolute: float, relative: float) -> torch.Tensor:
        """In the place of the sums: scaled to a mean diagonal of 1, and damped the more the fewer tokens there were."""
        tokens, diagonal = max(int(self.tokens), 1), diagonal_of(self.sums)
        self.sums.div_(diagonal.sum() / self.size)
        if not self.sums.sum().isfinite():
            self.sums.zero_()
        diagonal.mul_(1 + relative + self.sums.shape[1] / tokens).add_(absolute + 16 / tokens)
        return self.sums.mul_((_LARGEST / diagonal.max()).clamp_max(1))
