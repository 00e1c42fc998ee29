"""EXL3 trellis search, packing and fused matmul for CPUs and CUDA GPUs."""

from ._devices import describe, instruction_set, instruction_sets, unavailable_reason
from ._format import CODEBOOKS, RATES, Codebook
from ._grouped import Stack, linear_grouped
from ._hadamard import hadamard, paley_matrix
from ._matmul import half_gemm, linear, linear_many
from ._packing import pack_signs, pack_trellis, unpack_trellis
from ._search import search_tiles
from ._weight import Weight, dequantize, reconstruct

INTERFACE = 1
"""Raised only when a caller written against this module would stop working."""

__all__ = [
    "CODEBOOKS",
    "INTERFACE",
    "RATES",
    "Codebook",
    "Stack",
    "Weight",
    "dequantize",
    "describe",
    "hadamard",
    "half_gemm",
    "instruction_set",
    "instruction_sets",
    "linear",
    "linear_grouped",
    "linear_many",
    "pack_signs",
    "pack_trellis",
    "paley_matrix",
    "reconstruct",
    "search_tiles",
    "unavailable_reason",
    "unpack_trellis",
]
