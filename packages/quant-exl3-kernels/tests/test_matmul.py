import random

import exl3_reference as reference
import pytest
import torch
from exl3_reference import FORMS, error, noise, random_weight

import quant_exl3_kernels as kernels

LIMIT = {torch.float16: 1e-3, torch.bfloat16: 4e-3, torch.float32: 1e-3}


def check(x, weight):
    y = kernels.linear(x, weight)
    assert y.dtype == x.dtype
    assert error(y, reference.linear(x, weight)) < LIMIT[x.dtype]


@pytest.mark.parametrize(("bits", "codebook"), FORMS)
def test_every_rate_and_codebook(device, bits, codebook):
    weight = random_weight(384, 256, bits, codebook, device)
    for rows in (1, 4, 11, 20, 70):
        check(noise(rows, 384).half().to(device), weight)


@pytest.mark.parametrize("dtype", LIMIT)
def test_row_counts_around_every_tile_edge(device, dtype):
    weight = random_weight(200, 130, device=device)
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 255, 256, 257, 1025):
        check(noise(rows, 200, seed=rows).to(device, dtype), weight)


@pytest.mark.parametrize("seed", range(12))
def test_random_groups_of_matrices(device, seed):
    choose = random.Random(seed)
    k, dtype = choose.randint(1, 1500), choose.choice(list(LIMIT))
    weights = [
        random_weight(k, choose.randint(20, 500), *choose.choice(FORMS), device, choose.random() < 0.5, seed=i)
        for i in range(choose.choice([1, 2, 3, 10]))
    ]
    x = noise(choose.randint(1, 3), choose.randint(1, 30), k).to(device, dtype)
    for y, weight in zip(kernels.linear_many(x, weights), weights, strict=True):
        assert error(y, reference.linear(x, weight)) < LIMIT[dtype]


@pytest.mark.parametrize(("k", "n"), [(28672, 128), (128, 20480), (2048, 2048)])
@pytest.mark.parametrize("rows", [1, 9])
def test_deep_and_wide_matrices_repeat_exactly(device, k, n, rows):
    weight, x = random_weight(k, n, device=device), noise(rows, k).half().to(device)
    check(x, weight)
    assert torch.equal(kernels.linear(x, weight), kernels.linear(x, weight))


@pytest.mark.parametrize("rows", [4, 20, 300])
def test_each_row_keeps_its_precision_beyond_the_range_of_float16(device, rows):
    weight = random_weight(256, 128, device=device, bias=False)
    x = (noise(rows, 256) * torch.tensor([1e-20, 1.0, 1e6, 1e25]).repeat(rows // 4)[:, None]).bfloat16().to(device)
    for found, expected in zip(kernels.linear(x, weight)[:4], reference.linear(x, weight), strict=False):
        assert error(found, expected) < 4e-3


@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("codebook", ["mul1", "mcg"])
def test_outliers_zeros_and_nan_stay_in_their_rows(device, rows, codebook):
    weight, x = random_weight(256, 128, 4, codebook, device), noise(rows, 256).half().to(device)
    x[0, 5], x[1], x[2, 200] = 30000, 0, torch.nan
    found, expected = kernels.linear(x, weight), reference.linear(x, weight)
    assert all(error(found[row], expected[row]) < 1e-3 for row in (0, 1, 3))
    assert found[2].isnan().all()


def test_views_and_empty_inputs(device):
    weight, big = random_weight(128, 128, device=device), noise(140, 300).half().to(device)
    for x in (big[:6, 1:129], big[:6, 0:256:2], big[:128, :5].T, big[0, 3:131], big.flatten()[1:257].view(2, 128)):
        check(x, weight)
    assert kernels.linear(big[:0, :128], weight).shape == (0, 128)


def test_a_trellis_at_an_odd_address(device):
    weight = random_weight(128, 128, device=device)
    shifted = torch.cat([weight.trellis.new_zeros(1), weight.trellis.flatten()])[1:].view_as(weight.trellis)
    check(noise(2, 128).to(device), kernels.Weight(shifted, weight.suh, weight.svh, codebook="mul1"))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_input(device, compiled):
    weights = [random_weight(200, 130, device=device), random_weight(200, 64, 3, "mcg", device, bias=False)]
    x = noise(3, 200).to(device).requires_grad_()

    def total(x):
        return sum(y.sum() for y in kernels.linear_many(x, weights))

    (torch.compile(total, fullgraph=True, backend="aot_eager") if compiled else total)(x).backward()
    assert error(x.grad, sum(reference.matrix(weight).sum(1) for weight in weights).expand(3, -1)) < 1e-3


def test_it_compiles_into_one_graph(device):
    weight = random_weight(200, 130, device=device)
    compiled = torch.compile(lambda x: kernels.linear(x, weight), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2, 5):
        x = noise(rows, 200).half().to(device)
        assert torch.equal(compiled(x), kernels.linear(x, weight))


@pytest.mark.parametrize("rows", [3, 40])
def test_a_captured_chain_sees_new_inputs(gpu, rows):
    weights = [random_weight(512, 512, device=gpu, seed=seed) for seed in range(6)]

    def chain(x, wait=lambda: None):
        for weight in weights:
            x = kernels.linear(x, weight)
            wait()
        return x

    x, graph = noise(rows, 512).half().to(gpu), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph):
        y = chain(x)
    for seed in range(1, 6):
        x.copy_(noise(rows, 512, seed=seed))
        graph.replay()
        assert torch.equal(y, chain(x, torch.cuda.synchronize))


@pytest.mark.parametrize("rows", [2, 40])
def test_two_streams_run_at_once(gpu, rows):
    weight = random_weight(1024, 1024, device=gpu)
    inputs = [noise(rows, 1024, seed=seed).half().to(gpu) for seed in range(2)]
    expected = [kernels.linear(x, weight) for x in inputs]
    torch.cuda.synchronize()
    streams, found = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            found.append(kernels.linear(inputs[turn % 2], weight))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(found))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_half_gemm(device, dtype):
    a, b = noise(2, 3, 500).half(), noise(500, 40, seed=1).half()
    found = kernels.half_gemm(a.to(device), b.to(device), dtype)
    assert found.dtype == dtype
    assert error(found, a.double() @ b.double()) < (5e-4 if dtype == torch.float16 else 1e-5)


def test_bad_arguments_are_named():
    good = random_weight(128, 128)
    stored = {"trellis": good.trellis, "suh": good.suh, "svh": good.svh, "codebook": "mul1"}
    for change, message in [
        ({"trellis": good.trellis[:, :, :50]}, "16 times an EXL3 rate"),
        ({"trellis": good.trellis[:4]}, "multiples of 128"),
        ({"trellis": good.trellis.int()}, "int16"),
        ({"suh": good.suh[:64]}, r"suh has shape \[64\]"),
        ({"svh": good.svh.bfloat16()}, "svh is torch.bfloat16"),
        ({"bias": good.bias.to("meta")}, "bias is on meta"),
        ({"out_features": 129}, "holds 128"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kernels.Weight(**stored | change)
    for x, message in [
        (noise(1, 64), "must be 128"),
        (noise(1, 128).double(), "float64"),
        (noise(1, 128).to("meta"), "on meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kernels.linear(x, good)


def test_unusable_devices_and_instruction_sets_say_why():
    assert kernels.unavailable_reason("cpu") is None
    assert "NVIDIA" in kernels.unavailable_reason("mps")
    with pytest.raises(ValueError, match="cannot run 'sse1'"), kernels.instruction_set("sse1"):
        pass
