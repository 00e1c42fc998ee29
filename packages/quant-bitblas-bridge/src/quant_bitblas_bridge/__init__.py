"""Runs BitBLAS's low-bit matmul operators without importing BitBLAS. Only the names in `__all__` are public."""

from ._config import Config
from ._devices import unavailable_reason
from ._generation.toolchain import generator_problem
from ._layout import dequantize, pack, unpack
from ._linear import Linear
from ._matmul import matmul
from ._operators import describe, generate, is_at_hand
from ._store import cache_folder, set_cache_folder

INTERFACE = 1
"""What quant-core checks before it uses this package."""

__all__ = [
    "INTERFACE",
    "Config",
    "Linear",
    "cache_folder",
    "dequantize",
    "describe",
    "generate",
    "generator_problem",
    "is_at_hand",
    "matmul",
    "pack",
    "set_cache_folder",
    "unavailable_reason",
    "unpack",
]
