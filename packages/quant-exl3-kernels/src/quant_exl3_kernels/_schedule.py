"""Which kernel runs a product, and how it is divided up. Pure functions of its sizes."""

import functools
from typing import NamedTuple

from ._format import BLOCK

PORTABLE_FUSED_ROWS = 64
"""On a CPU without AVX2, decoding the matrix once and calling the dense GEMM is faster for more rows."""

STREAM, CHAIN, TILED = range(3)
Plan = tuple[int, int, int, int, int]
"""A kernel, and its numbers as native/cuda/api.h lists them."""

_STREAMED_ROWS = 4
_CHAINED_ROWS = 256
_TILED_ROWS = 1536  # with more, decoding the matrix once is worth its trip through memory
# For a tile of so many rows, an H100's microseconds for 128 inputs, and for adding another block's sums.
_TIMES = {16: (0.55, 1.0), 64: (0.69, 2.4), 128: (1.0, 3.0), 256: (1.65, 4.5)}
_MOST_SHARERS = 8  # of one tile


class Gpu(NamedTuple):
    multiprocessors: int
    is_hopper: bool


def _count(size: int, step: int) -> int:
    return -(-size // step)


@functools.lru_cache(maxsize=4096)
def plan(rows: int, k: int, n: int, gpu: Gpu, groups: int | None = None) -> Plan | None:
    """For so many rows in each group. None if the matrix is best decoded for a dense product."""
    chunks, columns = k // BLOCK, n // BLOCK * (groups or 1)
    if rows <= _STREAMED_ROWS or (groups and not gpu.is_hopper):
        return streaming(columns * _count(rows, _STREAMED_ROWS), chunks, gpu)
    if gpu.is_hopper and (groups or rows <= _TILED_ROWS):
        return min(tiling(height, columns * _count(rows, height), chunks, gpu.multiprocessors) for height in _TIMES)[1]
    return chain(rows, chunks, columns, gpu.multiprocessors) if rows <= _CHAINED_ROWS else None


def streaming(tiles: int, chunks: int, gpu: Gpu) -> Plan:
    """Costs are in chunks of the busiest quarter of a multiprocessor."""

    def cost(splits: int) -> float:
        return _count(tiles * splits, gpu.multiprocessors) * (_count(chunks, 4 * splits) + 0.45) + 0.15 * splits

    splits = min(range(1, min(chunks, 16) + 1), key=cost)
    is_alone = gpu.is_hopper and tiles * splits <= gpu.multiprocessors
    return STREAM, splits, min(_count(chunks, splits), 16 if is_alone else 8), 0, 0


def tiling(height: int, tiles: int, chunks: int, multiprocessors: int) -> tuple[float, Plan]:
    """The expected time and the plan. The tiles of the last round are shared out if that pays for adding up."""
    (pace, adding), leaving = _TIMES[height], 0.3 + height / 128
    rounds, rest = divmod(tiles, multiprocessors)
    options = [(_count(tiles, multiprocessors) * (chunks * pace + leaving), tiles, 1)]
    for each in range(2, min(chunks, _MOST_SHARERS) + 1) if rest else ():
        sharers = min(rest * each, multiprocessors)
        mail = adding * (sharers / rest - 1) + (1.0 + leaving) * (sharers % rest > 0)
        last = _count(rest * chunks, sharers) * pace + mail + leaving
        options.append((rounds * (chunks * pace + leaving) + last, tiles - rest, sharers))
    time, whole, sharers = min(options)
    return time, (TILED, height, min(max(whole, sharers), multiprocessors), whole, sharers)


def chain(rows: int, chunks: int, columns: int, multiprocessors: int) -> Plan:
    """Costs are in pipeline stages, of 64 inputs and up to 64 rows.

    A multiprocessor needs several blocks to hide latency, the busiest one sets the time, and every
    split adds partial sums to write and read again.
    """
    stages, blocks = 2 * chunks, columns * _count(rows, 64)

    def cost(splits: int) -> float:
        per_block = _count(stages, splits) + 0.3 + min(rows, 64) / 32
        return (_count(blocks * splits, multiprocessors) + 0.7) * per_block + (0.4 if rows <= 16 else 0.1) * splits

    return CHAIN, min(range(1, min(stages, 32) + 1), key=cost), 0, 0, 0
