"""Folders that other tools wrote: loading, saving and exporting them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import FIXTURES, edit_config, edit_tensors, error, needs_gpu
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import quant_core
from quant_core import QuantError, _kernels
from quant_core.formats import _bits
from quant_core.models._checkpoint import Checkpoint
from quant_core.runtime._inspect import describe

ROOT = FIXTURES / "integer"
NAMES = sorted(path.name for path in ROOT.iterdir() if path.is_dir())
LAYER = "model.layers.1.mlp.up_proj"
FORMATS = {"gptq", "gptq_v2", "awq", "compressed-tensors"}


def logit_error(model, name):
    expected = load_file(ROOT / name / "expected.safetensors")
    with torch.no_grad():
        return error(model(expected["input_ids"].to(model.device)).logits, expected["logits"])


def limit(name):
    return 3e-3 if "awq" in name else 1e-5


def copy_of(name, tmp_path, change=None):
    """With a `change`, config.json alone holds the config."""
    folder = shutil.copytree(ROOT / name, tmp_path / "model")
    if change:
        (folder / "quantize_config.json").unlink(missing_ok=True)
        edit_config(folder, lambda config: change(config["quantization_config"]))
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", NAMES)
def test_logits_match_the_writer_s_and_saving_gives_its_tensors(tmp_path, name, device):
    assert logit_error(quant_core.load(ROOT / name, device, "float32", "torch"), name) < limit(name)
    assert logit_error(quant_core.load(ROOT / name, device, "bfloat16"), name) < 4e-2
    model = quant_core.load(ROOT / name, device, "float16")
    assert logit_error(model, name) < 5e-3
    model.save_pretrained(tmp_path)
    before, after = (load_file(path / "model.safetensors") for path in (ROOT / name, tmp_path))
    assert before.keys() == after.keys()
    assert all(after[key].dtype == tensor.dtype and torch.equal(after[key], tensor) for key, tensor in before.items())
    assert logit_error(quant_core.load(tmp_path, device, "float32"), name) < limit(name)
    assert "quant_core" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("name", ["v1-4bit-asym-descact-g32", "v1-dynamic"])
def test_a_whole_model_compiles_into_one_graph(name):
    model, ids = quant_core.load(ROOT / name, "cpu", "bfloat16"), torch.arange(3)[None]
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False)
    assert error(compiled.logits, model(ids).logits) < 1e-2


def test_transformers_keeps_its_own_entries():
    assert all(AUTO_QUANTIZER_MAPPING[name].__module__.startswith("transformers") for name in ("gptq", "awq"))


@pytest.mark.parametrize(
    ("name", "file", "config"),
    [
        (
            "v1-3bit-asym-g64",
            "quantize_config.json",
            {"WBits": "3", "Group_Size": 64, "sym": False, "damp_percent": 0.1},
        ),
        (
            "v2-4bit-asym-g64",
            "quantize_config.json",
            {"q_group_size": 64, "bits": 4, "sym": False, "checkpoint_format": "GPTQ_V2"},
        ),
        (
            "awq-gemm-4bit-g64",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"},
        ),
    ],
)
def test_early_files_with_other_keys_in_shards_and_without_g_idx(tmp_path, name, file, config):
    folder = copy_of(name, tmp_path, dict.clear)
    edit_config(folder, lambda own: own.pop("quantization_config"))
    (folder / file).write_text(json.dumps(config, indent=1), encoding="utf-16", newline="\r\n")
    tensors = {key: tensor for key, tensor in load_file(folder / "model.safetensors").items() if "g_idx" not in key}
    places = {key: f"{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert logit_error(quant_core.load(folder, "cpu"), name) < limit(name)


def test_autogptq_s_file_name(tmp_path):
    folder = copy_of(name := "v1-4bit-sym-g64", tmp_path)
    (folder / "expected.safetensors").unlink()
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    quant_core.load(folder, "cpu").save_pretrained(tmp_path / "again")
    assert logit_error(quant_core.load(tmp_path / "again", "cpu"), name) < 1e-5


def test_early_compressed_tensors_files(tmp_path):
    def unpacked(tensors):
        for key in [key for key in tensors if key.endswith("zero_point")]:
            tensors[key] = (_bits.unpack(tensors[key], 4, 8 * len(tensors[key])) - 8).to(torch.int8)

    folder = copy_of(name := "ct-w4a16-asym-g64", tmp_path, lambda own: own.update(sparsity_config={"format": "dense"}))
    edit_config(folder, lambda own: own.update(compression_config=own.pop("quantization_config")))
    edit_tensors(folder, unpacked)
    quant_core.load(folder, "cpu").save_pretrained(tmp_path / "again")
    assert logit_error(quant_core.load(tmp_path / "again", "cpu"), name) < 1e-5


def test_an_export_follows_the_side_file(tmp_path):
    side = copy_of("v2-4bit-asym-g64", tmp_path) / "quantize_config.json"
    quant_core.export(side.parent, tmp_path / "out", "awq")
    side.write_text(side.read_text().replace("gptq_v2", "gptq"))
    with pytest.raises(QuantError, match="other source"):
        quant_core.export(side.parent, tmp_path / "out", "awq")


def test_one_layer_follows_the_rule_for_its_name():
    config = json.loads((ROOT / "v1-dynamic/quantize_config.json").read_text())
    name, stored = "model.layers.0.mlp.down_proj", load_file(ROOT / "v1-dynamic/model.safetensors")
    tensors = {key.rpartition(".")[2]: tensor for key, tensor in stored.items() if key.startswith(name)}
    assert quant_core.linear(tensors, config, name=name).bits == 3
    with pytest.raises(QuantError, match="for the config's 4 bits"):
        quant_core.linear(tensors, config)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("v1-4bit-sym-g64", {"format": "gptq_v2"}, "zero points are those of gptq\\."),
        ("v1-4bit-sym-g64", {"group_size": 128}, r"group size 128, it must be torch.float16 \[2, 128\]"),
        ("v1-4bit-sym-g64", {"bits": "four"}, "whole number"),
        ("v1-4bit-sym-g64", {"group_size": 0}, "must be positive"),
        ("v1-4bit-sym-g64", {"format": "marlin"}, "its layout is 'marlin'"),
        ("v1-4bit-sym-g64", {"is_marlin_format": True}, "Marlin"),
        ("v1-4bit-sym-g64", {"dynamic": {"(": {}}}, "not a regular expression"),
        ("v1-4bit-sym-g64", {"dynamic": ["a"]}, "must be a JSON object"),
        ("v1-4bit-sym-g64", {"quant_method": "bitsandbytes"}, "this release runs"),
        ("awq-gemm-4bit-g64", {"format": None, "checkpoint_format": None, "version": "gemv"}, "'gemv'"),
        ("ct-w4a16-sym-g128", {"kv_cache_scheme": {"num_bits": 8}}, "attention cache"),
        ("ct-w4a16-sym-g128", {"config_groups": {"a": {"input_activations": {"num_bits": 8}}}}, "activations"),
    ],
)
def test_bad_configs_are_named(tmp_path, name, change, message):
    with pytest.raises(QuantError, match=message):
        quant_core.load(copy_of(name, tmp_path, lambda config: config.update(change)))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("v1-4bit-sym-g64", lambda t: t.pop(f"{LAYER}.qweight"), "'qweight' is missing"),
        ("v1-4bit-sym-g64", lambda t: t.pop(f"{LAYER}.qzeros"), "'qzeros' is missing"),
        ("v1-4bit-sym-g64", lambda t: t[f"{LAYER}.g_idx"].fill_(2), "groups outside 0 to 1"),
        ("v1-4bit-sym-g64", lambda t: t[f"{LAYER}.scales"].fill_(torch.nan), "NaN"),
        ("v1-4bit-sym-g64", lambda t: t.update({f"{LAYER}.qweight": t[f"{LAYER}.qweight"].long()}), "torch.int64"),
        ("v1-4bit-asym-descact-g32", lambda t: t.pop(f"{LAYER}.g_idx"), "'g_idx' is missing"),
        ("ct-w4a16-asym-g64", lambda t: t.pop(f"{LAYER}.weight_zero_point"), "'weight_zero_point' is missing"),
        ("ct-w4a16-asym-g64", lambda t: t[f"{LAYER}.weight_shape"].add_(1), r"must hold \[256, 128\]"),
    ],
)
def test_damaged_tensors_raise(tmp_path, name, damage, message):
    edit_tensors(folder := copy_of(name, tmp_path), damage)
    with pytest.raises(QuantError, match=f"up_proj: .*{message}"):
        quant_core.load(folder)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("v1-4bit-sym-g64", {}),
        ("awq-gemm-4bit-g64", {"gptq": "asymmetric"}),
        ("ct-w4a16-asym-g64", {"gptq": "asymmetric"}),
        ("v1-dynamic", {"awq": "no 3-bit layers"}),
        ("v1-4bit-asym-descact-g32", {"gptq": "asymmetric", "awq": "g_idx", "compressed-tensors": "g_idx"}),
        ("planar-5bit-asym-g64", dict.fromkeys(("gptq", "gptq_v2", "awq"), "no 5-bit layers")),
    ],
)
def test_export_is_exact_or_refused(tmp_path, name, refused):
    ids = torch.arange(9)[None]
    expected = quant_core.load(ROOT / name, "cpu", backend="torch")(ids).logits
    for form in FORMATS - refused.keys():
        quant_core.export(ROOT / name, tmp_path / form, form)
        assert torch.equal(quant_core.load(tmp_path / form, "cpu", backend="torch")(ids).logits, expected)
    for form, reason in refused.items():
        with pytest.raises(QuantError, match=f"_proj: .*{reason}"):
            quant_core.export(ROOT / name, tmp_path / form, form)
    assert {path.name for path in tmp_path.iterdir()} == FORMATS - refused.keys()


@pytest.mark.parametrize(
    ("name", "form"),
    [("awq-gemm-4bit-g64", "awq"), ("v1-4bit-sym-g64", "gptq"), ("ct-w4a16-asym-g64", "compressed-tensors")],
)
def test_there_and_back_gives_the_writer_s_tensors(tmp_path, name, form):
    quant_core.export(ROOT / name, tmp_path / "there", "gptq_v2")
    for _ in range(2):  # the second time changes nothing
        quant_core.export(tmp_path / "there", tmp_path / "back", form)
    before, after = (load_file(path / "model.safetensors") for path in (ROOT / name, tmp_path / "back"))
    assert {key: (t.dtype, t.tolist()) for key, t in before.items()} == {
        key: (t.dtype, t.tolist()) for key, t in after.items()
    }
    with pytest.raises(QuantError, match="other format"):
        quant_core.export(tmp_path / "there", tmp_path / "back", "float")


def test_scales_that_float16_cannot_hold_are_refused(tmp_path):
    key = f"{LAYER}.weight_scale"
    edit_tensors(folder := copy_of("ct-w4a16-sym-g128", tmp_path), lambda t: t.update({key: t[key].float() * 1.0001}))
    with pytest.raises(QuantError, match="float16 scales"):
        quant_core.export(folder, tmp_path / "out", "gptq")


@pytest.mark.parametrize("source", [ROOT / "v1-dynamic", FIXTURES / "llama-padded-tied-k3-mcg"])
def test_plain_floats_open_without_us(tmp_path, source):
    quant_core.export(source, tmp_path, "float")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(9)[None]
    assert (type(model.lm_head), model.dtype) == (torch.nn.Linear, torch.float16)
    assert error(model.float()(ids).logits, quant_core.load(source, "cpu")(ids).logits) < 3e-3
    assert not list(tmp_path.glob("quanti*"))


@pytest.mark.skipif(
    bool(_kernels.find("machete").unavailable_reason(torch.device("cuda"))), reason="needs quant-machete and a GPU"
)
@pytest.mark.parametrize("name", NAMES)
def test_machete_is_chosen_on_a_gpu_and_inspect_knows_its_memory(name):
    model = quant_core.load(ROOT / name, "cuda", "float16")
    assert logit_error(model, name) < 5e-3
    for entry in describe(Checkpoint(ROOT / name), model.device)["layers"]:
        if "group_size" in entry:
            layer = model.get_submodule(entry["name"])
            assert (layer.backend, entry["backend"]) == ("machete", "machete")
            assert sum(buffer.nbytes for buffer in layer.buffers()) == entry["memory_bytes"]
    ids = torch.arange(20, device="cuda")[None]
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False)
        torch.compiler.reset()
        assert error(compiled.logits, model(ids).logits) < 2e-3


def test_a_forced_backend_that_cannot_run_raises():
    with pytest.raises(QuantError, match="machete backend cannot run on cpu"):
        quant_core.load(ROOT / NAMES[0], "cpu", backend="machete")
