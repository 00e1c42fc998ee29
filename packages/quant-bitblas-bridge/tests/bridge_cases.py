"""Configurations, and a reference that shares nothing with the package's layouts."""

import types

import pytest
import torch

from quant_bitblas_bridge import Linear, generator_problem, unavailable_reason

needs_gpu = pytest.mark.skipif(bool(unavailable_reason()), reason=f"needs a GPU: {unavailable_reason()}")
needs_generator = pytest.mark.skipif(bool(generator_problem()), reason=str(generator_problem()))

NF4 = [
    -1,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.0911,
    0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.7230,
    1,
]
FP4 = [0, 2**-6, 2**-5, 2**-4, 2**-3, 2**-2, 2**-1, 1]
FLOAT8 = {"e4m3_float8": torch.float8_e4m3fn, "e5m2_float8": torch.float8_e5m2}


def case(activations, weights, zeros=None, *, size=(1024, 256), scaled=True, **more):
    scaled = scaled and activations != "int8"
    return {
        "in_features": size[0],
        "out_features": size[1],
        "A_dtype": activations,
        "W_dtype": weights,
        "group_size": 128 if scaled else -1,
        "with_scaling": scaled,
        "with_zeros": zeros is not None,
        "zeros_mode": zeros,
        "enable_tuning": False,
    } | more


MODES = ("original", "rescale", "quantized")
CASES = [
    *(case("float16", f"uint{bits}", mode) for bits in (4, 2, 1, 8) for mode in MODES),
    *(case("bfloat16", "uint4", mode) for mode in MODES),
    *(case("float16", weights) for weights in ("uint4", "int4", "int2", "int1", "int8", "nf4", "fp4_e2m1", *FLOAT8)),
    *(case("bfloat16", weights) for weights in ("int4", "int1", "int8", "nf4", *FLOAT8)),
    *(case("int8", weights) for weights in ("int2", "int4", "int1", "uint1", "uint2", "uint4", "int8")),
    case("float16", "nf4", scaled=False),
    case("float16", "uint2", scaled=False),
    case("float16", "uint3", "quantized"),
    case("float16", "uint4", "original", bias=True, group_size=32),
    case("float16", "uint4", "original", bias=True, group_size=-1, out_dtype="float32"),
    case("float16", "uint4", "original", fast_decoding=False, group_size=8),
    case("bfloat16", "uint2", "quantized", fast_decoding=True, bias=True),
    case("bfloat16", "uint4", "original", fast_decoding=True, bias=True, out_dtype="float32"),
    case("bfloat16", "uint8", "quantized"),
    case("int8", "int4", fast_decoding=True, bias=True),
    case("int8", "int2", out_dtype="float32", bias=True),
    case("int8", "int2", out_dtype="float16", bias=True),
    case("float16", "uint4", "quantized", size=(576, 1536), group_size=64),
    case("float16", "uint2", "original", size=(96, 48), group_size=32),
    case("float16", "uint1", "original", size=(48, 16), group_size=16),
    case("float16", "uint1", "original", size=(96, 16), group_size=16),
    case("int8", "int2", size=(16, 16)),
]


def label(arguments):
    return Linear(**arguments).config.name + "-3" * (arguments["W_dtype"] == "uint3")


def stream(values, bits, dtype=torch.int32):
    """Each row as a stream of bits, lowest first."""
    digits = (values.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    digits = torch.nn.functional.pad(digits, (0, -digits.shape[-1] % (8 * dtype.itemsize)))
    return (digits.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8).contiguous().view(dtype)


def _random_weight(name, bits, shape, generator):
    """What a caller passes, and its values."""
    codes = torch.randint(2**bits, shape, generator=generator)
    if name in FLOAT8:
        numbers = (torch.randn(shape, generator=generator) * 2.0 ** (codes % 16 - 12)).to(FLOAT8[name])
        return numbers, numbers.float()
    if name in ("nf4", "fp4_e2m1"):
        return codes, torch.tensor(NF4 if name == "nf4" else FP4 + [-value for value in FP4])[codes]
    if name.startswith("int"):
        codes = 2 * codes - 1 if bits == 1 else codes - 2 ** (bits - 1)
    return codes, codes.float()


def filled(arguments, seed=0):
    """A layer with random weights on the CPU, and its float32 matrix and bias."""
    generator, layer = torch.Generator().manual_seed(seed), Linear(**arguments)
    shape, dtype, mode = (layer.out_features, layer.in_features), layer.torch_dtype, arguments["zeros_mode"]
    weight, values = _random_weight(arguments["W_dtype"], layer.bits, shape, generator)
    given = {}
    if arguments["with_scaling"]:
        grid = shape[0], shape[1] // layer.group_size
        given["scales"] = ((torch.rand(grid, generator=generator) + 0.5) / 2**layer.bits).to(dtype)
        scales, zeros = given["scales"].float(), torch.zeros(grid)
        if mode == "quantized":
            zeros = torch.randint(2**layer.bits, grid, generator=generator)
            given["zeros"] = stream(zeros.T, layer.config.bits, torch.int8)
        elif mode:
            given["zeros"] = (torch.rand(grid, generator=generator) * (1 if mode == "rescale" else 2**layer.bits)).to(
                dtype
            )
            zeros = given["zeros"].float()
        scales, zeros = (own.repeat_interleave(layer.group_size, 1) for own in (scales, zeros))
        values = values * scales - zeros if mode == "rescale" else (values - zeros) * scales
    if layer.bias is not None:
        given["bias"] = torch.randint(-50, 50, shape[:1], generator=generator).to(dtype)
    layer.load_and_transform_weight(weight, **given)
    return layer, values, given.get("bias", torch.zeros(shape[0])).float()


def gptq_module(bits, version, *, size=(128, 64), group=32, act_order=False, words=torch.int32, seed=0):
    """As GPTQModel writes it, and its float32 matrix."""
    generator, (inputs, outputs) = torch.Generator().manual_seed(seed), size
    codes = torch.randint(2**bits, (outputs, inputs), generator=generator)
    zeros = torch.randint(2**bits, (inputs // group, outputs), generator=generator)
    scales = ((torch.rand(zeros.shape, generator=generator) + 0.5) / 100).half()
    g_idx = (torch.randperm(inputs, generator=generator) if act_order else torch.arange(inputs)) // group
    qzeros = stream(zeros, bits, words)
    if version == 1:
        borrows = 8 % bits == 0
        qzeros = qzeros - stream(torch.ones_like(zeros), bits, words) if borrows else stream(zeros - 1, bits, words)
    module = types.SimpleNamespace(
        qweight=stream(codes, bits, words).T.contiguous(), qzeros=qzeros, scales=scales, g_idx=g_idx.int(), bias=None
    )
    return module, (codes - zeros[g_idx].T) * scales[g_idx].T.float()


def error(found, expected):
    return float((found.cpu().double() - expected.cpu()).norm() / expected.cpu().double().norm())
