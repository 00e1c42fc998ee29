import copy
import logging
import types
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import FIXTURES, PATHS, error, needs_gpu

import quant_core
from quant_core import QuantError, _kernels
from quant_core.runtime import _backends

VECTORS = load_file(FIXTURES / "vectors.safetensors")
CONFIG = {"quant_method": "exl3"}
MARKERS = {"mcg": -877912083, "mul1": -2082680531}
X, Y = VECTORS["mul1.linear.x"], VECTORS["mul1.linear.y"]


def stored(codebook="mul1", device="cpu"):
    tensors = {suffix: VECTORS[f"{codebook}.linear.{suffix}"] for suffix in ("trellis", "suh", "svh", "bias")}
    if codebook in MARKERS:
        tensors[codebook] = torch.tensor(MARKERS[codebook], dtype=torch.int32)
    return {suffix: tensor.to(device, copy=True) for suffix, tensor in tensors.items()}


@pytest.mark.parametrize(("device", "backend"), PATHS)
class TestEveryPath:
    @pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    def test_output_matches_exllamav3(self, device, backend, codebook, dtype):
        y = quant_core.linear(stored(codebook, device), CONFIG, backend)(
            VECTORS[f"{codebook}.linear.x"].to(device, dtype)
        )
        assert y.dtype == dtype
        assert error(y, VECTORS[f"{codebook}.linear.y"]) < (5e-3 if dtype == torch.bfloat16 else 1.5e-3)

    def test_padding_and_batch_shapes(self, device, backend):
        whole = quant_core.linear(stored(device=device), CONFIG, "torch")
        layer = quant_core.linear(stored(device=device), CONFIG, backend, in_features=200, out_features=100)
        x = torch.randn(2, 3, 200, device=device)
        assert error(layer(x), whole(torch.nn.functional.pad(x, (0, 56)))[..., :100]) < 1e-3
        assert layer(x[:, :0]).shape == (2, 0, 100)
        with pytest.raises(ValueError, match="must be 200"):
            layer(x[..., :199])

    def test_casts_and_copies_keep_the_values(self, device, backend):
        layer = quant_core.linear(stored(device=device), CONFIG, backend)
        before = layer(X.to(device))
        layer = copy.deepcopy(layer.bfloat16().to(torch.float64).float())
        assert all(torch.equal(layer.state_dict()[name].cpu(), tensor) for name, tensor in stored().items())
        assert torch.equal(layer(X.to(device)), before)

    @pytest.mark.parametrize("assign", [False, True])
    def test_new_tensors_are_used(self, device, backend, assign):
        layer = quant_core.linear(
            stored(device=device) | {"suh": torch.zeros(256, device=device).half()}, CONFIG, backend
        )
        layer(X.to(device))
        layer.load_state_dict(stored(device=device), assign=assign)
        assert error(layer(X.to(device)), Y) < 1.5e-3

    def test_torch_defaults_play_no_part(self, device, backend):
        tensors, x = stored(device=device), X.to(device)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"), torch.autocast(device, dtype=torch.bfloat16):
                y = quant_core.linear(tensors, CONFIG, backend)(x)
        finally:
            torch.set_default_dtype(torch.float32)
        assert error(y, Y) < 1.5e-3

    def test_activations_beyond_float16(self, device, backend):
        tensors = {name: tensor for name, tensor in stored(device=device).items() if name != "bias"}
        layer, x = quant_core.linear(tensors, CONFIG, backend), X.to(device, torch.bfloat16)
        assert error(layer(x * 2**40), layer(x).double() * 2**40) < 1e-3


@needs_gpu
def test_a_layer_follows_its_tensors_to_the_gpu():
    layer = quant_core.linear(stored(), CONFIG).cuda()
    assert error(layer(X.cuda()), Y) < 1.5e-3
    with pytest.raises((ValueError, RuntimeError), match="cpu"):
        layer(X)


def test_legacy_signs_are_read():
    signs = {"su": torch.tensor([5] * 16, dtype=torch.int16), "sv": torch.tensor([-32768] * 8, dtype=torch.int16)}
    suh, svh = torch.ones(16, 16), torch.ones(8, 16)
    suh[:, [0, 2]] = svh[:, 15] = -1
    trellis = {"trellis": stored()["trellis"]}
    modern = quant_core.linear(trellis | {"suh": suh.flatten().half(), "svh": svh.flatten().half()}, CONFIG)
    assert torch.equal(quant_core.linear(trellis | signs, CONFIG)(X), modern(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trellis": None}, "'trellis' is missing"),
        ({"svh": None}, "'svh' is missing"),
        ({"suh": torch.ones(128).half()}, r"must be torch.float16 \[256\]"),
        ({"suh": torch.ones(256).bfloat16()}, "bfloat16"),
        ({"suh": torch.full((256,), torch.nan).half()}, "not finite"),
        ({"trellis": torch.zeros(16, 8, 72, dtype=torch.int16)}, r"16 \* bits"),
        ({"trellis": torch.zeros(16, 8, 64, dtype=torch.int32)}, "int32"),
        ({"trellis": torch.zeros(16, 8, 40, dtype=torch.int16), "mul1": None}, "only with the 'mul1'"),
        ({"mcg": torch.tensor(MARKERS["mcg"], dtype=torch.int32)}, "both"),
        ({"mul1": torch.tensor(7, dtype=torch.int32)}, "holds 7"),
        ({"weight": torch.zeros(2)}, "'weight' is not a tensor of an EXL3 layer"),
    ],
)
def test_bad_tensors_are_named(change, message):
    tensors = {name: tensor for name, tensor in (stored() | change).items() if tensor is not None}
    with pytest.raises(QuantError, match=f"layers.3: .*{message}"):
        quant_core.linear(tensors, CONFIG, name="layers.3")


def broken_import():
    raise ImportError("undefined symbol")


def declining(_device):
    return "the driver is too old"


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (None, "not installed.*pip install"),
        (broken_import, "undefined symbol"),
        (lambda: types.SimpleNamespace(INTERFACE=1), "0.1.0 is too old"),
        (lambda: types.SimpleNamespace(INTERFACE=99), "interface 99"),
        (lambda: types.SimpleNamespace(INTERFACE=1, unavailable_reason=declining), "driver is too old"),
    ],
)
def test_unusable_kernels_fall_back_once_or_raise_if_forced(monkeypatch, caplog, load, reason):
    version = "0.1.0" if "0.1.0" in reason else "0.10.1"
    entries = (
        [types.SimpleNamespace(load=load, value="kernels", dist=types.SimpleNamespace(version=version))] if load else []
    )
    monkeypatch.setattr(metadata, "entry_points", lambda **_: entries)
    monkeypatch.setattr(_kernels, "find", _kernels.find.__wrapped__)
    _backends.announce_fallback.cache_clear()
    with caplog.at_level(logging.WARNING, "quant_core"):
        assert all(error(quant_core.linear(stored(), CONFIG)(X), Y) < 1.5e-3 for _ in range(2))
    assert len(caplog.records) == 1
    with pytest.raises(QuantError, match=reason):
        quant_core.linear(stored(), CONFIG, "exl3")
