"""The kernels against float64."""

import itertools
import threading

import pytest
import torch
from machete_cases import Layer, needs_gpu, poisoned  # noqa: F401

import quant_machete
from quant_machete import _devices, _plan, matmul

pytestmark = needs_gpu
DTYPES = [torch.float16, torch.bfloat16]
EDGES = sorted({edge + step for edge in (2, 8, 16, 32, 64, 128, 256, 384, 2048) for step in (-1, 0, 1)})


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("order", [False, True])
def test_every_option_at_every_edge(bits, group_size, zeros, order):
    layer = Layer(1152, 320, bits, group_size, zeros, order, bias=zeros != order, scales=DTYPES[order])
    for rows, dtype in itertools.product(EDGES, DTYPES):
        layer.check(layer.inputs(rows, dtype))
    assert quant_machete.dequantize(layer.weight, torch.float32).double().equal(layer.matrix.T)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (8, 32)])
@pytest.mark.parametrize(("rows", "k", "n"), [(5, 2200, 200), (130, 1100, 331), (150, 256, 9000)])
def test_every_plan(monkeypatch, bits, group_size, rows, k, n):
    layer = Layer(k, n, bits, group_size, zeros=True)
    x, gpu = layer.inputs(rows, DTYPES[bits == 8]), _devices.gpu(layer.matrix.device)
    plans = [plan for _, plan in _plan.tilings(rows, k, n, layer.weight.items.shape[3], gpu)]
    plans += [plan._replace(blocks=1, stages=2) for plan in plans if plan.split == 1 and n < 1000]
    plans += [_plan.Plan(height, 0, 1, blocks, 0) for height in (2, 8, 16) for blocks in (2, 13) if n < 1000]
    for plan in [*plans, None]:
        monkeypatch.setattr(_plan, "plan", lambda *_, plan=plan: plan)
        layer.check(x)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (7, 3), (100, 17), (129, 65), (576, 1537), (4096, 4096)])
@pytest.mark.parametrize("bits", [2, 3, 5])
def test_odd_sizes_and_widened_codes(k, n, bits):
    layer = Layer(k, n, bits, 64, zeros=bits == 3, order=bits == 5)
    for rows, dtype in itertools.product((3, 16, 70), [*DTYPES, torch.float32]):
        layer.check(layer.inputs(rows, dtype))


@pytest.mark.parametrize("order", [False, True])
@pytest.mark.parametrize("rows", [1, 6, 90])
def test_views_and_shapes(rows, order):
    layer = Layer(order=order)
    wide = torch.randn(2, rows, 1040, device="cuda").half()
    for x in (
        wide[0, :, 8:520],
        wide[..., 1:513],
        wide[0, :, :1024:2],
        wide[0, 0, :512],
        wide[0, :1, :512].expand(rows, -1),
        layer.inputs(rows).T.contiguous().T,
    ):
        layer.check(x)
    assert matmul(wide[:, :0, :512], layer.weight).shape == (2, 0, 256)
    for x, message in ((wide, "must be 512"), (wide[..., :512].cpu(), "is on cpu"), (wide.int(), "must be float16")):
        with pytest.raises(ValueError, match=message):
            matmul(x, layer.weight)


@pytest.mark.parametrize("rows", [2, 40])
def test_bfloat16_beyond_float16_and_nan_in_other_rows(rows):
    layer = Layer(200)
    layer.check(x := layer.inputs(rows, torch.bfloat16) * 2.0**40)
    x[1] = torch.nan
    layer.check(x[:1], matmul(x, layer.weight)[:1])


@pytest.mark.parametrize("order", [False, True])
@pytest.mark.parametrize("rows", [1, 16, 64, 300])
def test_a_chain_in_a_graph_waits_for_each_input_and_repeats_exactly(rows, order):
    layers = [Layer(1024, 1024, order=order, seed=seed) for seed in range(3)] * 4

    def chain(x, between=lambda: None):
        for layer in layers:
            x = matmul(x, layer.weight)
            between()
        return x

    x, graph = layers[0].inputs(rows), torch.cuda.CUDAGraph()
    chain(x)
    with pytest.MonkeyPatch.context() as patch, torch.cuda.graph(graph):
        patch.delattr(torch.Tensor, "new_empty")  # nothing may come between the launches
        y = chain(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert y.equal(chain(x, torch.cuda.synchronize))


@pytest.mark.parametrize("rows", [1, 64])
def test_two_streams_on_two_threads(rows):
    layer, results = Layer(2048, 1024), []
    inputs = [layer.inputs(rows) for _ in range(2)]
    expected = [matmul(x, layer.weight) for x in inputs]
    torch.cuda.synchronize()

    def work(x, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(all(y.equal(wanted) for y in [matmul(x, layer.weight) for _ in range(20)]))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert results == [True, True]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_and_compilation(monkeypatch, compiled):
    monkeypatch.undo()
    layer = Layer(200, 72, group_size=32, order=True, device="cpu")
    linear, layer.matrix = quant_machete.Linear(layer.weight).cuda(), layer.matrix.cuda()
    run = torch.compile(linear, fullgraph=True) if compiled else linear
    for rows in (3, 40):
        x, gradient = layer.inputs(rows).requires_grad_(), torch.randn(rows, 72, device="cuda").half()
        y = run(x)
        y.backward(gradient)
        assert y.equal(linear(x.detach()))
        expected = gradient.double() @ layer.matrix.T
        assert (x.grad - expected).norm() < 1e-3 * expected.norm()
