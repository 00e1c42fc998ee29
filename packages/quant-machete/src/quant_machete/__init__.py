"""Matmul with 4- and 8-bit integer weights on NVIDIA GPUs. Only the names in `__all__` are public."""

from ._devices import describe, unavailable_reason
from ._linear import Linear
from ._matmul import dequantize, matmul
from ._weight import Portable, Weight, packed_bytes, prepack, unsupported_reason

INTERFACE = 1
"""What quant-core checks before it uses this package."""

__all__ = [
    "INTERFACE",
    "Linear",
    "Portable",
    "Weight",
    "dequantize",
    "describe",
    "matmul",
    "packed_bytes",
    "prepack",
    "unavailable_reason",
    "unsupported_reason",
]
