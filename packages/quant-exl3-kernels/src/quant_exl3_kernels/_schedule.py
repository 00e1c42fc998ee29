"""How a product is divided up. Pure functions of its sizes."""

import functools

from ._format import BLOCK

GPU_FUSED_ROWS = 256
"""With more rows, decoding the matrix once and calling the dense GEMM is faster."""

PORTABLE_FUSED_ROWS = 64
"""The same for a CPU without AVX2. With it, the fused product is used for any number of rows."""

_STAGE_DEPTH = 64
_CHUNK_ROWS = 64


@functools.lru_cache(maxsize=4096)
def depth_splits(rows: int, k: int, n: int, multiprocessors: int) -> int:
    """How many thread blocks share the depth of each 128 output columns.

    Costs are in pipeline stages. A multiprocessor needs several blocks to hide latency, the
    busiest one sets the time, and every split adds partial sums to write and read again.
    """
    stages = k // _STAGE_DEPTH
    blocks = n // BLOCK * -(-rows // _CHUNK_ROWS)
    chunk = min(rows, _CHUNK_ROWS)

    def cost(splits: int) -> float:
        busiest = -(-blocks * splits // multiprocessors)
        per_block = -(-stages // splits) + 0.3 + chunk / 32
        return (busiest + 0.7) * per_block + (0.4 if rows <= 16 else 0.1) * splits

    return min(range(1, min(stages, 32) + 1), key=cost)
