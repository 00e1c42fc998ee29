"""Several weights in one launch."""

import pytest
import torch
from machete_cases import Layer, needs_gpu

from quant_machete import Bundle, matmul_grouped, matmul_many


def layers(widths, experts=1, k=1100, **options):
    """A seed gives one order of inputs, whatever the width."""
    return [[Layer(k, n, seed=seed, **options) for n in widths] for seed in range(experts)]


def bundled(experts):
    return Bundle([[layer.weight for layer in own] for own in experts])


@pytest.mark.parametrize("order", [False, True])
def test_a_bundle_holds_its_weights_as_views(order):
    experts = layers((128, 64, 33), 3, 200, order=order, zeros=True, device="cpu")
    bundle = bundled(experts)
    for own, views in zip(experts, bundle.weights, strict=True):
        for layer, view in zip(own, views, strict=True):
            assert view.items.untyped_storage().data_ptr() == bundle.items.data_ptr()
            assert all(a is b or a.equal(b) for a, b in zip(view.unpack(), layer.tensors, strict=True))


def test_weights_that_cannot_share_a_launch_are_refused():
    def weight(n=64, **options):
        return Layer(256, n, device="cpu", **options).weight

    for experts, message in [
        ([], "at least one"),
        ([[weight()] * 5], "1 to 4"),
        ([[weight(100), weight()]], "multiples of 64"),
        ([[weight()], [weight(128)]], "every expert"),
        ([[weight(), weight(bits=8)]], "differ in inputs, bits"),
        ([[weight(), weight(bias=False)]], "differ in inputs, bits"),
        ([[weight(order=True), weight(order=True, seed=1)]], "g_idx"),
    ]:
        with pytest.raises(ValueError, match=message):
            Bundle(experts)


@needs_gpu
@pytest.mark.parametrize("order", [False, True])
@pytest.mark.parametrize("widths", [(320, 64, 128, 33), (192, 6400)])
def test_parts_come_back_contiguous(widths, order):
    (own,) = experts = layers(widths, order=order)
    bundle = bundled(experts)
    for rows, dtype in [
        (0, torch.half),
        (1, torch.half),
        (7, torch.bfloat16),
        (40, torch.half),
        (700, torch.half),
        (3, torch.float32),
    ]:
        x = own[0].inputs(rows, dtype)[None]
        for layer, y in zip(own, matmul_many(x, bundle), strict=True):
            assert y.is_contiguous()
            layer.check(x, y) if rows else None


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"order": True, "bias": False}, {"bits": 8, "group_size": 32, "zeros": True}])
@pytest.mark.parametrize("rows", [1, 4, 16, 20, 128])
def test_each_group_takes_its_own_expert(rows, options):
    experts = layers((192, 70), 4, **options)
    bundle, choices = bundled(experts), torch.tensor([-1, 3, 0, 4, 3, 2**40, 1] * 3, device="cuda")
    x = experts[0][0].inputs(21 * rows).view(21, rows, -1)
    for view in (x, x[:1].expand_as(x)):
        for part, y in enumerate(matmul_grouped(view, bundle, choices)):
            for own, choice, found in zip(view, choices.tolist(), y, strict=True):
                if 0 <= choice < 4:
                    experts[choice][part].check(own, found)
                else:
                    assert not found.any()


@needs_gpu
def test_bundles_under_compilation_and_autograd():
    (own,) = experts = layers((64, 128), k=256)
    bundle, x, choices = bundled(experts), own[0].inputs(2), torch.zeros(2, dtype=torch.int64, device="cuda")

    def both(x):
        return matmul_many(x, bundle), matmul_grouped(x[:, None], bundle, choices)

    for layer, many, grouped in zip(own, *torch.compile(both, fullgraph=True, backend="aot_eager")(x), strict=True):
        layer.check(x, many)
        layer.check(x, grouped[:, 0])
    sum(y.sum() for y in matmul_many(x.requires_grad_(), bundle)).backward()
    assert torch.allclose(x.grad.double(), sum(layer.matrix.sum(1) for layer in own), atol=5e-3)
