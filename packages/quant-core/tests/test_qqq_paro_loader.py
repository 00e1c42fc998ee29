"""QQQ and ParoQuant folders that GPTQModel wrote, and their layouts against the definitions."""

import json
import math
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import FIXTURES, edit_config, edit_tensors, error, needs_gpu

import quant_core
from quant_core import QuantError, _kernels
from quant_core.formats import _adapter, _paro, _qqq
from quant_core.runtime import _backends

ROOT = FIXTURES / "qqq-paro"
QQQ, PER_CHANNEL, PARO = NAMES = ["qqq-4bit-g128", "qqq-4bit-perchannel", "paroquant-4bit-g128"]
LAYER = "model.layers.1.mlp.down_proj"
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def layer_tensors(name):
    stored = load_file(ROOT / name / "model.safetensors")
    return {key.removeprefix(f"{LAYER}."): tensor for key, tensor in stored.items() if key.startswith(LAYER)}


def as_the_writer_loads_it(tensors):
    tensors.update({key: tensor.half().float() for key, tensor in tensors.items() if key.endswith("s_channel")})


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_the_writer_s(tmp_path, name):
    edit_tensors(folder := shutil.copytree(ROOT / name, tmp_path / name), as_the_writer_loads_it)
    expected = load_file(folder / "expected.safetensors")
    logits = quant_core.load(folder, "cpu")(expected["input_ids"]).logits
    assert error(logits, expected["logits"]) < (3e-3 if name == PARO else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_saving_gives_the_writer_s_tensors(tmp_path, name, device):
    model, expected = quant_core.load(ROOT / name, device, "float16"), load_file(ROOT / name / "expected.safetensors")
    # Rounding the activations magnifies any small difference.
    assert error(model(expected["input_ids"].to(device)).logits, expected["logits"]) < (5e-3 if name == PARO else 5e-2)
    model.save_pretrained(tmp_path)
    before, after = (load_file(path / "model.safetensors") for path in (ROOT / name, tmp_path))
    assert before.keys() == after.keys()
    assert all(after[key].dtype == tensor.dtype and torch.equal(after[key], tensor) for key, tensor in before.items())
    assert quant_core.load(tmp_path, device).get_submodule(LAYER).in_features == 256


@pytest.mark.parametrize("name", [QQQ, PER_CHANNEL])
def test_packing_qqq_gives_the_writer_s_words(name):
    weight = _qqq.read(tensors := layer_tensors(name))
    again = _qqq.pack(weight.codes(), weight.group_scales(), weight.channel_scales(), None).tensors()
    assert all(torch.equal(again[suffix].flatten(), tensor.flatten()) for suffix, tensor in tensors.items())


@pytest.mark.parametrize("device", DEVICES)
def test_a_padded_qqq_layer_rounds_each_token_by_itself(device):
    torch.manual_seed(0)
    codes, scales, bias = torch.randint(16, (40, 70), dtype=torch.uint8), torch.rand(70) / 100, torch.randn(70).half()
    tensors = {suffix: tensor.to(device) for suffix, tensor in _qqq.pack(codes, None, scales, bias).tensors().items()}
    layer = quant_core.linear(tensors, {"quant_method": "qqq"}, in_features=40, out_features=70)
    x = (torch.randn(3, 40) * torch.tensor([[1], [100], [0]])).half()
    unit = x.float().abs().amax(1, keepdim=True).clamp_min(1e-9) / 127
    expected = (x / unit).round() @ (16.0 * (codes.int() - 8)) * unit * scales + bias
    assert all(error(found, row) < 1e-3 for found, row in zip(layer(x.to(device)), expected, strict=True))
    assert all(torch.equal(tensor, tensors[suffix]) for suffix, tensor in layer.state_dict().items())


def test_the_rotation_turns_one_pair_after_another():
    rotation = _paro.read(layer_tensors(PARO)).rotation
    x = torch.randn(256, generator=torch.Generator().manual_seed(0))
    values = (x * rotation.channel_scales[0]).tolist()
    for places, angles in zip(rotation.pairs.tolist(), rotation.theta.tolist(), strict=True):
        for slot, angle in enumerate(angles):
            u, v = (place + 2 * slot // 128 * 128 for place in places[2 * slot : 2 * slot + 2])
            cos, sin = math.cos(angle), math.sin(angle)
            values[u], values[v] = values[u] * cos + values[v] * sin, values[v] * cos - values[u] * sin
    assert error(rotation.apply(x), torch.tensor(values)) < 1e-6


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        (QQQ, "s_group", None, "'s_group' is missing"),
        (QQQ, "s_group", lambda t: t[:1], r"'s_group' is .* must be .*\[2, 128\]"),
        (QQQ, "B", lambda t: t[1:], "'B' is"),
        (QQQ, "s_channel", lambda t: t * math.inf, "NaN or infinity"),
        (PARO, "theta", None, "'theta' is missing"),
        (PARO, "pairs", lambda t: t + 1, "once in every round"),
        (PARO, "pairs", lambda t: t // 2, "once in every round"),
        (PARO, "qweight", lambda t: t[2:], "do not make groups"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, name, suffix, change, message):
    def damage(tensors):
        tensor = tensors.pop(f"{LAYER}.{suffix}")
        tensors.update({f"{LAYER}.{suffix}": change(tensor)} if change else {})

    edit_tensors(folder := shutil.copytree(ROOT / name, tmp_path / name), damage)
    with pytest.raises(QuantError, match=f"{LAYER}.*{message}"):
        quant_core.load(folder, "cpu")


def test_a_config_with_a_rotation_of_the_whole_model_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / QQQ, tmp_path / QQQ)
    side = folder / "quantize_config.json"
    side.write_text(json.dumps(json.loads(side.read_text()) | {"rotation": "hadamard"}))
    edit_config(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(QuantError, match="sets rotation"):
        quant_core.load(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "base", "warns"), [(QQQ, "owner/original", True), (QQQ, f"C:\\{QQQ}", False), (PARO, "original", False)]
)
def test_an_adapter_for_the_original_meets_scaled_inputs(tmp_path, caplog, name, base, warns):
    a, b = _adapter.keys(LAYER)
    save_file({a: torch.ones(1, 256), b: torch.ones(128, 1)}, tmp_path / _adapter.WEIGHTS)
    config = _adapter.config(1, [LAYER]) | {"base_model_name_or_path": base}
    (tmp_path / _adapter.CONFIG).write_text(json.dumps(config), encoding="utf-16")
    quant_core.load(ROOT / name, "cpu", adapter=tmp_path)
    assert ("rescales linears' inputs" in caplog.text) == warns


@torch.inference_mode()
def test_a_rotation_is_learned_in_inference_mode():
    torch.manual_seed(0)
    module, x = torch.nn.Linear(32, 8), torch.randn(99, 32)
    assert error(quant_core.quantize_layer(module, x, quant_core.ParoQuant(steps=1))(x), module(x)) < 0.1


def layer_of(name, device="cpu", **options):
    tensors = {suffix: tensor.to(device) for suffix, tensor in layer_tensors(name).items()}
    return quant_core.linear(tensors, {"quant_method": name.split("-")[0]}, **options)


@pytest.mark.parametrize(("name", "title"), [(QQQ, "QQQ"), (PARO, "ParoQuant")])
def test_the_fallback_gives_its_reason(monkeypatch, name, title):
    layer, gpu, announced = layer_of(name), torch.device("cuda"), []
    monkeypatch.setattr(_backends, "announce_fallback", lambda *words: announced.append(words))
    layer(torch.ones(256))
    assert announced == [(title, "quant-machete is for GPUs")]
    older = _kernels.Kernels(types.SimpleNamespace(unavailable_reason=lambda _: None), version="0.2.0")
    monkeypatch.setattr(_kernels, "find", lambda _: older)
    assert f"quant-machete 0.2.0 has no kernels for {title}" in layer.choose("auto", gpu, None).reason
    with pytest.raises(QuantError, match=r"upgrade it to 0\.3"):
        layer.choose("machete", gpu, None)


@pytest.mark.parametrize("name", NAMES)
def test_the_native_engine_holds_the_file_s_tensors(monkeypatch, name):
    """Packing is torch's work, so it needs no GPU."""
    pytest.importorskip("quant_machete", reason="quant-machete is not installed")
    layers = [layer_of(name), layer_of(name)]
    assert layers[0].memory_bytes(layers[0].choice) == sum(tensor.nbytes for tensor in layers[0].buffers())
    monkeypatch.setattr("quant_core.runtime._engines._absence", lambda _: None)
    for layer in layers:
        layer.start("machete", None)
    assert layer.memory_bytes(layer.choice) == sum(tensor.nbytes for tensor in layer.buffers())
    assert layer.together([layers])
    saved = layer.state_dict()
    assert all(saved[key].dtype == t.dtype and torch.equal(saved[key], t) for key, t in layer_tensors(name).items())


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_agree_with_the_reference(name):
    reference, layer = layer_of(name, backend="torch"), layer_of(name).cuda()
    assert layer.backend == "machete"
    for rows, dtype in [(1, torch.float16), (9, torch.bfloat16), (200, torch.float16), (70, torch.float32)]:
        x, gradient = torch.randn(rows, 256).to(dtype), torch.randn(rows, 128).to(dtype)
        inputs = x.cuda().requires_grad_(), x.requires_grad_()
        found, expected = layer(inputs[0]), reference(x)
        torch.autograd.backward([found, expected], [gradient.cuda(), gradient])
        limit = max(torch.finfo(dtype).eps, 1e-5)
        assert error(found, expected) < limit
        assert error(inputs[0].grad, x.grad) < limit
    assert layer.cpu().backend == "torch"
    assert torch.equal(layer(x), expected)


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_siblings_share_their_launches_in_one_graph(name):
    model = quant_core.load(ROOT / name, "cuda", "float16", backend="machete")
    attention, ids = model.model.layers[0].self_attn, torch.arange(5, device="cuda")[None]
    assert attention.q_proj.team.product() is not None
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
