"""The format, bit by bit and in float64, sharing no code with the package."""

import functools

import torch

import quant_exl3_kernels as kernels

FORMS = [(bits, book) for bits in kernels.RATES for book in kernels.CODEBOOKS if bits % 1 == 0 or book == "mul1"]
POSITION = torch.arange(256)
ROW = (POSITION & 1) + 2 * (POSITION >> 3 & 1) + 4 * (POSITION >> 4 & 1) + 8 * (POSITION >> 1 & 1)
COLUMN = (POSITION >> 5) + 8 * (POSITION >> 2 & 1)
H128 = torch.tensor([[(-1) ** (a & b).bit_count() for b in range(128)] for a in range(128)]).double() / 128**0.5


@functools.cache
def values(codebook):
    state = torch.arange(65536)
    if codebook == "mul1":
        total = sum(state * 0x83DCD12D >> shift & 255 for shift in (0, 8, 16, 24))
        return ((1024 + total).double() * 887 / 131072 - 1329 / 128).half()
    mixed = state * 0xCBAC1FED if codebook == "mcg" else state * 89226354 + 64248484
    pair = (mixed & 0x8FFF8FFF ^ 0x3B603B60).to(torch.int32).view(torch.float16)
    return pair.view(-1, 2).double().sum(1).half()


def states(trellis):
    words = trellis.cpu().contiguous().view(torch.int32)
    ring = (words[..., None] >> torch.arange(31, -1, -1, dtype=torch.int32) & 1).flatten(-2)
    ends = (POSITION + 1) * ring.shape[-1] // 256
    return sum(ring[..., (ends - 1 - place) % ring.shape[-1]] << place for place in range(16)).long()


def decode(trellis, codebook):
    tiles = torch.empty((*trellis.shape[:2], 16, 16), dtype=torch.float16)
    tiles[:, :, ROW, COLUMN] = values(codebook)[states(trellis)]
    return tiles.permute(0, 2, 1, 3).reshape(16 * trellis.shape[0], -1)


def rotate(x):
    return (x.cpu().double().reshape(-1, 128) @ H128).view(x.shape)


def matrix(weight):
    full = rotate(rotate(decode(weight.trellis, weight.codebook)).T).T * weight.suh.cpu()[:, None] * weight.svh.cpu()
    return full[: weight.in_features, : weight.out_features]


def linear(x, weight):
    y = x.cpu().double() @ matrix(weight)
    return y if weight.bias is None else y + weight.bias.cpu()[: weight.out_features]


def viterbi_error(tile, bits, codebook):
    """The squared error of the classic search: a whole pass to find the seam, then a second."""
    ends = [int((i + 1) * bits) for i in range(-1, 257)]
    new = [ends[i + 1] - ends[i] for i in range(257)]
    table = values(codebook).float()

    def step(costs, i):
        candidates = costs.repeat_interleave(1 << new[i]) + (table - tile[i]) ** 2
        return candidates.view(1 << new[i + 1], -1).min(0)

    costs, choices = torch.zeros(65536 >> new[128]), {}
    for i in [*range(128, 256), *range(128)]:
        costs, choices[i] = step(costs, i)
    node = int(costs.argmin())
    for i in reversed(range(128)):
        node = (int(choices[i][node]) << (16 - new[i + 1]) | node) >> new[i]
    costs = torch.full((65536 >> new[0],), torch.inf)
    costs[node] = 0
    for i in range(256):
        costs, _ = step(costs, i)
    return float(costs[node])


def random_weight(k, n, bits=4, codebook="mul1", device="cpu", bias=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows, columns = -(-k // 128) * 128, -(-n // 128) * 128
    shape = (rows // 16, columns // 16, int(16 * bits))
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, generator=generator)
    suh, svh, offset = (torch.randn(size, generator=generator) for size in (rows, columns, columns))
    return kernels.Weight(
        trellis.to(device),
        (suh / k**0.5).half().to(device),
        svh.half().to(device),
        offset.half().to(device) if bias else None,
        codebook=codebook,
        in_features=k,
        out_features=n,
    )


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(found, expected):
    assert found.shape == expected.shape
    expected = expected.cpu().double()
    return float((found.detach().cpu().double() - expected).norm() / expected.norm())
