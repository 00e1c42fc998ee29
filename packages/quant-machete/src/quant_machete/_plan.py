"""Chooses a kernel and its tiles, from a model of their times. It is a pure function of the sizes and the GPU."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ._devices import Gpu
from ._layout import CHUNK, TILE

# Microseconds that a multiprocessor takes for one chunk of a tile of (rows, outputs), and for one each of
# two tiles if two blocks fit on it. Fitted on an H100 to Llama-8B's and Qwen2.5-7B's shapes.
_CHUNK_TIMES = {(16, 128): (0.46, 0.75), (32, 128): (0.47, 0.76), (64, 128): (0.52, 0.91), (128, 128): (0.70,), (128, 256): (1.30,)}
_SPLIT_TIME = 3.9
_STORE_TIME = 1e-4  # for each of a tile's sums
_SHARED_BYTES = 225 << 10
_MOST_STAGES = 16
_MOST_STREAMED_ROWS = 64


class Plan(NamedTuple):
    rows: int
    outputs: int
    """0 for the streaming kernel."""
    split: int
    blocks: int
    stages: int


def _count(size: int, step: int) -> int:
    return -(-size // step)


def streaming(rows: int, outputs: int, gpu: Gpu) -> Plan:
    return Plan(2 if rows <= 2 else 8 if rows <= 8 else 16, 0, 1, min(gpu.multiprocessors, _count(outputs, TILE)), 0)


def tilings(rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Iterator[tuple[float, Plan]]:
    """Each plan that is worth considering, with its expected time."""
    chunks, sms = _count(inputs, CHUNK), gpu.multiprocessors
    for (height, width), times in _CHUNK_TIMES.items():
        tiles, stage = _count(rows, height) * _count(outputs, width), 2 * height * CHUNK + width // TILE * item_bytes
        for split, clusters in enumerate(gpu.clusters[:chunks], 1):
            each = _count(tiles * split, sms)
            # A block that has its multiprocessor to itself takes all the shared memory, so that it stays so.
            together = min(each, len(times))
            if split > 1 and (tiles > together * clusters or tiles * split > 1.6 * sms):
                continue
            chunk_time = each // together * times[together - 1] + each % together * times[0]
            time = _count(chunks, split) * chunk_time + each * height * width * _STORE_TIME
            stages = min((_SHARED_BYTES // together - 2048) // stage, _MOST_STAGES)
            yield time + _SPLIT_TIME * (split > 1), Plan(height, width, split, min(tiles * split, together * sms), stages)


@functools.lru_cache(4096)
def plan(rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Plan | None:
    """None if the weight is best expanded for a plain product."""
    if not gpu.clusters:
        return streaming(rows, outputs, gpu) if rows <= _MOST_STREAMED_ROWS else None
    # From 9 rows, reading x again for each pass costs more than wgmma, unless that needs a split to fill the GPU.
    if rows <= 8 or (rows <= 16 and outputs < 96 * gpu.multiprocessors):
        return streaming(rows, outputs, gpu)
    return min(tilings(rows, inputs, outputs, item_bytes, gpu))[1]
