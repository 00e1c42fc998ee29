"""Error feedback in bands of 16 rows: block LDLQ, from QuIP# (Tseng et al., 2024)."""

from collections.abc import Callable

import torch

from ..formats._trellis import BLOCK, TILE, from_tiles, to_tiles

Search = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def feedback_matrix(hessian: torch.Tensor) -> torch.Tensor | None:
    """`L - I` for `hessian = L D L^T` in 16 x 16 blocks, or None if it does not factor."""
    factor, failed = torch.linalg.cholesky_ex(hessian)
    size = len(hessian)
    columns = factor.reshape(size, -1, TILE).transpose(0, 1)
    diagonal = factor.reshape(-1, TILE, size // TILE, TILE).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    unit = torch.linalg.solve_triangular(diagonal, columns, upper=False, left=False)
    del factor, columns, diagonal
    band = torch.arange(size, device=hessian.device) // TILE
    feedback: torch.Tensor = unit.transpose(0, 1).reshape(size, size).masked_fill_(band[:, None] <= band, 0)
    return feedback if (failed == 0) & feedback.sum().isfinite() else None


def _add_products(totals: torch.Tensor, lefts: torch.Tensor, rights: torch.Tensor) -> torch.Tensor:
    if len(totals) == 1:  # a batched product may round differently
        return torch.addmm(totals[0], lefts[0], rights[0])[None]
    return torch.baddbmm(totals, lefts, rights)


def quantize_bands(matrices: torch.Tensor, feedbacks: torch.Tensor, search: Search) -> torch.Tensor:
    """Quantizes `[count, k, n]` in place, from the last band up. Returns the states `[count, k / 16, n / 16, 256]`."""
    count, rows, columns = matrices.shape
    errors = torch.empty_like(matrices)
    states = matrices.new_empty((count, rows // TILE, columns // TILE, 256), dtype=torch.int16)
    for end in range(rows, 0, -BLOCK):
        start = end - BLOCK
        targets = _add_products(matrices[:, start:end], feedbacks[:, end:, start:end].mT, errors[:, end:])
        for top in range(end - TILE, start - 1, -TILE):
            band, below = slice(top, top + TILE), slice(top + TILE, end)
            target = targets[:, top - start : top - start + TILE]
            target = _add_products(target, feedbacks[:, below, band].mT, errors[:, below])
            values, found = search(to_tiles(target.flatten(0, 1)).flatten(0, 1))
            states[:, top // TILE] = found.view(count, -1, 256)
            quantized = from_tiles(values.view(count, -1, 256)).view(count, TILE, columns)
            torch.sub(matrices[:, band], quantized, out=errors[:, band])
    matrices.sub_(errors)
    return states
