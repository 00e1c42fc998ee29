"""Interrupted runs: what is kept, what is refused, and what damage costs."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import build, edit_tensors, error, save, token_ids

import quant_checkpoint
import quant_core
from quant_core import EXL3, QuantError
from quant_core.pipeline import _journal, _output, _solve, _stage

FIXTURE = Path(__file__).parent / "fixtures/interrupted-1"
SKIP = "[qkv]_proj|gate_proj|up_proj:skip"


def run(source, out, **options):
    defaults = {"calibration": token_ids(), "device": "cpu", "overrides": SKIP, "head_bits": 16, "progress": False}
    return quant_core.quantize(source, out, **defaults | options)


def weights(out):
    return (out / "model.safetensors").read_bytes()


def watched(patch, stop_in=None, number=signal.SIGTERM):
    """The blocks that are solved from now on. A signal arrives during the block `stop_in`."""
    blocks, problem = [], _stage.StageSolver._problem

    def watch(self, share, *rest):
        if share.linear.block not in blocks:
            blocks.append(share.linear.block)
            if stop_in is not None and blocks[-1] == stop_in:
                signal.raise_signal(number)
        return problem(self, share, *rest)

    patch.setattr(_stage.StageSolver, "_problem", watch)
    return blocks


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A source, its result, and a run that SIGTERM stopped after three of four blocks, with activations."""
    folder = tmp_path_factory.mktemp("base")
    run(save(build(num_hidden_layers=4), folder / "in"), folder / "whole")
    with pytest.MonkeyPatch.context() as patch:
        watched(patch, stop_in=2)
        patch.setattr(_journal, "ACTIVATION_SHARE", float("inf"))
        with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
            run(folder / "in", folder / "out")
    return folder


@pytest.fixture
def home(base, tmp_path):
    """A copy: no path is part of a run's identity."""
    return shutil.copytree(base, tmp_path / "moved")


def stored(home):
    """The files of the newest generation's objects, in the order of the state."""
    state = home / ".out.quant-work/state"
    names = json.loads(max((state / "generations").iterdir()).read_text())["content"]["objects"]
    return [state / "objects" / f"{name}.safetensors" for name in list(names.values())[-1]["parts"]]


def test_it_goes_on_from_the_stored_activations(home, monkeypatch, caplog):
    blocks = watched(monkeypatch)
    monkeypatch.delattr(_solve.Solver, "_replay")
    caplog.set_level("INFO", "quant_core")
    report = run(home / "in", home / "out", max_memory="100GB")
    assert (blocks, weights(home / "out")) == ([3], weights(home / "whole"))
    assert len(report.modules) == 8
    assert "Resuming: 3 of 4 blocks" in caplog.text
    assert not (home / ".out.quant-work").exists()


@pytest.mark.parametrize(("victim", "solved"), [(1, [1, 3]), (-1, [3])])
def test_damage_costs_only_the_damaged_block(home, monkeypatch, caplog, victim, solved):
    path = stored(home)[victim]
    path.write_bytes(path.read_bytes()[:-1] + b"\xa5")
    blocks = watched(monkeypatch)
    run(home / "in", home / "out")
    assert (blocks, weights(home / "out")) == (solved, weights(home / "whole"))
    assert f"{path} is damaged" in caplog.text


def test_torn_manifests(home, caplog):
    older, newer = sorted((home / ".out.quant-work/state/generations").iterdir())
    content = older.read_bytes()
    for path in (older, newer):
        path.write_bytes(content[:100])
    with pytest.raises(QuantError, match=r"no generation .* is whole.*start afresh"):
        run(home / "in", home / "out")
    older.write_bytes(content)
    run(home / "in", home / "out")
    assert weights(home / "out") == weights(home / "whole")
    assert f"{newer} is torn" in caplog.text


def test_another_request_is_refused_by_name_and_the_work_is_kept(home, monkeypatch):
    files = stored(home)
    for change, words in [
        ({"method": EXL3(3), "seed": 1}, "bits was 4 and is 3; seed was 0 and is 1"),
        ({"calibration": token_ids(seed=1)}, "calibration was"),
        ({"overrides": [SKIP, "o_proj:bits=5"]}, r"overrides\[1\] was absent"),
    ]:
        with pytest.raises(QuantError, match=f"{words}.*remove that folder to start afresh"):
            run(home / "in", home / "out", **change)
    edit_tensors(home / "in", lambda tensors: tensors["model.norm.weight"].mul_(2))
    monkeypatch.setattr(_journal, "REVISION", 0)
    with pytest.raises(QuantError, match=r"source\['model.safetensors'\] was .*; revision was"):
        run(home / "in", home / "out")
    assert all(path.exists() for path in files)


def test_a_full_disk_costs_only_the_step_that_met_it(home, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for owner, name, words in [(quant_checkpoint._objects, "save_file", "is full"), (_output, "_sync", "No space")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, full)
            with pytest.raises(QuantError, match=words):
                run(home / "in", home / "out")
        assert [path.name for path in (home / ".out.quant-work").iterdir() if path.is_dir()] == ["state"]
    monkeypatch.delattr(_solve, "TwoStreams")  # only the export is left
    run(home / "in", home / "out")
    assert weights(home / "out") == weights(home / "whole")


def test_without_the_package_a_run_says_so_and_spares_a_stored_one(home, monkeypatch, caplog):
    monkeypatch.setattr(_journal, "library", lambda: None)
    with pytest.raises(QuantError, match="resuming needs quant-checkpoint"):
        run(home / "in", home / "out")
    assert all(path.exists() for path in stored(home))
    run(home / "in", home / "plain")
    assert "cannot resume" in caplog.text
    assert weights(home / "plain") == weights(home / "whole")


def test_a_source_in_the_hub_cache_resumes(home):
    cache = home / "models--org--name"
    (cache / "snapshots/abc").mkdir(parents=True)
    (cache / "blobs").mkdir()
    for number, path in enumerate((home / "in").iterdir()):
        path.rename(cache / "blobs" / str(number))
        os.symlink(f"../../blobs/{number}", cache / "snapshots/abc" / path.name)
    run(cache / "snapshots/abc", home / "out")
    assert weights(home / "out") == weights(home / "whole")


@pytest.mark.parametrize("outside", ["../whole/model.safetensors", "{home}/whole/model.safetensors"])
def test_an_index_that_points_outside_is_refused(home, outside):
    (home / "in/model.safetensors").unlink()
    index = {"weight_map": {"lm_head.weight": outside.format(home=home)}}
    (home / "in/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(QuantError, match="not a safetensors file of this folder"):
        run(home / "in", home / "new")


def test_a_run_that_was_stored_at_revision_1_is_finished(tmp_path, monkeypatch):
    """It was stopped after sampling and one block, with activations. Only versions and hardware are made to match."""
    home = shutil.copytree(FIXTURE, tmp_path / "copy")
    (home / "work").rename(home / ".out.quant-work")
    monkeypatch.setattr(quant_checkpoint, "environment", lambda *_: {"devices": ["any"]})
    blocks = watched(monkeypatch)
    run(home / "in", home / "out", calibration=None, rows=4, seq_len=32)
    assert blocks == [1]
    assert load_file(home / "out/model.safetensors")["model.layers.0.mlp.down_proj.trellis"].shape == (8, 8, 64)
    ids = torch.arange(16)[None]
    assert error(*(quant_core.load(home / name, "cpu")(ids).logits for name in ("out", "in"))) < 0.1
