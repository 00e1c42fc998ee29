"""Whole runs of the integer methods, and what vLLM needs of their output."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import ARCHITECTURES, build, error, needs_gpu, save, token_ids
from transformers import AutoModelForCausalLM

import quant_core
from quant_core import GPTQ, RTN, QuantError

IDS = token_ids(4, 32, seed=1)
ALIGNED = {
    "hidden_size": 192,
    "intermediate_size": 256,
    "head_dim": 32,
    "vocab_size": 288,
    "moe_intermediate_size": 128,
}


def run(model, folder, method, saving=None, **options):
    options = {"calibration": token_ids(32), "device": "cpu", "progress": False} | options
    return quant_core.quantize(save(model, folder / "in", **saving or {}), folder / "out", method, **options)


def median_error(found, expected):
    found, expected = found(IDS.to(found.device)).logits.float().cpu(), expected(IDS).logits.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).detach().median())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", [*ARCHITECTURES, "mixtral-fused"])
def test_quantize_load_and_export_to_floats(tmp_path, kind, device):
    model, saving = build(kind.removesuffix("-fused")), {"save_original_format": "fused" not in kind}
    overrides = [r"\.1\.(self_)?att:group_size=-1"]
    run(model, tmp_path, GPTQ(8, group_size=32), saving, device=device, head_bits=8, overrides=overrides)
    quantized = quant_core.load(tmp_path / "out", device)
    assert median_error(quantized, model) < 0.03
    assert quantized.generate(IDS[:1, :6].to(device), max_new_tokens=3, min_new_tokens=3).shape == (1, 9)
    quant_core.export(tmp_path / "out", tmp_path / "float", "float")
    plain, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "float", output_loading_info=True)
    assert not any(loading.values())
    assert median_error(quantized, plain) < 1e-3  # biases were rounded once, scales never


def test_the_methods_rank_as_they_should(tmp_path):
    model, errors = build(num_hidden_layers=3), []
    for number, method in enumerate([GPTQ(3), GPTQ(3, drift=0, search=False), RTN(3)]):
        report = run(model, tmp_path / str(number), method, calibration=token_ids(64))
        errors.append(median_error(quant_core.load(tmp_path / str(number) / "out", "cpu"), model))
    assert errors == sorted(errors)
    assert {module.tokens for module in report.modules} == {0}
    assert "lm_head" in report.kept


def vllm_settings(config, name):
    """What vLLM 0.35 takes for one of its own modules: the first rule in the file's order."""
    for rule, changes in config.get("dynamic", {}).items():
        if re.match(re.sub(r"^[+-]:", "", rule), name):
            return None if rule.startswith("-:") else config | changes
    return config


@pytest.mark.parametrize(
    ("kind", "bits", "options"),
    [
        ("llama", 4, {}),
        ("llama", 5.5, {"head_bits": 8, "overrides": [r"0\.mlp\.(gate|up):skip", "o_proj:group_size=-1"]}),
        ("qwen3_moe", 4, {"overrides": [r"1\.mlp\.experts:bits=8", "experts:group_size=32"]}),
    ],
)
def test_the_output_follows_vllm_s_rules(tmp_path, kind, bits, options):
    report = run(build(kind, **ALIGNED), tmp_path, GPTQ(bits), **options)
    assert not any("vLLM" in note for note in report.notes)
    assert any("Groups of 128 do not divide 192 inputs" in note for note in report.notes)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config == json.loads((tmp_path / "out/quantize_config.json").read_text())
    assert (config["quant_method"], config["lm_head"]) == ("gptq", "head_bits" in options)
    tensors = load_file(tmp_path / "out/model.safetensors")
    for name in {key.rpartition(".")[0] for key in tensors if "_proj" in key or key == "lm_head.qweight"}:
        fused = re.sub(r"\b(gate|up)_proj", "gate_up_proj", re.sub(r"\b[qkv]_proj", "qkv_proj", name))
        own = vllm_settings(config, re.sub(r"(?<=experts).*", "", fused))
        assert (own is None) == (f"{name}.weight" in tensors)
        if own:
            words, scales, zeros, groups = (tensors[f"{name}.{s}"] for s in ("qweight", "scales", "qzeros", "g_idx"))
            assert (own["sym"], own["desc_act"], words.dtype, scales.dtype) == (True, False, torch.int32, torch.float16)
            assert own["group_size"] in (-1, 32, 64, 128)
            size = len(groups) if own["group_size"] == -1 else own["group_size"]
            assert (len(words) * 32 / own["bits"], len(scales) * size) == (len(groups), len(groups))
            assert torch.equal(groups, torch.arange(len(groups)) // size)
            assert zeros.unique().tolist() == [{4: 0x77777777, 8: 0x7F7F7F7F}[own["bits"]]]


@pytest.mark.parametrize(
    ("method", "overrides", "words"),
    [
        (RTN(sym=False), [], "--format compressed-tensors (or awq)"),
        (RTN(3), [], "--format compressed-tensors"),
        (GPTQ(act_order="g_idx"), [], "Use static groups"),
        (RTN(), ["k_proj:bits=8"], "all parts of a fused layer"),
    ],
)
def test_what_vllm_cannot_load_is_said(tmp_path, method, overrides, words):
    report = run(build(num_hidden_layers=1, **ALIGNED), tmp_path, method, overrides=overrides)
    assert any(words in note for note in report.notes)
    expected = quant_core.load(tmp_path / "out", "cpu")(IDS).logits
    for form in re.findall(r"compressed-tensors|awq", words):  # and the advice works, on mixed group sizes too
        quant_core.export(tmp_path / "out", tmp_path / form, form)
        assert error(quant_core.load(tmp_path / form, "cpu")(IDS).logits, expected) < 1e-5


def test_exports_tell_other_programs_of_routers_and_plain_experts(tmp_path):
    run(build("qwen3_moe", **ALIGNED), tmp_path, RTN(group_size=64), overrides=[r"0\.mlp\.experts:skip"])
    configs = {}
    for form in ("awq", "compressed-tensors"):
        quant_core.export(tmp_path / "out", tmp_path / form, form)
        configs[form] = json.loads((tmp_path / form / "config.json").read_text())["quantization_config"]
    for name, plain in (("1.mlp.gate", True), ("0.mlp.experts.2.up_proj", True), ("1.mlp.experts.2.up_proj", False)):
        name = f"model.layers.{name}"
        assert (
            any(re.match(rule.removeprefix("re:"), name) for rule in configs["compressed-tensors"]["ignore"]) == plain
        )
        assert any(part in name for part in configs["awq"]["modules_to_not_convert"]) == plain


def test_one_asymmetric_layer_makes_the_whole_file_v2(tmp_path):
    run(build(num_hidden_layers=1), tmp_path, RTN(), overrides=["down_proj:sym=false"])
    assert json.loads((tmp_path / "out/quantize_config.json").read_text())["format"] == "gptq_v2"
    assert quant_core.load(tmp_path / "out", "cpu")(IDS).logits.isfinite().all()
    with pytest.raises(QuantError, match="one format"):
        run(build(), tmp_path / "other", RTN(format="gptq"), overrides=["down_proj:format=gptq_v2"])
