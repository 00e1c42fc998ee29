"""What `Linear` does with weights. None of it needs a GPU."""

import copy
import inspect

import pytest
import torch
from bridge_cases import CASES, MODES, case, error, filled, gptq_module, label
from hypothesis import given, settings
from hypothesis import strategies as st

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import Config, Linear


def matrix_of(layer):
    own = dict(layer.named_buffers())
    matrix = bridge.dequantize(layer.config, own.get("qweight", own.get("weight")), own.get("scales"), own.get("zeros"))
    return matrix if layer.input_order is None else matrix[:, layer.input_order.argsort()]


def small(weights="uint4", zeros="quantized", activations="float16", **more):
    return Linear(**case(activations, weights, zeros, size=(128, 64), **{"group_size": 32} | more))


def test_it_has_the_arguments_and_buffers_of_bitblas():
    assert " ".join(inspect.signature(Linear).parameters) == (
        "in_features out_features bias A_dtype W_dtype accum_dtype out_dtype group_size with_scaling with_zeros "
        "zeros_mode opt_M enable_tuning fast_decoding propagate_b"
    )
    shapes = {name: (*own.shape, own.dtype) for name, own in small(bias=True, propagate_b=True).state_dict().items()}
    assert shapes == {
        "qweight": (64, 64, torch.int8),
        "scales": (64, 4, torch.float16),
        "zeros": (4, 32, torch.int8),
        "bias": (64, torch.float16),
    }


@pytest.mark.parametrize("arguments", CASES, ids=label)
def test_a_loaded_weight_decodes_to_its_values(arguments):
    layer, matrix, _ = filled(arguments)
    assert error(matrix_of(layer), matrix) < 1e-4
    assert Config.from_name(layer.config.name) == layer.config


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(1, 8),
    st.sampled_from([1, 2]),
    st.sampled_from(MODES),
    st.booleans(),
    st.sampled_from([torch.int8, torch.int16, torch.int32, torch.int64]),
    st.sampled_from([(16, 16, 16), (48, 80, 8), (128, 64, 32)]),
    st.integers(0, 99),
)
def test_any_gptq_layer_is_repacked(bits, version, mode, act_order, words, sizes, seed):
    module, matrix = gptq_module(
        bits, version, size=sizes[:2], group=sizes[2], act_order=act_order, words=words, seed=seed
    )
    layer = Linear(**case("float16", f"uint{bits}", mode, size=sizes[:2], group_size=sizes[2]))
    (layer.repack_from_gptq if version == 1 else layer.repack_from_gptq_v2)(module, "cpu")
    assert error(matrix_of(layer), matrix) <= (1e-3 if mode == "rescale" else 0)


def test_scales_and_bias_are_converted_and_not_reinterpreted():
    (module, matrix), layer = gptq_module(4, 2), small(zeros="original", activations="bfloat16", bias=True)
    module.bias = torch.nn.Parameter(torch.full((64,), 0.25))
    layer.repack_from_gptq_v2(module, "cpu")
    assert error(matrix_of(layer), matrix) < 4e-3
    assert (layer.bias.dtype, layer.bias.tolist()) == (torch.bfloat16, [0.25] * 64)


