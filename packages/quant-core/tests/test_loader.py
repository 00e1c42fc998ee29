import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import FIXTURES, PATHS, build, edit_config, edit_tensors, error, save
from transformers import AutoModelForCausalLM

import quant_core
from quant_core import QuantError

MODELS = ["llama-k4-mul1", "llama-k2.5-mul1", "llama-padded-tied-k3-mcg"]
LAYER = "model.layers.1.mlp.up_proj"
LOADERS = [quant_core.load, AutoModelForCausalLM.from_pretrained]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / MODELS[2], tmp_path / "model")


def logit_error(model, name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    with torch.no_grad():
        return error(model(expected["input_ids"].to(model.device)).logits, expected["logits"])


@pytest.mark.parametrize(("device", "backend"), PATHS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_exllamav3(name, dtype, device, backend):
    model = quant_core.load(FIXTURES / name, device, dtype, backend)
    assert model.get_submodule(LAYER).backend == backend
    assert logit_error(model, name) < 5e-3


@pytest.mark.parametrize(("device", "backend"), PATHS)
def test_a_whole_model_compiles_into_one_graph(device, backend):
    model = quant_core.load(FIXTURES / MODELS[2], device, torch.float32, backend)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    ids = torch.arange(5, device=device)[None]
    with torch.no_grad():
        assert error(compiled(ids, use_cache=False).logits, model(ids).logits) < 1e-3


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"device_map": "cpu"}])
def test_from_pretrained_opens_and_saves_identical_tensors(tmp_path, options):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / MODELS[0], **options)
    assert logit_error(model, MODELS[0]) < (3e-2 if "dtype" in options else 5e-3)
    model.save_pretrained(tmp_path)
    before, after = (load_file(path / "model.safetensors") for path in (FIXTURES / MODELS[0], tmp_path))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items() if not name.endswith(".weight"))
    assert logit_error(quant_core.load(tmp_path), MODELS[0]) < 3e-2


def test_a_packed_head_overrides_a_stale_tie(folder):
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    assert logit_error(quant_core.load(folder), MODELS[2]) < 5e-3


def rename(tensors):
    for name in [name for name in tensors if name.startswith(LAYER)]:
        tensors[name.replace("up_proj", "upper")] = tensors.pop(name)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.trellis"), "up_proj: the tensor 'trellis' is missing"),
        (lambda t: t.pop(f"{LAYER}.suh"), "up_proj: the tensor 'suh' is missing"),
        (lambda t: t.pop(f"{LAYER}.mcg"), "'mcg' is listed in the config but missing"),
        (lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        (rename, f"lacks {LAYER}.weight"),
        (
            lambda t: t.update({f"{LAYER}.trellis": t[f"{LAYER}.trellis"][:8].clone()}),
            r"must be torch.int16 \[16, 32, 48\]",
        ),
        (lambda t: t.update({f"{LAYER}.trellis": t[f"{LAYER}.trellis"].int()}), "is torch.int32"),
        (lambda t: t[f"{LAYER}.svh"].fill_(torch.inf), "not finite"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \[3\]"),
        (lambda t: t.update({"model.embed_tokens.trellis": torch.zeros(3)}), "quantized embeddings are not supported"),
    ],
)
def test_damaged_tensors_raise(folder, loader, damage, message):
    edit_tensors(folder, damage)
    with pytest.raises(QuantError, match=message):
        loader(folder)


def point_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[" * 100000), "not valid JSON"),
        (lambda f: edit_config(f, lambda c: c.update(model_type="mine")), "own code is never run"),
        (lambda f: edit_config(f, lambda c: c.update(hidden_size="wide")), "config.json is not valid"),
        (lambda f: edit_config(f, lambda c: c.update(hidden_act="SILU")), "does not know 'SILU'"),
        (lambda f: edit_config(f, lambda c: c.pop("quantization_config")), "no quantization_config"),
        (lambda f: edit_config(f, lambda c: c.update(quantization_config={"quant_method": "hqq"})), "'hqq'"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "cannot read"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights are never read"),
        (point_outside, "not a safetensors file of this folder"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_damaged_folders_raise(folder, damage, message):
    damage(folder)
    with pytest.raises(QuantError, match=message):
        quant_core.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(folder, encoding):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    generation = folder / "generation_config.json"
    generation.write_text(json.dumps({"eos_token_id": [2, 7]}), encoding=encoding)
    assert logit_error(model := quant_core.load(folder), MODELS[2]) < 5e-3
    assert model.generation_config.eos_token_id == [2, 7]
    generation.unlink()
    assert quant_core.load(folder).generation_config.eos_token_id == model.config.eos_token_id


def test_plain_models_load_as_strictly(tmp_path):
    model = build()
    ids = torch.arange(9)[None]
    assert torch.equal(quant_core.load(save(model, tmp_path), "cpu")(ids).logits, model(ids).logits)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{LAYER}.weight"))
    with pytest.raises(QuantError, match=f"lacks {LAYER}.weight"):
        quant_core.load(tmp_path)


@pytest.mark.parametrize(
    "options", [{"backend": "marlin"}, {"dtype": torch.int8}, {"device": "cuda:99"}, {"device": "x"}]
)
def test_bad_options_raise(options):
    with pytest.raises(QuantError, match=next(iter(options))):
        quant_core.load(FIXTURES / MODELS[0], **options)
