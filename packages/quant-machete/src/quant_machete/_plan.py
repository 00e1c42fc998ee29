"""Chooses a kernel and its tiles, from a model of their times. It is a pure function of the sizes and the GPU."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ._devices import Gpu
from ._layout import CHUNK, TILE

# Microseconds that a multiprocessor takes for one chunk of a tile of (rows, outputs), and for one each of
# two tiles if two blocks fit on it. Fitted on an H100 to Llama-8B's and Qwen2.5-7B's shapes.
_CHUNK_TIMES = {
    (16, 128): (0.46, 0.75),
    (32, 128): (0.47, 0.76),
    (64, 128): (0.52, 0.91),
    (128, 128): (0.70,),
    (128, 256): (1.30,),
}
_SPLIT_TIME = 1.5
_STORE_TIME = 1e-4  # for each of a tile's sums
_SHARED_BYTES = 225 << 10
MOST_STAGES = 16
MOST_STREAMED_ROWS = 64


class Plan(NamedTuple):
    rows: int
    outputs: int
    """0 for the streaming kernel."""
    split: int
    blocks: int
    stages: int
    """For the streaming kernel, 1 if a block is to have its multiprocessor to itself."""


def count(size: int, step: int) -> int:
    return -(-size // step)


def streaming(rows: int, outputs: int, gpu: Gpu) -> Plan:
    return Plan(2 if rows <= 2 else 8 if rows <= 8 else 16, 0, 1, min(gpu.multiprocessors, count(outputs, TILE)), 0)


def _streaming_time(inputs: int, outputs: int, gpu: Gpu) -> float:
    """For 9 to 16 rows, on the tilings' scale. Eight warps take turns at the chunks, and read x per three tiles."""
    tiles = count(outputs, TILE * gpu.multiprocessors)
    return 0.8 + count(inputs, 8 * CHUNK) * (0.58 * count(tiles, 3) + 0.33 * tiles)


class Gathering(NamedTuple):
    """As native/api.h describes it."""

    threads: int
    down: int


def gathering(plan: Plan, rows: int, inputs: int, aligned: bool) -> Gathering:
    """For the kernel that brings x into order first. Only the plain one fits beside 16 streamed rows."""
    if aligned and 2 * inputs <= 96 << 10 and (plan.outputs or plan.rows < 16):
        return Gathering(128 if rows <= 128 else 256 if inputs <= 4096 else 1024, min(rows, 1024))
    return Gathering(0, min(rows, 1024))


def gathers_itself(plan: Plan, rows: int, inputs: int, gpu: Gpu) -> bool:
    """Whether the kernel has room for all of x, to read it in activation order."""
    return rows <= plan.rows == 2 and 2 * rows * inputs <= (32 << 10 if gpu.clusters else 20 << 10)


def tilings(rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Iterator[tuple[float, Plan]]:
    """Each plan that is worth considering, with its expected time."""
    chunks, sms = count(inputs, CHUNK), gpu.multiprocessors
    for (height, width), times in _CHUNK_TIMES.items():
        tiles, stage = count(rows, height) * count(outputs, width), 2 * height * CHUNK + width // TILE * item_bytes
        for split, clusters in enumerate(gpu.clusters[:chunks], 1):
            each = count(tiles * split, sms)
            # A block that has its multiprocessor to itself takes all the shared memory, so that it stays so.
            together = min(each, len(times))
            inbox = (4 * height * width + 512 * split) * (split > 1)
            stages = min((_SHARED_BYTES // together - 2048 - inbox) // stage, MOST_STAGES)
            if split > 1 and (tiles > together * clusters or tiles * split > 1.7 * sms or width > 128 or stages < 3):
                continue
            chunk_time = each // together * times[together - 1] + each % together * times[0]
            time = count(chunks, split) * chunk_time + each * height * width * _STORE_TIME
            yield (
                time + _SPLIT_TIME * (split > 1),
                Plan(height, width, split, min(tiles * split, together * sms), stages),
            )


@functools.lru_cache(4096)
def plan(rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Plan | None:
    """None if the weight is best expanded for a plain product."""
    if not gpu.clusters:
        return streaming(rows, outputs, gpu) if rows <= MOST_STREAMED_ROWS else None
    if rows <= 8:
        return streaming(rows, outputs, gpu)
    time, best = min(tilings(rows, inputs, outputs, item_bytes, gpu))
    return streaming(rows, outputs, gpu) if rows <= 16 and _streaming_time(inputs, outputs, gpu) < time else best


@functools.lru_cache(4096)
def behind_rotation(rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Plan | None:
    """While a rotation holds some multiprocessors, others would take two blocks each, and end last."""
    usual = plan(rows, inputs, outputs, item_bytes, gpu)
    return usual._replace(stages=1) if usual and gpu.clusters and rows <= 2 else usual


@functools.lru_cache(4096)
def grouped(groups: int, rows: int, inputs: int, outputs: int, item_bytes: int, gpu: Gpu) -> Plan:
    """For groups of rows that each have their own weight. A tile must lie inside one group."""
    fitting = [
        (time, own)
        for time, own in tilings(groups * rows, inputs, outputs, item_bytes, gpu)
        if own.split == 1 and rows % own.rows == 0
    ]
    return min(fitting)[1] if fitting else shared_among(groups, rows, streaming(rows, outputs, gpu), gpu)


def shared_among(groups: int, rows: int, whole: Plan, gpu: Gpu) -> Plan:
    """A streaming plan for each of the groups, whose blocks all run at once."""
    return whole._replace(
        blocks=max(1, min(whole.blocks, 2 * gpu.multiprocessors // (groups * count(rows, whole.rows))))
    )
