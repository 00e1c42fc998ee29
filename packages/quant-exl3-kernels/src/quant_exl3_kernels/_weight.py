"""One quantized matrix, and decoding it to plain numbers."""

import torch

from . import _devices, _native
from ._format import (
    BLOCK,
    DTYPE_CODES,
    TILE,
    Codebook,
    aligned,
    codebook_code,
    require_dtype,
    require_vector,
    trellis_half_bits,
)
from ._hadamard import hadamard


def _matrix_size(trellis: torch.Tensor) -> tuple[int, int]:
    if trellis.ndim != 3 or not trellis.numel():
        raise ValueError(f"trellis has shape {list(trellis.shape)}; it must be [in / 16, out / 16, 16 * bits]")
    return trellis.shape[0] * TILE, trellis.shape[1] * TILE


def _true_size(name: str, given: int | None, stored: int) -> int:
    if given is not None and not 0 < given <= stored:
        raise ValueError(f"{name} is {given}, but the trellis holds {stored}")
    return given or stored


class Weight:
    """The tensors of one EXL3 linear, checked once so that calls need not. Treat it as read-only.

    `trellis` is int16 `[k / 16, n / 16, 16 * bits]`, with k and n multiples of 128. `suh [k]`,
    `svh [n]` and `bias [n]` are float16. A padded layer gives its true sizes: inputs are then
    extended with zeros and outputs cropped.
    """

    def __init__(
        self,
        trellis: torch.Tensor,
        suh: torch.Tensor,
        svh: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        codebook: Codebook,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        self._half_bits = trellis_half_bits(trellis)
        self._code = codebook_code(codebook, self._half_bits)
        self._k, self._n = _matrix_size(trellis)
        if self._k % BLOCK or self._n % BLOCK:
            raise ValueError(f"trellis holds a {self._k} x {self._n} matrix; both sizes must be multiples of {BLOCK}")
        for name, vector, length in (("suh", suh, self._k), ("svh", svh, self._n), ("bias", bias, self._n)):
            if vector is not None:
                require_dtype(name, vector, torch.float16)
                require_vector(name, vector, length, trellis.device)
        # A GPU reads up to 16 bytes at a time. The CPU reads words, so mapped files stay mapped.
        self.trellis = aligned(trellis, 16 if trellis.is_cuda else 4)
        self.suh, self.svh = (aligned(vector, 8 if trellis.is_cuda else 2) for vector in (suh, svh))
        self.bias = None if bias is None else aligned(bias, 8 if trellis.is_cuda else 2)
        self.codebook = codebook
        self.in_features = _true_size("in_features", in_features, self._k)
        self.out_features = _true_size("out_features", out_features, self._n)

    def _segment(self, y: torch.Tensor) -> tuple[int, int, int, int, int, int, int, int, int]:
        return (
            self.trellis.data_ptr(),
            self.suh.data_ptr(),
            self.svh.data_ptr(),
            0 if self.bias is None else self.bias.data_ptr(),
            y.data_ptr(),
            self._n,
            self.out_features,
            self._half_bits,
            self._code,
        )


def reconstruct(trellis: torch.Tensor, codebook: Codebook) -> torch.Tensor:
    """The decoded tiles as float16 `[k, n]`, without transforms or scales. Exact, bit for bit."""
    half_bits = trellis_half_bits(trellis)
    code = codebook_code(codebook, half_bits)
    k, n = _matrix_size(trellis)
    trellis = aligned(trellis, 4)
    q = trellis.new_empty((k, n), dtype=torch.float16 if trellis.is_cuda else torch.float32)
    job = (trellis.data_ptr(), q.data_ptr(), k, n, half_bits, code)
    with _devices.entered(trellis.device):
        if trellis.is_cuda:
            _native.cuda_reconstruct(*job, _devices.stream_of(trellis.device))
        else:
            _native.cpu_reconstruct(*job, torch.get_num_threads())
    return q.half()


def dequantize(weight: Weight, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """The whole matrix as `[in_features, out_features]`, the transpose of `nn.Linear.weight`."""
    if dtype not in DTYPE_CODES:
        raise TypeError(f"dtype is {dtype}; it must be float16, bfloat16 or float32")
    device = weight.trellis.device
    if weight.trellis.is_cuda:
        padded = weight.trellis.new_empty((weight._k, weight._n), dtype=dtype)
        with _devices.entered(device):
            _native.cuda_dequantize(weight._segment(padded), weight._k, DTYPE_CODES[dtype], _devices.stream_of(device))
    else:
        columns = hadamard(reconstruct(weight.trellis, weight.codebook).float(), post_scale=weight.svh)
        padded = hadamard(columns.T, post_scale=weight.suh).T.to(dtype)
    return padded[: weight.in_features, : weight.out_features]
