"""The format's constants, and the argument checks that every operation shares."""

from typing import Literal

import torch

Codebook = Literal["3inst", "mcg", "mul1"]
CODEBOOKS: tuple[Codebook, ...] = ("3inst", "mcg", "mul1")
RATES: tuple[float, ...] = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)

TILE = 16
BLOCK = 128
DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


def half_bits_of(bits: float) -> int:
    """Twice the rate, which is how native code takes it."""
    if bits not in RATES:
        raise ValueError(f"bits is {bits}; EXL3 has the rates {', '.join(map(str, RATES))}")
    return int(2 * bits)


def codebook_code(codebook: Codebook, half_bits: int) -> int:
    if codebook not in CODEBOOKS:
        raise ValueError(f"codebook is {codebook!r}; use one of {', '.join(CODEBOOKS)}")
    if half_bits % 2 and codebook != "mul1":
        raise ValueError(f"a rate of {half_bits / 2} bits needs the mul1 codebook, not {codebook}")
    return CODEBOOKS.index(codebook)


def trellis_half_bits(trellis: torch.Tensor) -> int:
    require_dtype("trellis", trellis, torch.int16)
    if trellis.ndim == 0 or trellis.shape[-1] / TILE not in RATES:
        raise ValueError(f"trellis has shape {list(trellis.shape)}; its last dimension must be 16 times an EXL3 rate")
    return trellis.shape[-1] // 8


def require_dtype(name: str, tensor: torch.Tensor, *allowed: torch.dtype) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, allowed))}")


def require_last_dimension(name: str, tensor: torch.Tensor, size: int) -> None:
    if tensor.ndim == 0 or tensor.shape[-1] != size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; its last dimension must be {size}")


def require_blocks(name: str, tensor: torch.Tensor, size: int) -> None:
    if tensor.ndim == 0 or tensor.shape[-1] % size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; its last dimension must be a multiple of {size}")


def require_vector(name: str, tensor: torch.Tensor, length: int, device: torch.device) -> None:
    if tensor.shape != (length,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{length}]")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")


def aligned(tensor: torch.Tensor, alignment: int) -> torch.Tensor:
    """The tensor itself if it is contiguous and starts on a multiple of so many bytes, else such a copy."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % alignment else tensor
