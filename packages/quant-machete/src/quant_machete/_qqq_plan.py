"""Chooses QQQ's kernels and tiles, as _plan.py does for the weight-only product."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from . import _plan
from ._devices import Gpu
from ._layout import CHUNK, TILE, rounded_up
from ._plan import MOST_STAGES, MOST_STREAMED_ROWS, Plan, count

# Microseconds for one chunk of a tile of (rows, outputs), and for one each of two tiles if two blocks fit on a
# multiprocessor: with one group, and with groups. Fitted on an H100 to Llama-8B's and Qwen3-1.7B's shapes.
_CHUNK_TIMES = {
    (32, 128): ((0.27, 0.47), (0.41, 0.64)),
    (64, 128): ((0.30, 0.49), (0.42, 0.67)),
    (128, 128): ((0.39,), (0.46,)),
    (128, 256): ((0.71,), (0.89,)),
    (256, 128): ((0.70,), (0.70,)),
}
_SPLIT_TIME = 0.27, 0.017  # once, and for each row of a tile
_STORE_TIME = 5e-5  # for each of a tile's sums
_OTHER_BYTES = 3072  # of a block's shared memory: its header, and what the driver keeps
ROUNDS_ITSELF = 4
"""The rows of a streaming plan whose kernel takes x in 16 bits."""


class Rounding(NamedTuple):
    """As native/api.h describes it."""

    threads: int
    held: int
    for_streaming: int


@functools.lru_cache(4096)
def rounding(rows: int, inputs: int, for_streaming: bool) -> Rounding:
    if rows <= 16:
        return Rounding(256, 1, for_streaming)
    return Rounding(min(rounded_up(count(inputs, 32), 32), 1024), 4, for_streaming)


def streaming(rows: int, inputs: int, outputs: int, is_narrow: bool, gpu: Gpu) -> Plan:
    """`is_narrow` is whether x has 16 bits. Only Hopper has the shared memory to round more than 14,336 values."""
    values, room = (rows + (rows == 3)) * rounded_up(inputs, CHUNK), 28672 if gpu.clusters else 14336
    height = ROUNDS_ITSELF if is_narrow and rows <= ROUNDS_ITSELF and values <= room else 8 if rows <= 8 else 16
    return Plan(height, 0, 1, min(gpu.multiprocessors, outputs // TILE), 0)


def tilings(rows: int, inputs: int, outputs: int, has_groups: int, gpu: Gpu) -> Iterator[tuple[float, Plan]]:
    """Each plan that is worth considering, with its expected time."""
    chunks, sms = count(inputs, CHUNK), gpu.multiprocessors
    for (height, width), both in _CHUNK_TIMES.items():
        times, tiles = both[has_groups], count(rows, height) * count(outputs, width)
        stage = height * CHUNK + width * (CHUNK // 2 + 2 * has_groups)
        for split, clusters in enumerate(gpu.clusters[:chunks], 1):
            each = count(tiles * split, sms)
            together = min(each, len(times))
            if split > 1 and (tiles > together * clusters or tiles * split > 1.7 * sms or height * width > 128 * 128):
                continue
            exchange = 4 * height * width + 512 * split if split > 1 else 2 * height * width * (height >= 128)
            stages = min(((228 << 10) // together - _OTHER_BYTES - exchange) // stage, MOST_STAGES)
            chunk_time = each // together * times[together - 1] + each % together * times[0]
            time = count(chunks, split) * chunk_time + each * height * width * _STORE_TIME
            time += (_SPLIT_TIME[0] + _SPLIT_TIME[1] * each * height) * (split > 1)
            yield time, Plan(height, width, split, min(tiles * split, together * sms), stages)


@functools.lru_cache(4096)
def plan(rows: int, inputs: int, outputs: int, has_groups: int, is_narrow: bool, gpu: Gpu) -> Plan | None:
    """None if the weight is best widened for torch's int8 product."""
    streamed = streaming(rows, inputs, outputs, is_narrow, gpu)
    if not (gpu.clusters and is_narrow):
        return streamed if rows <= MOST_STREAMED_ROWS else None
    # Unless it rounds x itself, the streaming kernel waits for x again for every four tiles.
    if streamed.rows == ROUNDS_ITSELF or (rows <= 8 and outputs <= 4 * TILE * gpu.multiprocessors):
        return streamed
    return min(tilings(rows, inputs, outputs, has_groups, gpu))[1]


@functools.lru_cache(4096)
def grouped(groups: int, rows: int, inputs: int, outputs: int, has_groups: int, gpu: Gpu) -> Plan:
    """For groups of rows that each have their own weight. A tile must lie inside one group."""
    options = tilings(groups * rows, inputs, outputs, has_groups, gpu)
    if fitting := [(time, own) for time, own in options if own.split == 1 and rows % own.rows == 0]:
        return min(fitting)[1]
    return _plan.shared_among(groups, rows, streaming(rows, inputs, outputs, True, gpu), gpu)
