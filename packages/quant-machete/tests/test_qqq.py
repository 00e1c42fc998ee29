"""QQQ's layout and plans, and its kernels against float64."""

import itertools

import pytest
import torch
from machete_cases import QqqLayer, int8_weight, needs_gpu, poisoned  # noqa: F401

from quant_machete import QqqWeight, _devices, _qqq_plan, dequantize, matmul
from quant_machete._plan import Plan

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
KINDS = [None, 16, 40]
EDGES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 127, 129, 256, 257, 2049]


@pytest.mark.parametrize(("k", "n", "groups"), [(16, 16, None), (576, 208, None), (256, 80, 16), (256, 64, 40)])
def test_unpacking_gives_what_was_packed(k, n, groups):
    layer = QqqLayer(k, n, groups, bias=groups is None, device="cpu")
    for found, given in zip(layer.weight.unpack(), layer.tensors, strict=True):
        assert found is given is None or (found.dtype == given.dtype and found.equal(given))
    held = layer.weight.items.nbytes + layer.weight.channel_scales.nbytes
    assert held == QqqWeight.packed_bytes(k, n, groups is not None)
    assert layer.weight.form[3] == (groups == 40)


def test_what_cannot_run_is_named():
    codes, scales, channels, _ = QqqLayer(256, 64, device="cpu").tensors
    for given, message in [
        ((codes[:40], None, channels), "multiples of 16"),
        ((codes[:192], scales, channels), "last group shorter"),
        ((codes, scales.float(), channels), "must be float16"),
        ((codes, scales[:1], channels), "group_scales is"),
        ((codes, scales, channels / 0), "NaN or infinity"),
        ((codes + 1, scales, channels), "from 0 to 15"),
        ((codes.int(), scales, channels), "must be uint8"),
    ]:
        with pytest.raises(ValueError, match=message):
            QqqWeight.prepack(*given)


def test_plans_fit_in_shared_memory():
    hopper, older = _devices.Gpu(132, (132, 66, 39, 30, 22, 17, 15, 15)), _devices.Gpu(108, ())
    for rows, (k, n), has_groups in itertools.product((17, 256, 2048), [(576, 192), (14336, 4096)], (0, 1)):
        assert all(3 <= plan.stages <= 16 for _, plan in _qqq_plan.tilings(rows, k, n, has_groups, hopper))
    assert [_qqq_plan.plan(2, 14336, 4096, 1, True, gpu).rows for gpu in (hopper, older)] == [4, 8]
    assert _qqq_plan.plan(65, 4096, 4096, 1, True, older) is None


@needs_gpu
@pytest.mark.parametrize(
    ("k", "n", "groups"), [*((1152, 336, kind) for kind in KINDS), (16, 16, None), (576, 1536, None), (14336, 64, 16)]
)
def test_every_edge(k, n, groups):
    layer = QqqLayer(k, n, groups, bias=groups != 16)
    for rows, dtype in itertools.product(EDGES, DTYPES):
        layer.check(layer.inputs(rows, dtype))


@needs_gpu
@pytest.mark.parametrize("groups", KINDS)
@pytest.mark.parametrize(("rows", "k", "n"), [(20, 2176, 208), (300, 1152, 336)])
def test_every_plan_gives_the_same_bits(monkeypatch, groups, rows, k, n):
    layer = QqqLayer(k, n, groups)
    x, gpu = layer.inputs(rows, DTYPES[groups == 16]), _devices.gpu(layer.matrix.device)
    layer.check(x, expected := matmul(x, layer.weight))
    plans = [plan for _, plan in _qqq_plan.tilings(rows, k, n, groups is not None, gpu)]
    plans += [plan._replace(blocks=1, stages=3) for plan in plans if plan.split == 1]
    plans += [Plan(height, 0, 1, blocks, 0) for height in (8, 16) for blocks in (1, 13)]
    for plan in [*plans, None]:
        monkeypatch.setattr(_qqq_plan, "plan", lambda *_, plan=plan: plan)
        assert matmul(x, layer.weight).equal(expected), plan


@needs_gpu
def test_every_code_with_every_scale():
    scales = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.float16).nan_to_num(0, 0, 0)[None]
    codes = (torch.arange(128, device="cuda") % 16).byte()[:, None].expand(-1, 2**16)
    for own in (scales, scales.clamp(-15.9, 16)):
        weight = QqqWeight.prepack(codes, own, torch.ones(2**16, device="cuda"))
        expected = int8_weight(codes, own).float()
        assert dequantize(weight, torch.float32).T.equal(expected)
        assert matmul(torch.eye(16, 128, device="cuda") * 127, weight).equal(127 * expected[:16])


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_is_that_of_a_division_at_any_size(dtype):
    """A row of the largest value's simple fractions is full of ties."""
    weight = QqqWeight.prepack(
        torch.eye(256, device="cuda").byte() + 8, None, torch.full((256,), 1 / 16, device="cuda")
    )
    torch.manual_seed(0)
    most = 8 if dtype == torch.float16 else 110
    sizes = torch.rand(4096, 1, device="cuda").mul(2 * most + 15).sub(most + 15).exp2().to(dtype)
    x = (torch.linspace(-1, 1, 509, device="cuda")[torch.randperm(509)[:256]] * sizes).to(dtype)
    x[:, :1] = sizes
    unit = sizes.float() / torch.full_like(sizes, 127).float()
    expected = ((x.float() / unit).nan_to_num().round() * 16 * unit / 16).to(dtype)
    assert matmul(x, weight).equal(expected)
    assert torch.cat([matmul(rows, weight) for rows in x[:64].split(4)]).equal(expected[:64])


@needs_gpu
@pytest.mark.parametrize("rows", [4, 12, 150])
def test_zeros_and_nan_stay_in_their_rows(rows):
    layer = QqqLayer()
    x = layer.inputs(rows)
    x[0], x[1, 77], x[2, 300] = 0, torch.nan, torch.inf
    y = matmul(x, layer.weight)
    assert y[0].equal(layer.tensors[3])
    assert not y[1:3].isfinite().any()
    layer.check(x[3:], y[3:])


@needs_gpu
def test_the_longest_rows_do_not_overflow():
    codes = torch.zeros(2**17, 16, dtype=torch.uint8, device="cuda")
    weight = QqqWeight.prepack(codes, None, torch.full((16,), 2.0**-24, device="cuda"))
    for rows in (1, 40):
        assert matmul(codes.new_ones(rows, 2**17).half(), weight).eq(-1).all()
