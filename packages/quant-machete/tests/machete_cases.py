"""Random layers, and their values in float64 by the definition."""

import pytest
import torch

import quant_machete

_REASON = quant_machete.unavailable_reason()
needs_gpu = pytest.mark.skipif(bool(_REASON), reason=f"CUDA kernels: {_REASON}")


def bit_stream(codes, bits):
    """Bit by bit, so that it shares nothing with the package."""
    places = torch.arange(32, device=codes.device)
    stream = (codes[:, None] >> places[:bits, None] & 1).flatten(0, 1)
    words = torch.nn.functional.pad(stream, (0, 0, 0, -len(stream) % 32)).unflatten(0, (-1, 32))
    return (words << places[:, None]).sum(1).to(torch.int32)


class Layer:
    def __init__(
        self,
        k=512,
        n=256,
        bits=4,
        group_size=128,
        zeros=False,
        order=False,
        bias=True,
        scales=torch.float16,
        device="cuda",
        seed=0,
    ):
        torch.manual_seed(seed)
        groups = torch.arange(k) // (k if group_size == -1 else group_size)
        groups = (groups[torch.randperm(k)] if order else groups).to(device)
        codes, grid = torch.randint(2**bits, (k, n), device=device), (int(groups.max()) + 1, n)
        self.tensors = quant_machete.Portable(
            bit_stream(codes, bits),
            ((torch.rand(grid, device=device) + 0.5) / 2**bits / k**0.5).to(scales),
            torch.randint(2**bits, grid, dtype=torch.uint8, device=device) if zeros else None,
            groups.int() if (groups.diff() < 0).any() else None,
            torch.randn(n, device=device).half() / 4 if bias else None,
        )
        middle = self.tensors.zeros[groups] if zeros else 2 ** (bits - 1)
        self.matrix = (codes.double() - middle) * self.tensors.scales[groups].double()
        self.weight = quant_machete.prepack(*self.tensors, bits=bits, group_size=group_size, in_features=k)

    def inputs(self, rows, dtype=torch.float16):
        return torch.randn(rows, len(self.matrix), device=self.matrix.device).to(dtype)

    def expected(self, x):
        return x.double() @ self.matrix + (0 if self.tensors.bias is None else self.tensors.bias)

    def check(self, x, y=None):
        y = quant_machete.matmul(x, self.weight) if y is None else y
        expected = self.expected(x)
        assert (y.dtype, y.shape) == (x.dtype, expected.shape)
        limit = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}[x.dtype]
        assert (y - expected).norm() <= limit * expected.norm(), f"{list(x.shape)} {x.dtype}"
        assert (y - expected).abs().max() <= 8 * limit * expected.abs().max()
