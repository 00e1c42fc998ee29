"""Error feedback in bands of 16 rows: block LDLQ, from QuIP# (Tseng et al., 2024)."""

from collections.abc import Callable

import torch

from ..formats._trellis import BLOCK, TILE, from_tiles, to_tiles

Search = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def feedback_matrix(hessian: torch.Tensor) -> torch.Tensor | None:
    """`L - I` for `hessian = L D L^T` in 16 x 16 blocks, or None if it does not factor."""
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        return None
    size = len(hessian)
    columns = factor.reshape(size, -1, TILE).transpose(0, 1)
    diagonal = factor.reshape(-1, TILE, size // TILE, TILE).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    unit = torch.linalg.solve_triangular(diagonal, columns, upper=False, left=False)
    del factor, columns, diagonal
    band = torch.arange(size, device=hessian.device) // TILE
    feedback: torch.Tensor = unit.transpose(0, 1).reshape(size, size).masked_fill_(band[:, None] <= band, 0)
    return feedback if feedback.sum().isfinite() else None


def quantize_bands(matrix: torch.Tensor, feedback: torch.Tensor, search: Search) -> tuple[torch.Tensor, torch.Tensor]:
    """The quantized matrix and its states `[k / 16, n / 16, 256]`. Bands go from last to first."""
    rows, columns = matrix.shape
    errors = torch.empty_like(matrix)
    states = matrix.new_empty((rows // TILE, columns // TILE, 256), dtype=torch.int16)
    for end in range(rows, 0, -BLOCK):
        start = end - BLOCK
        targets = torch.addmm(matrix[start:end], feedback[end:, start:end].T, errors[end:])
        for top in range(end - TILE, start - 1, -TILE):
            band, below = slice(top, top + TILE), slice(top + TILE, end)
            target = torch.addmm(targets[top - start : top - start + TILE], feedback[below, band].T, errors[below])
            values, states[top // TILE] = search(to_tiles(target)[0])
            errors[band] = matrix[band] - from_tiles(values[None])
    return matrix - errors, states
