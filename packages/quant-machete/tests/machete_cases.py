"""Random layers, and their values in float64 by the definition."""

import pytest
import torch

import quant_machete

_REASON = quant_machete.unavailable_reason()
needs_gpu = pytest.mark.skipif(bool(_REASON), reason=f"CUDA kernels: {_REASON}")


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """So that an output which is never written cannot hold an earlier result."""
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda own, shape, **more: own.new_full(shape, 77, **more), raising=False
    )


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


class QqqLayer(Layer):
    """`groups` is None for one group, or else the largest scale. Above 16, some weights are clamped."""

    def __init__(self, k=512, n=256, groups=16, bias=True, device="cuda", seed=0):
        torch.manual_seed(seed)
        codes = torch.randint(16, (k, n), dtype=torch.uint8, device=device)
        scales = None if groups is None else (torch.rand(k // 128, n, device=device) * groups).half()
        channels = (torch.rand(n, device=device) + 0.5) / 64 / k**0.5
        self.tensors = codes, scales, channels, torch.randn(n, device=device).half() / 4 if bias else None
        self.matrix = int8_weight(codes, scales) * channels
        self.weight = quant_machete.QqqWeight.prepack(*self.tensors)

    def expected(self, x):
        largest = x.float().abs().amax(-1, keepdim=True)
        unit = largest / torch.full_like(largest, 127)  # on a GPU, torch would multiply by a number's reciprocal
        steps = (x.float() / unit).nan_to_num().round().clamp(-128, 127)
        return steps.double() @ self.matrix * unit + (0 if self.tensors[3] is None else self.tensors[3])

    def check(self, x, y=None):
        """The sums are exact, so each output is within one rounding."""
        y = quant_machete.matmul(x, self.weight) if y is None else y
        expected = self.expected(x)
        assert (y.dtype, y.shape) == (x.dtype, expected.shape)
        limit = torch.finfo(x.dtype).eps / 2 * expected.abs() + 3e-7 * expected.abs().max()
        assert ((y - expected).abs() <= limit).all(), f"{list(x.shape)} {x.dtype}"


def int8_weight(codes, scales):
    wide = 16 if scales is None else scales.double().repeat_interleave(128, 0)
    return ((codes.double() - 8) * wide).round().clamp(-128, 127)


class ParoLayer(Layer):
    """Layers with one `rotation` share it."""

    def __init__(self, k=512, n=256, group_size=128, rounds=8, rotation=0, device="cuda", seed=0):
        width = k + -k % group_size
        super().__init__(width, n, 4, group_size, zeros=True, device=device, seed=seed)
        torch.manual_seed(rotation)
        pairs = torch.rand(rounds, width // group_size, group_size).argsort().flatten(1).short()
        scales, theta = (torch.rand(1, width) + 0.5).half(), torch.randn(rounds, width // 2).mul(2).half()
        self.rotation = [tensor.to(device) for tensor in (scales, pairs, theta)]
        self.weight = quant_machete.ParoWeight.prepack(
            self.weight, *self.rotation, group_size=group_size, in_features=k
        )
        self.turned = self.rotated(torch.eye(width, device=device)[:k])
        self.matrix = self.turned @ self.matrix

    def rotated(self, x):
        (scales, pairs, theta), size = self.rotation, self.weight.group_size
        x, starts = x.double() * scales, torch.arange(x.shape[1], device=x.device) // size * size
        for places, cos, sin in zip(pairs + starts, theta.double().cos(), theta.double().sin(), strict=True):
            u, v = x[:, places[::2]], x[:, places[1::2]]
            x[:, places[::2]], x[:, places[1::2]] = u * cos + v * sin, v * cos - u * sin
        return x
