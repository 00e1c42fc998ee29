"""Between GPTQ's tensors and the kernels' items, which native/api.h describes. These are torch operations."""

import torch
from torch.nn.functional import pad

TILE, STRIP, CHUNK = 16, 64, 128

# An input's number in its chunk is cut into (vector, word, upper, t, second), and an output's into
# (tile, g, odd). Lane 4g + t reads a vector of four words at a time. Within a word, the fields rise
# by `odd`, then `upper` (at 4 bits; at 8 that picks the word), then `second`.
_CUTS = {4: (2, 4, 2, 4, 2), 8: (4, 2, 2, 4, 2)}
# Axes: 0 chunk, 1 vector, 2 word, 3 upper, 4 t, 5 second, 6 strip, 7 tile, 8 g, 9 odd.
_ORDERS = {4: (6, 0, 7, 1, 8, 4, 2, 5, 3, 9), 8: (6, 0, 7, 1, 8, 4, 2, 3, 5, 9)}
# For int8 products, `t` comes before `upper` in an input's number, so that a word holds four neighbours.
_INT8_AXES = (2, 4, 4, 2, 2), (6, 0, 7, 1, 8, 3, 2, 4, 5, 9)


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _stream_places(bits: int, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.arange(count, device=device) * bits
    return starts // 32, (starts % 32)[:, None]


def codes_of(qweight: torch.Tensor, bits: int, inputs: int) -> torch.Tensor:
    """Bit streams down the columns, as uint8 `[inputs, outputs]`."""
    words, shifts = _stream_places(bits, inputs, qweight.device)
    windows = qweight
    if 32 % bits:  # a code may reach into the next word
        windows = qweight.long() & 0xFFFFFFFF | qweight.long().roll(-1, 0) << 32
    return (windows[words] >> shifts.to(windows.dtype) & 2**bits - 1).to(torch.uint8)


def qweight_of(codes: torch.Tensor, bits: int) -> torch.Tensor:
    words, shifts = _stream_places(bits, len(codes), codes.device)
    count, placed = -(-len(codes) * bits // 32), codes.long() << shifts
    sums = placed.new_zeros((count + 1, codes.shape[1])).index_add_(0, words, placed)
    return (sums[:count] | sums.roll(1, 0)[:count] >> 32).to(torch.int32)


def arrange_codes(codes: torch.Tensor, bits: int, for_int8: bool = False) -> torch.Tensor:
    """uint8 `[inputs, outputs]` -> bytes `[strips, chunks, 4, 256 * bits]`."""
    codes = pad(codes, (0, -codes.shape[1] % STRIP, 0, -len(codes) % CHUNK))
    chunks, strips = len(codes) // CHUNK, codes.shape[1] // STRIP
    cuts, order = _INT8_AXES if for_int8 else (_CUTS[bits], _ORDERS[bits])
    fields = codes.reshape(chunks, *cuts, strips, 4, 8, 2).permute(order)
    return (fields[..., 0] | fields[..., 1] << 4 if bits == 4 else fields).reshape(strips, chunks, 4, -1)


def restore_codes(arranged: torch.Tensor, bits: int, for_int8: bool = False) -> torch.Tensor:
    strips, chunks = arranged.shape[:2]
    fields = torch.stack([arranged & 15, arranged >> 4], -1) if bits == 4 else arranged
    cuts, order = _INT8_AXES if for_int8 else (_CUTS[bits], _ORDERS[bits])
    sizes = chunks, *cuts, strips, 4, 8, 2
    fields = fields.reshape([sizes[axis] for axis in order]).permute([order.index(axis) for axis in range(10)])
    return fields.reshape(chunks * CHUNK, strips * STRIP)


def arrange_groups(values: torch.Tensor, groups: int) -> torch.Tensor:
    """16-bit `[chunks * groups, outputs]` -> bytes `[strips, chunks, 4, 32 * groups]`."""
    values = pad(values.view(torch.int16), (0, -values.shape[1] % STRIP))
    tiles = values.reshape(len(values) // groups, groups, -1, 4, TILE).permute(2, 0, 3, 1, 4)
    return tiles.flatten(3).contiguous().view(torch.uint8)


def restore_groups(arranged: torch.Tensor) -> torch.Tensor:
    """As int16."""
    return (
        arranged.contiguous().view(torch.int16).unflatten(3, (-1, TILE)).permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)
    )
