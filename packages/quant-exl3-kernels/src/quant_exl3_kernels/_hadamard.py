"""The 128-point Hadamard transform, and Paley's Hadamard matrices."""

import functools
import math

import torch

from . import _devices, _native
from ._format import BLOCK, DTYPE_CODES, require_blocks, require_dtype, require_vector


@functools.cache
def _sylvester() -> torch.Tensor:
    with torch.inference_mode(False):
        pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
        return functools.reduce(torch.kron, [pair] * 7) / math.sqrt(BLOCK)


def hadamard(
    x: torch.Tensor, pre_scale: torch.Tensor | None = None, post_scale: torch.Tensor | None = None, scale: float = 1.0
) -> torch.Tensor:
    """`((x * pre_scale) H) * scale * post_scale`, where H transforms each block of 128 columns.

    H is orthonormal and its own inverse. The arithmetic is float32, rounded once to `x`'s dtype.
    """
    require_dtype("x", x, *DTYPE_CODES)
    require_blocks("x", x, BLOCK)
    columns = x.shape[-1]
    for name, vector in (("pre_scale", pre_scale), ("post_scale", post_scale)):
        if vector is not None:
            require_vector(name, vector, columns, x.device)
    pre, post = (None if v is None else v.float().contiguous() for v in (pre_scale, post_scale))
    if not x.is_cuda or not x.numel():
        scaled = x.float() if pre is None else x.float() * pre
        y = (scaled.reshape(-1, BLOCK) @ (_sylvester().to(x.device) * scale)).view(x.shape)
        return (y if post is None else y * post).to(x.dtype)
    x = x.contiguous()
    y = torch.empty_like(x)
    pre_at, post_at = (0 if v is None else v.data_ptr() for v in (pre, post))
    with _devices.entered(x.device):
        layout = (x.numel() // columns, columns, DTYPE_CODES[x.dtype])
        _native.cuda_hadamard(x.data_ptr(), y.data_ptr(), pre_at, post_at, scale, *layout, _devices.stream_of(x.device))
    return y


def _bordered_legendre(prime: int) -> torch.Tensor:
    """`chi(a - b)` with a first row and column of ones before it."""
    index = torch.arange(prime, device="cpu")
    chi = torch.full((prime,), -1, dtype=torch.int8, device="cpu")
    chi[index * index % prime] = 1
    return torch.nn.functional.pad(chi[(index[:, None] - index) % prime], (1, 0, 1, 0), value=1)


def paley_matrix(size: int, construction: int = 1) -> torch.Tensor:
    """An unnormalised float16 Hadamard matrix `[size, size]` of +-1, on the CPU.

    Construction 1 needs `size - 1` to be a prime that is 3 mod 4. Construction 2 needs
    `size / 2 - 1` to be a prime that is 1 mod 4.
    """
    if construction not in (1, 2):
        raise ValueError(f"construction is {construction}; it must be 1 or 2")
    prime, residue = (size - 1, 3) if construction == 1 else (size // 2 - 1, 1)
    if size % 4 or prime < 3 or prime % 4 != residue or any(prime % d == 0 for d in range(2, math.isqrt(prime) + 1)):
        needed = "size - 1" if construction == 1 else "size / 2 - 1"
        raise ValueError(
            f"size is {size}; construction {construction} needs {needed} to be a prime that is {residue} mod 4"
        )
    core = _bordered_legendre(prime)
    if construction == 1:
        core[1:, 0] = -1
        return core.half()
    diagonal = torch.eye(prime + 1, dtype=torch.int8, device="cpu")
    off_diagonal = torch.kron(core - diagonal, core.new_tensor([[1, 1], [1, -1]]))
    return (off_diagonal + torch.kron(diagonal, core.new_tensor([[1, -1], [-1, -1]]))).half()
