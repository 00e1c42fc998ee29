"""EXL3's tiles, codebooks and rotation in plain torch. Every kernel is tested against this.

The format is exllamav3's, a variant of QTIP (Tseng et al., 2024). docs/exl3.md describes it.
"""

import math
from typing import Literal

import torch

Codebook = Literal["3inst", "mcg", "mul1"]
RATES: tuple[float, ...] = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
MULTIPLIERS: dict[Codebook, int] = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
TILE = 16
BLOCK = 128


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _codebook(codebook: Codebook) -> torch.Tensor:
    hashes = torch.arange(1 << 16, device="cpu") * MULTIPLIERS[codebook] + (64248484 if codebook == "3inst" else 0)
    if codebook == "mul1":
        total = hashes.to(torch.int32).view(torch.uint8).view(-1, 4).sum(1)
        return ((1024 + total).float() * (887 / 131072) - 1329 / 128).half().float()
    halves = (hashes & 0x8FFF8FFF ^ 0x3B603B60).to(torch.int32).view(torch.float16)
    return halves.view(-1, 2).float().sum(1).half().float()


def _sylvester() -> torch.Tensor:
    index = torch.arange(BLOCK, device="cpu")
    common = index[:, None] & index
    parity = torch.stack([common >> bit for bit in range(7)]).sum(0) & 1
    return (1 - 2 * parity).float() / math.sqrt(BLOCK)


# Built at import, so that neither inference mode nor a compiler's trace ever owns them.
# They never change, so a copy to a GPU need not wait for the work queued there.
_VALUES = {codebook: _codebook(codebook) for codebook in MULTIPLIERS}
_HADAMARD = _sylvester()


def codebook_values(codebook: Codebook, device: torch.device) -> torch.Tensor:
    """The float16 value of each of the 65536 states, as float32."""
    return _VALUES[codebook].to(device, non_blocking=True)


def rotate(x: torch.Tensor) -> torch.Tensor:
    """The orthonormal Hadamard transform of each 128 columns. It is its own inverse."""
    return (x.reshape(-1, BLOCK) @ _HADAMARD.to(x, non_blocking=True)).view(x.shape)


def rotate_both(matrix: torch.Tensor) -> torch.Tensor:
    rows, columns = matrix.shape
    return (_HADAMARD.to(matrix, non_blocking=True) @ rotate(matrix).view(-1, BLOCK, columns)).view(rows, columns)


def to_tiles(matrix: torch.Tensor) -> torch.Tensor:
    """`[k, n]` -> `[k / 16, n / 16, 256]` in ring order.

    With a position's binary digits i7..i0, its row is (i1 i4 i3 i0) and its column (i2 i7 i6 i5).
    """
    bands, across = matrix.shape[0] // TILE, matrix.shape[1] // TILE
    return matrix.reshape(bands, 2, 4, 2, across, 2, 8).permute(0, 4, 6, 2, 5, 1, 3).reshape(bands, across, 256)


def from_tiles(tiles: torch.Tensor) -> torch.Tensor:
    bands, across, _ = tiles.shape
    return tiles.view(bands, across, 8, 4, 2, 2, 2).permute(0, 5, 3, 6, 1, 4, 2).reshape(bands * TILE, across * TILE)


def position_ends(bits: float, device: torch.device) -> torch.Tensor:
    """The ring bit at which each position's state ends."""
    return torch.arange(1, 257, dtype=torch.int32, device=device) * int(2 * bits) // 2


def unpack(trellis: torch.Tensor) -> torch.Tensor:
    """int16 `[..., 16 * bits]` -> int32 states `[..., 256]`."""
    count = trellis.shape[-1]
    ring = trellis.unflatten(-1, (count // 2, 2)).flip(-1).flatten(-2).int() & 0xFFFF
    windows = ring.roll(1, -1) << 16 | ring
    ends = position_ends(count / TILE, trellis.device)
    return windows.gather(-1, ((ends - 1) // 16).long().expand(*trellis.shape[:-1], 256)) >> (-ends % 16) & 0xFFFF


def pack(states: torch.Tensor, bits: float) -> torch.Tensor:
    """The inverse of `unpack`. Each byte of the ring lies within the first state that reaches its end."""
    ends = position_ends(bits, states.device)
    byte_ends = torch.arange(8, int(256 * bits) + 1, 8, dtype=torch.int32, device=states.device)
    holder = torch.searchsorted(ends, byte_ends)
    ring = (states[..., holder] >> (ends[holder] - byte_ends).to(states.dtype) & 0xFF).to(torch.uint8)
    return ring.unflatten(-1, (-1, 4)).flip(-1).flatten(-2).contiguous().view(torch.int16)


def decode(trellis: torch.Tensor, codebook: Codebook) -> torch.Tensor:
    """The matrix of tile values as float32 `[k, n]`, still rotated and unscaled."""
    states = from_tiles(unpack(trellis))
    return codebook_values(codebook, trellis.device).index_select(0, states.flatten()).view(states.shape)
