"""What QQQ's and ParoQuant's weights can do as a plain one can."""

import functools

import pytest
import torch
from machete_cases import Layer, ParoLayer, QqqLayer, needs_gpu, poisoned  # noqa: F401

from quant_machete import Bundle, Linear, dequantize, matmul, matmul_grouped, matmul_many

MAKERS = {
    "qqq": lambda k, n, seed, **more: QqqLayer(k, n, 40 if n == 64 else 16, seed=seed, **more),
    "qqq-one-group": lambda k, n, seed, **more: QqqLayer(k, n, None, bias=False, seed=seed, **more),
    "paro": lambda k, n, seed, **more: ParoLayer(k, n, rotation=seed, seed=seed, **more),
    "paro-own-rotations": lambda k, n, seed, **more: ParoLayer(k, n, rotation=seed + n, seed=seed, **more),
}
each_bundle = pytest.mark.parametrize("kind", MAKERS)
each_format = pytest.mark.parametrize("make", [QqqLayer, ParoLayer])


def bundled(kind, widths, count=1, k=1152, **options):
    experts = [[MAKERS[kind](k, n, seed, **options) for n in widths] for seed in range(count)]
    return experts, Bundle([[layer.weight for layer in own] for own in experts])


@each_bundle
def test_a_bundle_gives_its_weights_back(kind):
    experts, bundle = bundled(kind, (64, 16), 2, 128, device="cpu")
    for own, views in zip(experts, bundle.weights, strict=True):
        for layer, view in zip(own, views, strict=True):
            assert all(view.tensors()[name].equal(tensor) for name, tensor in layer.weight.tensors().items())
    if kind.startswith("paro"):
        assert len(bundle.inner) == (1 if kind == "paro" else 2)


def test_formats_do_not_mix():
    qqq, paro = (functools.partial(make, 128, 64, device="cpu") for make in (QqqLayer, ParoLayer))
    for layers in [(qqq(), Layer(128, 64, device="cpu")), (qqq(), qqq(groups=None)), (paro(), paro(rounds=2))]:
        with pytest.raises(ValueError, match="differ in"):
            Bundle([[layer.weight for layer in layers]])
    with pytest.raises(ValueError, match="call matmul"):
        Linear(qqq().weight)


@needs_gpu
@each_format
@pytest.mark.parametrize("rows", [1, 6, 90])
def test_views_and_shapes(make, rows):
    layer = make()
    weight, wide = layer.weight.to("cpu").to("cuda"), torch.randn(2, rows, 1040, device="cuda").half()
    for x in (
        wide[0, :, 8:520],
        wide[..., 1:513],
        wide[0, :, :1024:2],
        wide[0, 0, :512],
        wide[0, :1, :512].expand(rows, -1),
        wide.flatten()[1 : 1 + 512 * rows].view(rows, 512),
        layer.inputs(rows).T.contiguous().T,
    ):
        layer.check(x, matmul(x, weight))
    assert matmul(wide[:, :0, :512], weight).shape == (2, 0, 256)
    for x, message in ((wide, "must be 512"), (wide[..., :512].cpu(), "is on cpu"), (wide.int(), "must be float16")):
        with pytest.raises(ValueError, match=message):
            matmul(x, weight)
    assert torch.allclose(dequantize(weight, torch.float32).double(), layer.matrix.T, atol=1e-6)


@needs_gpu
@each_bundle
@pytest.mark.parametrize("widths", [(320, 64, 128, 48), (192, 6400)])
def test_parts_come_back_contiguous(kind, widths):
    (own,), bundle = bundled(kind, widths)
    cases = (
        (0, 1, 7, 40, 700, 3, 70),
        (torch.half, torch.half, torch.bfloat16, torch.half, torch.half, *[torch.float] * 2),
    )
    for rows, dtype in zip(*cases, strict=True):
        x = own[0].inputs(rows, dtype)[None]
        for layer, y in zip(own, matmul_many(x, bundle), strict=True):
            assert y.is_contiguous()
            layer.check(x, y) if rows else None


@needs_gpu
@each_bundle
@pytest.mark.parametrize("rows", [1, 3, 16, 20, 64, 128])
def test_each_group_takes_its_own_expert(kind, rows):
    experts, bundle = bundled(kind, (192, 80), 4)
    choices = torch.tensor([-1, 3, 0, 4, 3, 2**40, 1] * 3, device="cuda")
    x = experts[0][0].inputs(21 * rows).view(21, rows, -1)
    for view in (x, x[:1].expand_as(x)):
        for part, y in enumerate(matmul_grouped(view, bundle, choices)):
            for own, choice, found in zip(view, choices.tolist(), y, strict=True):
                if 0 <= choice < 4:
                    experts[choice][part].check(own, found)
                else:
                    assert not found.any()


@needs_gpu
@each_format
@pytest.mark.parametrize("rows", [1, 16, 64, 300, 2048])
def test_a_chain_in_a_graph_waits_for_each_input_and_repeats_exactly(monkeypatch, make, rows):
    monkeypatch.undo()  # nothing may come between the launches
    layers = [make(1024, 1024, seed=seed) for seed in range(3)] * 4

    def chain(x, between=lambda: None):
        for layer in layers:
            x = matmul(x, layer.weight)
            between()
        return x

    x, graph = layers[0].inputs(rows), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph):
        y = chain(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert y.equal(chain(x, torch.cuda.synchronize))


@needs_gpu
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", ["qqq-one-group", "paro-own-rotations"])
def test_gradients_and_compilation(monkeypatch, kind, backend):
    monkeypatch.undo()
    (own,), bundle = bundled(kind, (64, 128), k=208)
    torch.compiler.reset()
    prepared = functools.partial(torch.compile, fullgraph=True, backend=backend) if backend else lambda run: run
    many = prepared(lambda x: matmul_many(x, bundle))
    grouped = prepared(lambda x, choices: matmul_grouped(x[:, None], bundle, choices))
    for rows in (3, 40):
        x, choices = own[0].inputs(rows), torch.zeros(rows, dtype=torch.int64, device="cuda")
        for layer, first, second in zip(own, many(x), grouped(x, choices), strict=True):
            layer.check(x, first)
            layer.check(x, second[:, 0])
        gradient = torch.randn(rows, 192, device="cuda").half()
        torch.cat(many(x.requires_grad_()), 1).backward(gradient)
        expected = gradient.double() @ torch.cat([layer.matrix for layer in own], 1).T
        assert (x.grad - expected).norm() < 1e-3 * expected.norm()
