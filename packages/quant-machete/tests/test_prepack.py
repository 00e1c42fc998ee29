"""All that needs no GPU: packing, its refusals, and the choice of tiles."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from machete_cases import Layer

import quant_machete
from quant_machete import _devices, _plan

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
H100 = _devices.Gpu(132, (132, 66, 39, 30, 22, 17, 15, 15))


def same(found, expected):
    return all(a is b or (a.dtype == b.dtype and a.equal(b)) for a, b in zip(found, expected, strict=True))


@seeded
@given(st.integers(1, 400), st.integers(1, 150), st.integers(2, 8), st.sampled_from([-1, 32, 64, 128, 256]), st.data())
def test_prepacking_is_reversible(k, n, bits, group_size, data):
    options = {name: data.draw(st.booleans()) for name in ("zeros", "order", "bias")}
    layer = Layer(
        k,
        n,
        bits,
        group_size,
        **options,
        scales=data.draw(st.sampled_from([torch.float16, torch.bfloat16])),
        device="cpu",
    )
    assert same(layer.weight.unpack(), layer.tensors)
    assert layer.weight.items.nbytes == quant_machete.packed_bytes(k, n, bits, group_size, options["zeros"])


def test_a_linear_saves_loads_and_ignores_casts():
    one, other = (Layer(zeros=True, order=True, device="cpu", seed=seed) for seed in range(2))
    linear = copy.deepcopy(quant_machete.Linear(one.weight)).bfloat16()
    assert same(linear.state_dict().values(), one.tensors)
    linear.load_state_dict(other.tensors._asdict())
    assert same(linear.state_dict().values(), other.tensors)
    with pytest.raises(RuntimeError, match=r"Missing.*zeros"):
        linear.load_state_dict({name: t for name, t in one.tensors._asdict().items() if name != "zeros"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 1}, "from 2 to 8"),
        ({"group_size": 48}, "32, 64, a multiple of 128"),
        ({"group_size": 64}, r"must be torch.float16 \[8, 256\]"),
        ({"qweight": torch.zeros(64, 256)}, "must be torch.int32"),
        ({"zeros": torch.full((4, 256), 16)}, "from 0 to 15"),
        ({"g_idx": torch.zeros(512).int()}, "each group 128 inputs"),
        ({"scales": torch.full((4, 256), 0.1)}, "neither float16 nor bfloat16"),
        ({"bias": torch.full((256,), torch.nan)}, "NaN"),
        ({"bias": torch.zeros(256, device="meta")}, "is on meta"),
        ({"in_features": 0}, "each size must be from 1"),
    ],
)
def test_bad_layers_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        quant_machete.prepack(**Layer(device="cpu").tensors._asdict() | {"bits": 4, "group_size": 128} | change)


def test_where_it_cannot_run_it_says_why():
    layer = Layer(device="cpu")
    assert "NVIDIA GPUs only" in quant_machete.unavailable_reason("cpu")
    assert quant_machete.unavailable_reason("cuda:99")
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        quant_machete.matmul(layer.inputs(1), layer.weight)


@seeded
@given(st.integers(1, 70_000), st.integers(1, 60_000), st.integers(1, 260_000), st.sampled_from([1056, 1280, 2304]))
def test_every_plan_can_be_launched(rows, inputs, outputs, item_bytes):
    plan = _plan.plan(rows, inputs, outputs, item_bytes, H100)
    if plan.outputs:
        tiles = -(-rows // plan.rows) * -(-outputs // plan.outputs)
        assert plan.blocks == tiles * plan.split or (plan.split == 1 and plan.blocks < tiles)
        assert plan.split <= -(-inputs // 128)
        assert 2 <= plan.stages <= (226 << 10) // (256 * plan.rows + plan.outputs // 16 * item_bytes)
    older = _plan.plan(rows, inputs, outputs, item_bytes, _devices.Gpu(108, ()))
    assert older is None or (older.outputs == 0 and older.blocks <= -(-outputs // 16))
