"""Packing, the stored layouts, and the layer that runs them."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tiny_models import error, needs_gpu

import quant_core
from quant_core import QuantError, _kernels
from quant_core.formats import _bits
from quant_core.formats._integer import IntegerWeight, group_count, plain_groups
from quant_core.formats._integer_layouts import AWQ, COMPRESSED, PLANAR, V1, V2, Layout, read, write

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
WORDS = [torch.int8, torch.int16, torch.int32, torch.int64]


def random_weight(k=256, n=72, bits=4, group_size=64, sym=False, shuffled=False, seed=0):
    torch.manual_seed(seed)
    shape = group_count(k, group_size), n
    zeros = None if sym else torch.randint(2**bits, shape, dtype=torch.uint8)
    groups = plain_groups(k, group_size, torch.device("cpu"))[torch.randperm(k)] if shuffled else None
    scales, words = (torch.rand(shape) / 50 + 0.01).half(), _bits.pack(torch.randint(2**bits, (k, n)), bits)
    return IntegerWeight(words, scales, zeros, groups, torch.randn(n).half(), bits, group_size, k)


def layer_of(weight, device="cpu", backend="auto"):
    tensors = write(weight, Layout(V2, weight.bits, weight.group_size, False))
    config = {"quant_method": "gptq", "format": V2, "bits": weight.bits, "group_size": weight.group_size, "sym": False}
    return quant_core.linear({name: t.to(device) for name, t in tensors.items()}, config, backend), tensors


@seeded
@given(st.integers(2, 8), st.lists(st.integers(0, 255), min_size=1, max_size=100))
def test_words_hold_one_long_number(bits, values):
    values = [value % 2**bits for value in values]
    words = _bits.pack(torch.tensor(values)[:, None], bits)
    number = sum(word % 2**32 << 32 * i for i, word in enumerate(words[:, 0].tolist()))
    assert number == sum(value << bits * i for i, value in enumerate(values))
    assert _bits.unpack(words, bits, len(values))[:, 0].tolist() == values


@seeded
@given(st.data(), st.integers(1, 200), st.integers(1, 70), st.sampled_from([-1, 32, 64, 128]), st.booleans())
def test_a_weight_survives_any_chain_of_layouts(data, k, n, group_size, sym):
    names = data.draw(st.lists(st.sampled_from([V1, V2, PLANAR, AWQ, COMPRESSED]), min_size=1, max_size=3))
    bits = 4 if AWQ in names else data.draw(st.sampled_from([2, 3, 4, 8] if {V1, V2} & {*names} else range(2, 9)))
    k, n = (-(-size // 32) * 32 if PLANAR in names else size for size in (k, n))
    weight = first = random_weight(k, n, bits, group_size, sym, AWQ not in names and data.draw(st.booleans()))
    assume(sym or first.zeros.numel() > 3)
    for name in names:
        word = data.draw(st.sampled_from(WORDS)) if name in (V1, V2) else torch.int32
        layout = Layout(name, bits, group_size, sym, word=word)
        weight = read(write(weight, layout), layout, k, n)
    assert torch.equal(weight.matrix(), first.matrix())
    assert torch.equal(weight.words, first.words)


def test_the_borrow_of_a_zero_point_of_0():
    weight = dataclasses.replace(random_weight(32, 8), zeros=torch.tensor([[0, 5, 8, 8, 8, 8, 8, 8]]).byte())
    assert write(weight, Layout(V1, 4, 64, False))["qzeros"].item() == 0x7777773F


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
class TestTheLayer:
    @pytest.fixture(autouse=True, params=["installed", "absent"])
    def _machete(self, request, monkeypatch):
        if request.param == "absent":
            monkeypatch.setattr(_kernels, "find", lambda _: _kernels.Kernels(problem="it is not installed"))

    @pytest.mark.parametrize(
        "shape",
        [
            {},
            {"sym": True, "n": 200},
            {"shuffled": True},
            {"group_size": -1, "k": 96},
            {"k": 80},
            {"bits": 3},
            {"bits": 8},
        ],
    )
    def test_every_dtype_and_row_count(self, device, backend, shape):
        weight = random_weight(**shape)
        layer, tensors = layer_of(weight, device, backend)
        steps = (weight.codes().double() - weight.all_zeros()[weight.all_groups()]) * weight.scales[weight.all_groups()]
        for dtype, limit in ((torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)):
            for rows in (1, 3, 300):
                x = torch.randn(rows, weight.in_features + 1).to(device, dtype)[:, 1:]
                y = layer(x[None])
                assert y.dtype == dtype
                assert error(y[0], x.cpu().double() @ steps + weight.bias) < limit
        assert layer(x[:0]).shape == (0, weight.out_features)
        with pytest.raises(ValueError, match="last dimension"):
            layer(x[:, 1:])
        assert {name: t.cpu().tolist() for name, t in layer.state_dict().items()} == {
            n: t.tolist() for n, t in tensors.items()
        }

    def test_it_stays_packed_through_casts_copies_and_moves(self, device, backend):
        weight, x = random_weight(1024, 128), torch.randn(2, 1024)
        layer = copy.deepcopy(layer_of(weight, "cpu", backend)[0].bfloat16().float().to(device))
        assert error(layer(x.to(device)), weight.forward(x)) < 1e-5
        assert error(layer.cpu()(x), weight.forward(x)) < 1e-5
        assert 0.5 < sum(buffer.nbytes for buffer in layer.buffers()) / (1024 * 128) < 0.6

    @pytest.mark.parametrize("assign", [False, True])
    def test_new_tensors_are_used_and_gradients_pass(self, device, backend, assign):
        other, x = random_weight(seed=1), torch.randn(2, 256, device=device, requires_grad=True)
        layer, _ = layer_of(random_weight(), device, backend)
        layer.load_state_dict(layer_of(other)[1], assign=assign)
        layer(x).sum().backward()
        assert error(x.grad[0], other.matrix().sum(1)) < 1e-5

    def test_torch_defaults_play_no_part(self, device, backend):
        weight, x = random_weight(k=160, group_size=32, shuffled=True), torch.randn(2, 160, device=device)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"), torch.autocast(device, dtype=torch.bfloat16):
                y = layer_of(weight, device, backend)[0](x)
        finally:
            torch.set_default_dtype(torch.float32)
        assert error(y, weight.forward(x.cpu())) < 1e-5


def test_torch_s_int4_kernel_is_used_where_it_fits():
    reasons = [layer_of(random_weight(**shape))[0].choice.reason for shape in ({"shuffled": True}, {"bits": 2})]
    assert reasons[0] == "torch's int4 kernel"
    assert "takes 4 bits only" in reasons[1]
    with pytest.raises(QuantError, match="exl3 backend does not run"):
        layer_of(random_weight(), backend="exl3")
