"""What a run writes, and what it refuses to touch."""

import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tiny_models import build, edit_tensors, save, token_ids

import quant_core
from quant_core import EXL3, QuantError
from quant_core.pipeline import _output, _shards

ALIGNED = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4, "vocab_size": 384}
EIGHT_BITS = torch.arange(3.0).to(torch.float8_e4m3fn)
SIDE_FILES = {
    "LICENSE": b"terms\r\n",
    "preprocessor_config.json": b"{ }",
    "additional_chat_templates/tools.jinja": b"x",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save(build(num_hidden_layers=1, **ALIGNED), tmp_path_factory.mktemp("source"))
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.extra": torch.arange(5), "a.extra": EIGHT_BITS}))
    for name, content in (SIDE_FILES | {"quantize_config.json": b"{}", "pytorch_model.bin": b"old"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def run(source, out, method=None, **options):
    return quant_core.quantize(source, out, method, **{"calibration": token_ids(), "progress": False} | options)


@pytest.fixture(scope="module")
def result(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("result")  # an empty folder is taken over
    return out, run(source, out)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_side_files_and_unknown_tensors_are_carried(source, result):
    before, after = contents(source), contents(result[0])
    assert before.keys() - after.keys() == {"quantize_config.json", "pytorch_model.bin"}
    assert after.keys() - before.keys() == {"quantization_config.json", "quant_report.json"}
    assert all(after[name] == before[name] for name in (*SIDE_FILES, "tokenizer.json", "generation_config.json"))
    assert load_file(result[0] / "model.safetensors")["mtp.extra"].tolist() == [0, 1, 2, 3, 4]
    assert repr(load_file(result[0] / "model.safetensors")["a.extra"]) == repr(EIGHT_BITS)
    assert len({path.stat().st_mode for path in result[0].iterdir() if path.is_file()}) == 1


def test_the_config_is_the_form_that_both_peers_accept(result):
    out, report = result
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config == json.loads((out / "quantization_config.json").read_text())
    assert "version" not in config
    assert (config["quant_method"], config["format"], config["bits"], config["head_bits"]) == ("exl3", "exl3", 4, 6)
    assert config["calibration"] == {"rows": 16, "cols": 64}
    tensors = load_file(out / "model.safetensors")
    listed = {
        name: entry for layer in config["tensor_storage"].values() for name, entry in layer["stored_tensors"].items()
    }
    assert listed.keys() == {name for name in tensors if not name.endswith((".weight", ".extra"))}
    for name, entry in listed.items():
        assert (getattr(torch, entry["torch_dtype"]), entry["shape"]) == (
            tensors[name].dtype,
            list(tensors[name].shape),
        )
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    assert report.notes == ()


def test_the_report_counts_bytes(result):
    out, report = result
    packed = [
        tensor
        for name, tensor in load_file(out / "model.safetensors").items()
        if not name.endswith((".weight", ".extra"))
    ]
    assert report.bits_per_weight == 8 * sum(tensor.nbytes for tensor in packed) / (7 * 128 * 128 + 128 * 384)
    saved = json.loads((out / "quant_report.json").read_text())
    assert [(entry["tokens"], entry["damping"]) for entry in saved["modules"]] == [(1024, 0.025)] * 8


def test_choices_that_a_peer_cannot_read_are_said(tmp_path, caplog):
    notes = run(
        save(build("phi3", num_hidden_layers=1), tmp_path / "in"), tmp_path / "out", EXL3(3.5), head_bits=16
    ).notes
    for cause in ("half-bit rates", "padded", "hidden size (96)", "fused projections"):
        assert any(cause in note for note in notes)
        assert cause in caplog.text


def test_repeating_a_run_changes_nothing_and_another_is_refused(source, result):
    out, report = result
    before = contents(out)
    assert run(source, out) == report
    with pytest.raises(QuantError, match="other bits, calibration, seed"):
        run(source, out, EXL3(3), calibration=token_ids(seed=5), seed=1)
    assert contents(out) == before


def test_a_result_that_has_lost_a_file_is_not_called_finished(source, result, tmp_path):
    (shutil.copytree(result[0], tmp_path / "out") / "tokenizer.json").unlink()
    with pytest.raises(QuantError, match=r"lacks tokenizer\.json"):
        run(source, tmp_path / "out")


def test_the_seed_decides_the_bytes_and_shards_do_not(source, result, tmp_path, monkeypatch):
    expected = load_file(result[0] / "model.safetensors")
    run(source, tmp_path / "seed", seed=1)
    assert not torch.equal(
        load_file(tmp_path / "seed/model.safetensors")["lm_head.trellis"], expected["lm_head.trellis"]
    )
    monkeypatch.setattr(_shards, "SHARD_BYTES", 50_000)
    run(source, tmp_path / "shards")
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    assert all(
        torch.equal(load_file(tmp_path / "shards" / index[name])[name], tensor) for name, tensor in expected.items()
    )
    ids = token_ids(1, 8)
    assert torch.equal(*(quant_core.load(folder, "cpu")(ids).logits for folder in (tmp_path / "shards", result[0])))


def test_a_sharded_source_of_symlinks_leaves_no_old_index(tmp_path):
    blobs = save(build(num_hidden_layers=1), tmp_path / "blobs", max_shard_size="100KB")
    shutil.copytree(blobs, tmp_path / "snapshot", copy_function=os.symlink)
    run(tmp_path / "snapshot", tmp_path / "out", head_bits=16)
    assert [path.name for path in (tmp_path / "out").glob("model*")] == ["model.safetensors"]
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_foreign_places_are_refused_and_kept(source, result, tmp_path):
    for folder in ("mine", ".blocked.quant-work"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "thesis.txt").write_text("precious")
    before = contents(tmp_path)
    for out, message in [
        (tmp_path / "mine", "not made by this tool"),
        (tmp_path / "mine/thesis.txt", "not made by this tool"),
        (tmp_path / "mine/thesis.txt/out", "cannot write"),
        (tmp_path / "blocked", "in the way"),
        (source, "is the source model"),
    ]:
        with pytest.raises(QuantError, match=message):
            run(source, out)
    assert contents(tmp_path) == before
    with pytest.raises(QuantError, match="already quantized"):
        run(result[0], tmp_path / "twice")


def test_a_second_run_on_one_output_is_refused(source, tmp_path):
    with _output.work_folder(tmp_path / "out") as first:
        with pytest.raises(QuantError, match="another run"):
            run(source, tmp_path / "out")
        assert first.exists()


def test_too_little_disk_is_refused_at_once(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(QuantError, match="MB free"):
        run(source, tmp_path / "out")
