"""Quantize, load and generate, for models of many shapes."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import ARCHITECTURES, build, edit_tensors, error, needs_gpu, save, token_ids
from transformers import AutoConfig, AutoModelForCausalLM

import quant_core
from quant_core import EXL3, QuantError
from quant_core.formats import _exl3
from quant_core.models._experts import SplitExperts

HELD_OUT = token_ids(4, 32, seed=1)


def round_trip(model, tmp_path, method=None, saving=None, **options):
    options = {"calibration": token_ids(), "device": "cpu", "progress": False} | options
    report = quant_core.quantize(
        save(model, tmp_path / "in", **saving or {}), tmp_path / "out", method or EXL3(6), **options
    )
    return report, quant_core.load(tmp_path / "out", options["device"])


def logit_error(quantized, model):
    """Of the median position: where a router's choice flips, a position differs by more than rounding."""
    found, expected = quantized(HELD_OUT.to(quantized.device)).logits.float().cpu(), model(HELD_OUT).logits.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).detach().median())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_quantize_load_and_generate(tmp_path, kind, device):
    model = build(kind).to(torch.bfloat16 if device == "cuda" else torch.float32)
    report, quantized = round_trip(model, tmp_path, calibration=None, rows=16, seq_len=64, device=device)
    assert logit_error(quantized, model) < 0.08
    assert all(module.error < 5e-4 and module.tokens and module.damping for module in report.modules)
    plain = [name for name, weight in quantized.named_parameters() if weight.ndim > 1 and min(weight.shape) > 3]
    assert [name for name in plain if re.search(r"\.\d+\.|head", name)] == []

    prompt = HELD_OUT[:1, :6].to(device)
    generated = quantized.generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    assert generated.shape == (1, 12)
    automatic = AutoModelForCausalLM.from_pretrained(tmp_path / "out").to(device)
    assert torch.equal(automatic(prompt).logits, quantized(prompt).logits)
    quantized.save_pretrained(tmp_path / "again")
    assert (
        load_file(tmp_path / "again/model.safetensors").keys() == load_file(tmp_path / "out/model.safetensors").keys()
    )


def test_the_loaded_model_is_the_decoded_one(tmp_path):
    model = build("qwen2")
    report, quantized = round_trip(model, tmp_path, EXL3(2.75))
    assert {module.bits for module in report.modules} >= {2.5, 3, 6}
    for module in report.modules:
        layer, plain = quantized.get_submodule(module.name), model.get_submodule(module.name)
        plain.weight.copy_(_exl3.read(layer.state_dict(), plain.in_features, plain.out_features).matrix().T)
    assert error(quantized(HELD_OUT).logits, model(HELD_OUT).logits) < 3e-3


def test_drift_correction_lowers_the_error_of_the_whole_model(tmp_path):
    model = build(num_hidden_layers=3)
    options = {"calibration": token_ids(64), "head_bits": 16}
    corrected, plain = (round_trip(model, tmp_path / str(d), EXL3(3, drift=d), **options)[1] for d in (0.5, 0))
    assert logit_error(corrected, model) < 0.97 * logit_error(plain, model)


@pytest.mark.parametrize(
    ("kind", "saving", "stored"),
    [
        ("mixtral", {}, "block_sparse_moe.experts.2.w3"),
        ("mixtral", {"save_original_format": False}, "mlp.experts.2.up_proj"),
        ("qwen3_moe", {"save_original_format": False}, "mlp.experts.2.up_proj"),
    ],
)
def test_experts_are_stored_one_by_one(tmp_path, kind, saving, stored):
    model = build(kind, num_hidden_layers=1)
    _, quantized = round_trip(model, tmp_path, saving=saving, head_bits=16)
    keys = load_file(tmp_path / "out/model.safetensors").keys()
    assert f"model.layers.0.{stored}.trellis" in keys
    assert all(key.endswith(("trellis", "suh", "svh", "mul1")) for key in keys if "experts" in key)
    assert logit_error(quantized, model) < 0.05
    edit_tensors(tmp_path / "out", lambda t: [t.pop(key) for key in keys if stored in key])
    with pytest.raises(QuantError, match="experts must all be quantized"):
        quant_core.load(tmp_path / "out")


def test_an_expert_that_saw_no_token(tmp_path):
    model = build("gpt_oss")
    model.model.layers[0].mlp.router.bias[1] = -1e4
    report, quantized = round_trip(model, tmp_path)
    idle = [module for module in report.modules if "layers.0.mlp.experts.1." in module.name]
    assert [(module.tokens, module.fallback) for module in idle] == [
        (0, "saw no token: quantized without calibration")
    ] * 3
    assert any("3 of" in note and "saw no token" in note for note in report.notes)
    x, experts = torch.randn(5, 96), model.model.layers[0].mlp.experts
    routing = torch.ones(5, 1).long(), torch.ones(5, 1)
    assert error(quantized.model.layers[0].mlp.experts(x, *routing), experts(x, *routing)) < 0.05


