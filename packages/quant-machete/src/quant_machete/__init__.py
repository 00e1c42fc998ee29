"""Matmul with 4- and 8-bit integer weights on NVIDIA GPUs. Only the names in `__all__` are public."""

from ._bundle import Bundle
from ._devices import describe, unavailable_reason
from ._linear import Linear
from ._low_rank import add_low_rank, low_rank_obstacle
from ._paro_weight import ParoWeight
from ._products import dequantize, matmul, matmul_grouped, matmul_many
from ._qqq_weight import QqqWeight
from ._weight import Portable, Weight, packed_bytes, prepack, unsupported_reason

INTERFACE = 1
"""What quant-core checks before it uses this package."""

__all__ = [
    "INTERFACE",
    "Bundle",
    "Linear",
    "ParoWeight",
    "Portable",
    "QqqWeight",
    "Weight",
    "add_low_rank",
    "dequantize",
    "describe",
    "low_rank_obstacle",
    "matmul",
    "matmul_grouped",
    "matmul_many",
    "packed_bytes",
    "prepack",
    "unavailable_reason",
    "unsupported_reason",
]