def test_the_version_of_zero_points_is_noticed():
    (module, matrix), layer = gptq_module(4, 2), small()
    module.qzero_format = lambda: 2
    layer.repack_from_gptq(module, "cpu")
    assert error(matrix_of(layer), matrix) == 0
    module.qzeros.fill_(0x77777777)
    with pytest.warns(UserWarning, match="format v1; use repack_from_gptq$"):
        layer.repack_from_gptq_v2(module, "cpu")


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_symmetric_layer_needs_no_zero_points(bits):
    (module, _), signed, unsigned = gptq_module(bits, 2), small(f"int{bits}", None), small(f"uint{bits}")
    with pytest.raises(ValueError, match="need uint weights and with_zeros"):
        signed.repack_from_gptq_v2(module, "cpu")
    module.qzeros.view(torch.uint8).fill_({2: 0xAA, 4: 0x88, 8: 0x80}[bits])
    for layer in (signed, unsigned):
        layer.repack_from_gptq_v2(module, "cpu")
    assert matrix_of(signed).equal(matrix_of(unsigned))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g_idx": torch.zeros(128, dtype=torch.int32)}, "each of 4 groups 32 inputs"),
        ({"qweight": torch.zeros(12, 64, dtype=torch.int32)}, r"qweight has shape \[12, 64\].*needs \[16, 64\]"),
        ({"qzeros": None}, "no tensor 'qzeros'"),
        ({"scales": torch.full((4, 64), 1e6)}, "scales holds values that torch.float16 cannot"),
        ({"bias": torch.ones(64)}, "made without one"),
    ],
)
def test_a_refused_module_leaves_the_layer_as_it_was(change, message):
    (module, matrix), layer = gptq_module(4, 1, act_order=True), small()
    layer.repack_from_gptq(module, "cpu")
    vars(other := gptq_module(4, 1, seed=1)[0]).update(change)
    with pytest.raises(ValueError, match=message):
        layer.repack_from_gptq(other, "cpu")
    assert error(matrix_of(layer), matrix) == 0


@pytest.mark.parametrize(
    ("weights", "value"), [("uint4", 16), ("uint3", 8), ("int2", 2), ("int1", 0), ("nf4", 0.5), ("e4m3_float8", 500)]
)
def test_a_code_out_of_range_is_refused(weights, value):
    with pytest.raises(ValueError, match="weight"):
        small(weights, None).load_and_transform_weight(torch.full((64, 128), value))


def test_state_survives_saving_copying_and_casting():
    for act_order in (True, False):
        (module, matrix), layer, other = gptq_module(4, 1, act_order=act_order), small(), small()
        other.repack_from_gptq(gptq_module(4, 1, act_order=not act_order, seed=1)[0], "cpu")
        layer.repack_from_gptq(module, "cpu")
        other.load_state_dict(copy.deepcopy(layer).bfloat16().state_dict())
        assert error(matrix_of(other), matrix) == 0
    with pytest.raises(RuntimeError, match="each of 128 inputs once"):
        other.load_state_dict(layer.state_dict() | {"input_order": torch.zeros(128, dtype=torch.int32)})


def test_plain_weights_have_their_whole_shape():
    layer, weight, x = Linear(32, 16, True), torch.randn(16, 32).half(), torch.randn(2, 3, 32).half()
    layer.load_and_transform_weight(weight, bias=torch.ones(16))
    assert layer(x, output := torch.empty(2, 3, 16).half()) is output
    assert error(output, x.float() @ weight.float().T + 1) < 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A_dtype": "int4"}, "A_dtype is 'int4'"),
        ({"W_dtype": "int3"}, "W_dtype is 'int3'"),
        ({"A_dtype": "int8", "W_dtype": "nf4"}, "cannot build int8 x nf4"),
        ({"A_dtype": "int8"}, "int8 activations with_scaling"),
        ({"W_dtype": "int4"}, "int4 with zero points"),
        ({"W_dtype": "uint1", "fast_decoding": True}, "fast_decoding for float16 x uint1"),
        ({"with_scaling": False}, "zero points without scales"),
        ({"out_dtype": "int32"}, "out_dtype is 'int32'"),
        ({"zeros_mode": "other"}, "zeros_mode is 'other'"),
        ({"out_features": 100}, "out_features is 100"),
        ({"in_features": 1 << 16, "out_features": 1 << 15}, "2\\^31"),
        ({"group_size": 48}, "group_size is 48"),
        ({"opt_M": [0]}, "rows to tune for"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        Linear(**CASES[0] | change)


def test_a_call_checks_every_argument():
    layer, x = small(), torch.ones(2, 128).half()
    for arguments, message in [
        ([x.float()], "the input is torch.float32"),
        ([x[:, :64]], r"must be torch.float16 \[..., 128\]"),
        ([x.to("meta")], "the input is on meta, but qweight is on cpu"),
        ([x, torch.ones(2, 64)], "output is torch.float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        layer(x)
    layer.scales = layer.scales.T
    with pytest.raises(ValueError, match=r"scales is torch.float16 \[4, 64\]; it must be torch.float16 \[64, 4\]"):
        layer(x)
