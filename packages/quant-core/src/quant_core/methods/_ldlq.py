"""Error feedback among tiles: block LDLQ from QuIP# (Tseng et al., 2024), and along both sides from YAQA (2025)."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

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


def growths(feedbacks: torch.Tensor, sides: torch.Tensor | None) -> list[float]:
    """For each matrix, the variance that feedback adds to a weight, as a multiple of a tile's error."""
    total = torch.stack([feedback.square().sum() for feedback in feedbacks]) / feedbacks.shape[1]
    if sides is not None:
        total = (1 + total) * (1 + sides.square().sum(3).mean((1, 2))) - 1
    return total.tolist()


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


def quantize_diagonals(
    matrices: torch.Tensor, feedbacks: torch.Tensor, sides: torch.Tensor, search: Search
) -> torch.Tensor:
    """As `quantize_bands`, with feedback `sides [count, panels, width, width]` along the columns of each panel too.

    A tile's target is that of `W + (I + L)^T E (I + M)`, with `E` zero on unfinished tiles. So the tiles of one
    anti-diagonal are independent. Tile columns are held in reverse, which makes an anti-diagonal two slices.
    """
    (count, rows, columns), (_, panels, width, _) = matrices.shape, sides.shape
    bands, across = rows // TILE, width // TILE
    tiles = pad(matrices, (0, panels * width - columns)).view(count, bands, TILE, panels, across, TILE)
    tiles = tiles.permute(1, 4, 0, 2, 3, 5).flip(1)
    feedbacks.diagonal(dim1=1, dim2=2).fill_(1)
    sides.diagonal(dim1=2, dim2=3).fill_(1)
    left = feedbacks.view(count, rows, bands, TILE).permute(2, 0, 3, 1).contiguous()
    right = sides.view(count, panels, across, TILE, across, TILE).flip(2, 4).permute(2, 0, 1, 3, 4, 5)
    right = right.flatten(-2).contiguous()
    carried = matrices.new_zeros((across, count, bands, TILE, panels, TILE))  # E (I + M)
    states = matrices.new_empty((bands, across, count, panels, 256), dtype=torch.int16)
    for offset in range(1 - bands, across):
        own = tiles.diagonal(offset).movedim(-1, 0)
        down = slice(max(-offset, 0), max(-offset, 0) + len(own))
        along = slice(max(offset, 0), max(offset, 0) + len(own))
        pull = left[down, ..., down.start * TILE :] @ carried[along, :, down.start :].flatten(4).flatten(2, 3)
        values, found = search(to_tiles((own + pull.view(own.shape)).flatten(3).flatten(0, 2)).flatten(0, 1))
        states.diagonal(offset).movedim(-1, 0).copy_(found.view(len(own), count, panels, 256))
        quantized = from_tiles(values.view(-1, panels, 256)).view(own.shape)
        pushed = (own - quantized).transpose(2, 3) @ right[along, ..., along.start * TILE :]
        carried[along.start :, :, down] += pushed.unflatten(-1, (-1, TILE)).permute(4, 1, 0, 3, 2, 5)
        own.copy_(quantized)
    del carried
    matrices.copy_(tiles.flip(1).permute(2, 0, 3, 4, 1, 5).reshape(count, rows, -1)[..., :columns])
    return states.flip(1).permute(2, 0, 3, 1, 4).flatten(2, 3)[:, :, : columns // TILE]
