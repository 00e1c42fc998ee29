"""Between states or signs and their stored bits. These are torch operations, on any device."""

import torch

from ._format import half_bits_of, require_blocks, require_dtype, require_last_dimension, trellis_half_bits


def _ends(half_bits: int, device: torch.device) -> torch.Tensor:
    """Where each of the 256 positions ends in the ring, preceded by 0."""
    return torch.arange(257, dtype=torch.int32, device=device) * half_bits // 2


def pack_trellis(states: torch.Tensor, bits: float) -> torch.Tensor:
    """int16 states `[..., 256]` in ring order -> int16 `[..., 16 * bits]`.

    Only each state's new bits are kept; whether the states form a ring is not checked.
    """
    half_bits = half_bits_of(bits)
    require_dtype("states", states, torch.int16)
    require_last_dimension("states", states, 256)
    ends = _ends(half_bits, states.device)
    count, last = 8 * half_bits, ends[1:]
    # Shifted to their place in the 16-bit word where they end; the rest spills into the one before.
    placed = (states.int() & ((1 << ends.diff()) - 1)) << (-last % 16)
    word = (last - 1) // 16
    packed = placed.new_zeros((*states.shape[:-1], count))
    # The ring runs through little-endian 32-bit words from the top, so 16-bit neighbours swap.
    packed.index_add_(-1, word ^ 1, placed & 0xFFFF)
    packed.index_add_(-1, ((word - 1) % count) ^ 1, placed >> 16)
    return packed.to(torch.int16)


def unpack_trellis(trellis: torch.Tensor) -> torch.Tensor:
    """int16 `[..., 16 * bits]` -> the full int16 states `[..., 256]` in ring order."""
    last = _ends(trellis_half_bits(trellis), trellis.device)[1:]
    word = (last - 1) // 16
    low = trellis.index_select(-1, word ^ 1).int() & 0xFFFF
    high = trellis.index_select(-1, ((word - 1) % trellis.shape[-1]) ^ 1).int() << 16
    return ((high | low) >> (-last % 16)).to(torch.int16)


def pack_signs(values: torch.Tensor) -> torch.Tensor:
    """Floats `[..., 16 * m]` -> int16 `[..., m]` of sign bits, first value lowest. -0.0 is negative."""
    require_dtype("values", values, torch.float16, torch.bfloat16, torch.float32)
    require_blocks("values", values, 16)
    signs = torch.signbit(values).unflatten(-1, (values.shape[-1] // 16, 16)).int()
    return (signs << torch.arange(16, dtype=torch.int32, device=values.device)).sum(-1).to(torch.int16)
