"""A LoRA's update against float64."""

import pytest
import torch
from machete_cases import Layer, needs_gpu, poisoned  # noqa: F401

from quant_machete import add_low_rank, low_rank_obstacle, matmul

FORMS = [(8, [(1, 8)]), (136, [(77, 8), (300, 40), (32, 16), (129, 72)]), (16392, [(4096, 32)]), (512, [(40, 128)])]


def random(*shape, dtype=torch.float16, device="cuda"):
    return torch.randn(shape, device=device).to(dtype)


def operands(rows, inputs, parts, experts=(), **options):
    """Each B is a view with longer rows."""
    a = random(*experts, sum(rank for _, rank in parts), inputs, **options) / inputs**0.5
    b = [random(*experts, outputs, rank + 8, **options)[..., :rank] for outputs, rank in parts]
    return [random(*rows, outputs, **options) for outputs, _ in parts], random(*rows, inputs, **options), a, b


def updated(outputs, x, a, b):
    inner = (x.double() @ a.double().mT).split([own.shape[-1] for own in b], -1)
    return [y + part @ own.double().mT for y, part, own in zip(outputs, inner, b, strict=True)]


def assert_rounded_once(outputs, expected):
    for y, exact in zip(outputs, expected, strict=True):
        assert ((y - exact).abs() <= torch.finfo(y.dtype).eps / 2 * exact.abs() + 1e-4).all()


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "parts"), FORMS)
def test_the_sum_is_rounded_once(inputs, parts, dtype):
    torch.manual_seed(0)
    for rows in [(), (1, 1), (2,), (2, 4)][: 4 if max(rank for _, rank in parts) <= 32 else 3]:
        outputs, x, a, b = operands(rows, inputs, parts, dtype=dtype)
        for own in (x, x.repeat_interleave(2, -1)[..., inputs:]):
            expected = updated(outputs, own, a, b)
            add_low_rank(outputs, own, a, b)
            assert_rounded_once(outputs, expected)


@needs_gpu
@pytest.mark.parametrize(("groups", "rows"), [(1, 1), (9, 1), (70, 3)])
def test_each_group_takes_its_expert_or_none(groups, rows):
    torch.manual_seed(0)
    outputs, x, a, b = operands((groups, rows), *FORMS[1], experts=(5,))
    choices = torch.tensor([4, -1, 0, 5, 2, 1 << 32, 2] * 20, device="cuda")[: 2 * groups : 2]
    known, is_known = choices.clamp(0, 4), ((choices >= 0) & (choices < 5))[:, None, None]
    for own in (x, x[:1].expand_as(x)):
        expected = updated(outputs, own, a[known] * is_known, [stack[known] for stack in b])
        add_low_rank(outputs, own, a, b, choices)
        assert_rounded_once(outputs, expected)


@needs_gpu
def test_a_graph_of_products_that_feed_each_other_keeps_its_order():
    weight, (_, x, a, b) = Layer(2048, 2048).weight, operands((1,), 2048, [(2048, 32)], dtype=torch.bfloat16)

    def chain(x, between):
        for _ in range(6):
            y = matmul(x, weight)
            for _ in range(2):
                between()
                add_low_rank([y], x, a, b)
            between()
            x = y
        return x

    chain(x, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(x, lambda: None)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert y.equal(chain(x, torch.cuda.synchronize))


def test_what_cannot_run_is_named():
    outputs, x, a, b = operands((2,), 16, [(5, 8), (3, 16)], device="cpu")
    assert low_rank_obstacle(x, a, b) is None
    for given, message in [
        ((x.clone().requires_grad_(), a, b), "no gradients"),
        ((x, a, []), "1 to 4 parts"),
        ((x[:0], a, b), "no empty"),
        ((x[0, 0], a, b), "do not fit"),
        ((x, a, b[:1]), "do not fit"),
        ((x, a[None], [own[None] for own in b]), "do not fit"),
        ((x.repeat(5, 1), a, b), "10 rows"),
        ((x[:1], a[:1].repeat(136, 1), [b[0].repeat(1, 17)]), "rank is 136"),
        ((x.repeat(4, 1), a[:1].repeat(40, 1), [b[0].repeat(1, 5)]), "8 rows is 32"),
        ((x.bfloat16(), a, b), "all float16"),
        ((x[:, :12], a[:, :12], b), "multiples of 8"),
        ((x[:, 1:9], a[:, :8], b), "aligned"),
        ((x, a[:4], [b[0][:, :4]]), "multiples of 8"),
        ((x, a, [b[0], b[1].T.contiguous().T]), "contiguous rows"),
    ]:
        assert message in low_rank_obstacle(*given)
        with pytest.raises(ValueError, match=message):
            add_low_rank(outputs, *given)
    for wrong in (outputs[:1], outputs[::-1], [y.float() for y in outputs], [y.T.contiguous().T for y in outputs]):
        with pytest.raises(ValueError, match="outputs must be"):
            add_low_rank(wrong, x, a, b)
    with pytest.raises(ValueError, match="need choices"):
        add_low_rank(outputs, x, a, b, torch.zeros(2, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        add_low_rank(outputs, x, a, b)