def test_skipped_modules_and_experts_stay_as_they_were(tmp_path):
    model = build("qwen3_moe")
    _, quantized = round_trip(model, tmp_path, overrides=[r"layers\.0\.mlp:skip", "k_proj:skip", "o_proj:bits=8"])
    assert [isinstance(layer.mlp.experts, SplitExperts) for layer in quantized.model.layers] == [False, True]
    assert torch.equal(quantized.model.layers[1].self_attn.k_proj.weight, model.model.layers[1].self_attn.k_proj.weight)
    assert quantized.model.layers[1].self_attn.o_proj.bits == 8
    assert logit_error(quantized, model) < 0.05


@pytest.mark.parametrize("stored_as", ["model.embed_tokens.weight", "lm_head.weight"])
@pytest.mark.parametrize("head_bits", [None, 6])
def test_a_tied_head_stays_tied_or_is_untied_throughout(tmp_path, head_bits, stored_as):
    model = build("qwen3", num_hidden_layers=1)
    edit_tensors(save(model, tmp_path / "in"), lambda t: t.update({stored_as: t.pop("model.embed_tokens.weight")}))
    quant_core.quantize(tmp_path / "in", tmp_path / "out", EXL3(6), token_ids(), head_bits=head_bits, progress=False)
    config, tensors = (
        json.loads((tmp_path / "out/config.json").read_text()),
        load_file(tmp_path / "out/model.safetensors"),
    )
    assert config["tie_word_embeddings"] == (head_bits is None) == ("lm_head.trellis" not in tensors)
    assert len(tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}) == 1
    assert logit_error(quant_core.load(tmp_path / "out"), model) < 0.05


def test_a_checkpoint_without_the_base_model_prefix(tmp_path):
    model = build("gpt2", num_hidden_layers=1)
    edit_tensors(
        save(model, tmp_path / "in"), lambda t: t.update({k.removeprefix("transformer."): t.pop(k) for k in list(t)})
    )
    quant_core.quantize(tmp_path / "in", tmp_path / "out", EXL3(6), token_ids(), progress=False)
    assert "h.0.attn.c_attn.trellis" in load_file(tmp_path / "out/model.safetensors")
    assert logit_error(quant_core.load(tmp_path / "out"), model) < 0.05


def test_ragged_rows_count_only_their_tokens(tmp_path):
    ids = token_ids(6, 40)
    mask = torch.arange(40) < torch.tensor([40, 1, 17, 17, 30, 5])[:, None]
    report, _ = round_trip(build(num_hidden_layers=1), tmp_path, calibration={"input_ids": ids, "attention_mask": mask})
    assert {module.tokens for module in report.modules} == {110}
    assert any("110 calibration tokens are few" in note for note in report.notes)


@pytest.mark.parametrize(
    ("broken", "calibration", "message"),
    [
        ("mlp.up_proj.weight", token_ids(), "layers.0.mlp.up_proj.weight holds NaN"),
        ("post_attention_layernorm.weight", token_ids(), "post_attention_layernorm.weight holds NaN"),
        ("mlp.up_proj.weight", None, "layers.0.mlp.up_proj.weight holds NaN"),
    ],
)
def test_nan_stops_the_run_and_is_named(tmp_path, broken, calibration, message):
    model = build()
    model.model.layers[0].get_parameter(broken).view(-1)[3] = torch.nan
    with pytest.raises(QuantError, match=message):
        round_trip(model, tmp_path, calibration=calibration)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_nan_in_a_weight_that_stays_on_disk_is_named_too(tmp_path):
    model = build()
    model.model.embed_tokens.weight[0, 0] = torch.nan
    with pytest.raises(QuantError, match=r"embed_tokens\.weight holds NaN"):
        round_trip(model, tmp_path)


def test_activations_that_overflow_stop_the_run(tmp_path):
    model = build()
    model.model.layers[0].post_attention_layernorm.weight[3] = 1e30
    with pytest.raises(QuantError, match=r"layers.0.mlp.gate_proj: its inputs .* overflow"):
        round_trip(model, tmp_path)


def test_integer_weights_are_refused(tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(save(build(), tmp_path / "in"), lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    with pytest.raises(QuantError, match=f"{name} is stored as integers"):
        quant_core.quantize(tmp_path / "in", tmp_path / "out")


def test_a_subclass_of_linear_that_only_multiplies(tmp_path):
    config = AutoConfig.for_model("falcon", vocab_size=260, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(config).eval()
    report, quantized = round_trip(model, tmp_path)
    assert len(report.modules) == 4
    assert logit_error(quantized, model) < 0.05


def test_a_layer_whose_weight_the_model_reads_itself_is_refused(tmp_path):
    model = build("mamba", num_hidden_layers=1, tie_word_embeddings=False)
    with pytest.raises(QuantError, match=r"reads lm_head.weight itself.*'lm_head\$:skip'"):
        round_trip(model, tmp_path)
