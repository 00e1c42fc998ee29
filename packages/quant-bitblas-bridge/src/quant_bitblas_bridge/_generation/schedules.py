"""The parameters of BitBLAS's two kernel templates, and which of them to try for an operator."""

import functools
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from .._config import Config

ROWS = (1, 4, 16, 64, 256, 1024)
"""The default buckets."""
TUNED = Path(__file__).with_name("tuned.json")
_MOST_SHARED_BYTES = 99 << 10  # what every GPU from sm_80 on allows
_MOST_VECTOR_ROWS = 8
# By the most rows, what won for some shape in a sweep of 170 tilings on an H100.
_USUAL_TILES: dict[float, list[tuple[int, ...]]] = {
    16: [
        (2, 1, 16, 16, 256, 2),
        (1, 2, 16, 16, 128, 3),
        (2, 1, 16, 16, 512, 2),
        (2, 2, 16, 16, 256, 3),
        (1, 4, 16, 16, 256, 2),
        (4, 1, 16, 16, 128, 3),
    ],
    64: [
        (4, 1, 16, 16, 128, 3),
        (2, 4, 32, 16, 128, 2),
        (2, 2, 16, 16, 256, 3),
        (2, 1, 16, 16, 256, 2),
        (2, 2, 32, 16, 128, 2),
        (4, 2, 16, 16, 256, 2),
    ],
    256: [
        (2, 2, 32, 16, 128, 2),
        (4, 2, 64, 32, 64, 2),
        (2, 4, 32, 16, 128, 2),
        (4, 1, 16, 16, 128, 3),
        (2, 2, 64, 64, 64, 2),
        (4, 2, 32, 32, 64, 2),
    ],
    math.inf: [
        (4, 2, 64, 32, 64, 2),
        (2, 2, 64, 64, 64, 2),
        (2, 2, 32, 16, 128, 2),
        (2, 4, 32, 16, 128, 2),
        (2, 4, 64, 32, 64, 2),
        (2, 2, 64, 32, 64, 3),
    ],
}


def _codes_per_thread(config: Config) -> int:
    return 16 if config.A_dtype == "int8" else 8


class Vector(NamedTuple):
    """A block takes one row, and each of its outputs is summed by `reduce_thread` threads."""

    n_partition: int
    reduce_thread: int

    @property
    def block_rows(self) -> int:
        return 1

    def fits(self, config: Config) -> bool:
        step = self.reduce_thread * _codes_per_thread(config)
        return config.in_features % step == 0 == config.out_features % self.n_partition


class Tiles(NamedTuple):
    """A block expands a tile of weights into shared memory, for tensor cores. K is never split among blocks."""

    block_row_warps: int
    block_col_warps: int
    warp_row_tiles: int
    warp_col_tiles: int
    chunk: int
    num_stages: int

    @property
    def block_rows(self) -> int:
        return self.block_row_warps * self.warp_row_tiles

    @property
    def block_columns(self) -> int:
        return self.block_col_warps * self.warp_col_tiles

    def fits(self, config: Config) -> bool:
        columns, size = self.block_columns, getattr(torch, config.A_dtype).itemsize
        step = 32 * self.block_row_warps * self.block_col_warps * _codes_per_thread(config)
        stage = self.chunk * (self.block_rows * size + columns * config.bits // 8)
        shared = max(self.num_stages, 1) * stage + columns * self.chunk * size
        shared += config.bias * self.block_rows * columns * config.output_type.itemsize
        return (
            config.in_features % self.chunk == config.out_features % columns == columns * self.chunk % step == 0
            and self.chunk * size >= 64
            and (self.chunk, size) != (128, 1)  # BitBLAS's swizzle of such rows runs past the tile
            and config.in_features > self.chunk * self.num_stages
            and shared <= _MOST_SHARED_BYTES
        )


Schedule = Vector | Tiles


def text(schedule: Schedule) -> str:
    return " ".join(map(str, schedule))


def parse(numbers: str) -> Schedule:
    values = [int(number) for number in numbers.split()]
    return Vector(*values) if len(values) == len(Vector._fields) else Tiles(*values)


@functools.cache
def tuned() -> dict[Config, dict[int, Schedule]]:
    table = json.loads(TUNED.read_text())["operators"]
    return {
        Config.from_name(name): {int(rows): parse(numbers) for rows, numbers in buckets.items()}
        for name, buckets in table.items()
    }


def _distance(a: Config, b: Config) -> float:
    shape = abs(math.log2(a.in_features / b.in_features)) + abs(math.log2(a.out_features / b.out_features))
    kind = 8 * ((a.A_dtype == "int8") != (b.A_dtype == "int8")) + abs(math.log2(a.bits / b.bits))
    return shape + kind + 0.1 * (a.A_dtype != b.A_dtype) + 0.01 * (a != b)


def _vectors(config: Config) -> list[Schedule]:
    usual = [(2, 128), (1, 64), (1, 256), (1, 128), (4, 32), (4, 64), (2, 256), (4, 128), (8, 32), (2, 32), (16, 32)]
    for_odd_sizes = [(min(128 // threads, 16), threads) for threads in (16, 8, 4, 2, 1)]
    return [own for sizes in usual + for_odd_sizes if (own := Vector(*sizes)).fits(config)]


def _tiles(config: Config, rows: int) -> list[Schedule]:
    usual = next(tiles for most, tiles in _USUAL_TILES.items() if rows <= most)
    if config.A_dtype == "int8":  # whose steps may be twice as deep
        usual = [(*own[:4], chunk, own[5]) for own in usual for chunk in (2 * own[4], own[4])]
    narrow = [(1, 2, 16, 16), (1, 1, 16, 16)] if rows <= 16 else [(2, 2, 32, 16), (2, 1, 32, 16), (1, 1, 64, 16)]
    for_odd_sizes = [(*own, chunk, stages) for own in narrow for chunk in (128, 64, 32) for stages in (2, 0)]
    return [own for sizes in usual + for_odd_sizes if (own := Tiles(*sizes)).fits(config)]


def candidates(config: Config, rows: int) -> list[Schedule]:
    """Those that fit, the most promising first: the winners for the most similar tuned operators, and then the rest."""
    similar = sorted(tuned().items(), key=lambda entry: _distance(entry[0], config))
    winners = [buckets[min((own for own in buckets if own >= rows), default=max(buckets))] for _, buckets in similar]
    vectors, tiles = _vectors(config), _tiles(config, rows)
    others = tiles or vectors
    if rows <= _MOST_VECTOR_ROWS:
        others = (
            vectors if rows == 1 else [own for pair in itertools.zip_longest(vectors, tiles) for own in pair if own]
        )
    return [schedule for schedule in dict.fromkeys(winners + others) if schedule.fits(config)]
