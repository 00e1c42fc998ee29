"""Small integers in 32-bit words, along the first axis. Value `i` has bits `[i * b, (i + 1) * b)` of the stream."""

import torch
from torch.nn.functional import pad

_PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}


def word_count(values: int, bits: int, width: int = 32) -> int:
    return -(-values * bits // width)


def _in_runs(rows: torch.Tensor, length: int) -> torch.Tensor:
    """`[n, m]` -> `[runs, length, m]`, filled up with zeros."""
    return (pad(rows, (0, 0, 0, -len(rows) % length)) if len(rows) % length else rows).unflatten(0, (-1, length))


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """int32 `[words, m]` -> int32 `[count, m]`."""
    if 32 % bits == 0:
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
        return (words[:, None] >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(0, 1)[:count]
    runs = _in_runs(words, bits).long() & 0xFFFFFFFF
    windows = runs | runs.roll(-1, 1) << 32
    starts = torch.arange(0, 32 * bits, bits, device=words.device)
    return (windows[:, starts // 32] >> (starts % 32)[:, None] & 2**bits - 1).int().flatten(0, 1)[:count]


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `unpack`."""
    length = 32 // bits if 32 % bits == 0 else 32
    runs = _in_runs(values, length)
    words = runs.new_zeros((len(runs), length * bits // 32, runs.shape[2]), dtype=torch.int32)
    for number in range(length):
        value, (word, shift) = runs[:, number].int(), divmod(number * bits, 32)
        words[:, word] |= value << shift
        if shift + bits > 32:
            words[:, word + 1] |= value >> 32 - shift
    return words.flatten(0, 1)[: word_count(len(values), bits)]


def from_planes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each run of 32 values is stored as planes of their bits, lowest first. Returns the plain stream."""
    if bits not in _PLANES:
        return words
    count, values, low = len(words) // bits * 32, [], 0
    for plane in _in_runs(words, bits).split(list(_PLANES[bits]), 1):
        values.append(unpack(plane.flatten(0, 1), plane.shape[1], count) << low)
        low += plane.shape[1]
    return pack(sum(values[1:], values[0]), bits)


def to_planes(words: torch.Tensor, bits: int) -> torch.Tensor:
    if bits not in _PLANES:
        return words
    values, planes = unpack(words, bits, len(words) // bits * 32), []
    for width in _PLANES[bits]:
        planes.append(_in_runs(pack(values & 2**width - 1, width), width))
        values = values >> width
    return torch.cat(planes, 1).flatten(0, 1)


def recut(words: torch.Tensor, dtype: torch.dtype, count: int) -> torch.Tensor:
    """The same stream as `count` words of another width."""
    if words.dtype == dtype:
        return words
    stream = words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return pad(stream, (0, count * dtype.itemsize - stream.shape[1])).view(dtype).T.contiguous()
