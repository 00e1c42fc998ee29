"""Two Gloo ranks on loopback."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import build, error, save, token_ids
from workers import doings, finish, posix, start

import quant_core
from quant_core.models._source import Linear
from quant_core.pipeline import _shares

OPTIONS = {"calibration": token_ids(33).tolist(), "device": "cpu", "head_bits": 4}


def together(folder, source, meeting, second=None, **first):
    """The exit codes. `second` is how rank 1 behaves, and may have its own `options`."""
    second = {"options": OPTIONS} | (second or {})
    ranks = [
        start(folder, source, OPTIONS, rank=(0, meeting), **first),
        start(folder, source, rank=(1, meeting), **second),
    ]
    return [finish(process) for process in ranks]


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    source = save(build("qwen3_moe", hidden_size=160), folder / "in")
    assert together(folder, source, folder / "meeting") == [0, 0]
    return source, folder / "out", [what for kind, what in doings(folder) if kind == "solve"]


@posix
def test_two_ranks_share_the_work_and_match_one(shared_run, tmp_path):
    source, out, solves = shared_run
    assert len(set(solves)) == len(solves)
    assert "0 model.layers.0.self_attn.o_proj:128" in solves
    alone = quant_core.quantize(source, tmp_path / "alone", **OPTIONS, progress=False)
    modules = json.loads((out / "quant_report.json").read_text())["modules"]
    assert [(m["name"], m["bytes"]) for m in modules] == [(m.name, m.bytes) for m in alone.modules]
    assert modules[0]["tokens"] == sum(m["tokens"] for m in modules if "0.mlp" in m["name"]) / 6 == 33 * 64
    ids = token_ids(16, seed=1)
    original, one, two = (
        quant_core.load(x, "cpu")(ids).logits.log_softmax(-1) for x in (source, tmp_path / "alone", out)
    )
    kl_one, kl_two = ((original.exp() * (original - x)).sum(-1).median().item() for x in (one, two))
    assert kl_two == pytest.approx(kl_one, rel=0.15)


@posix
@pytest.mark.parametrize(("method", "rank"), [(quant_core.AWQ(), 4), (quant_core.ParoQuant(steps=3), 0)])
def test_two_ranks_agree_on_scales_rotations_and_adapters(tmp_path, method, rank):
    source, ids = save(build(hidden_size=256, num_hidden_layers=1), tmp_path / "in"), token_ids(8, seed=1)
    options = OPTIONS | {"method": method, "eora_rank": rank}
    ranks = [start(tmp_path, source, options, rank=(number, tmp_path / "meeting")) for number in range(2)]
    assert [finish(process) for process in ranks] == [0, 0]
    quant_core.quantize(source, tmp_path / "alone", **options, progress=False)
    original = quant_core.load(source, "cpu")(ids).logits
    one, two = (
        error(quant_core.load(out, "cpu", adapter=out / "eora" if rank else None)(ids).logits, original)
        for out in (tmp_path / "alone", tmp_path / "out")
    )
    assert two == pytest.approx(one, rel=0.1)


@posix
@pytest.mark.parametrize("victim", [0, 1])
def test_they_resume_after_one_is_killed(shared_run, tmp_path, victim):
    source, out, solves = shared_run
    death = {"die_at": ("solve", len(solves) // 2 - 4)}
    codes = together(tmp_path, source, tmp_path / "first", death if victim else {}, **{} if victim else death)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 1)
    before = doings(tmp_path)
    assert ("kept", "0") in before
    assert any(kind == "error" and "has lost another rank" in what for kind, what in before)
    with pytest.raises(quant_core.QuantError, match="ranks was 2 and is 1"):
        quant_core.quantize(source, tmp_path / "out", **OPTIONS)
    assert together(tmp_path, source, tmp_path / "second", {"tight": True}) == [0, 0]
    assert not [what for kind, what in doings(tmp_path) if kind == "solve" and what.startswith("0 ")]
    assert (tmp_path / "out/model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


@posix
def test_ranks_with_other_commands_are_refused(shared_run, tmp_path):
    assert together(tmp_path, shared_run[0], tmp_path / "meeting", {"options": OPTIONS | {"seed": 1}}) == [1, 1]
    assert sum("rank 1 has other seed than rank 0" in what for _, what in doings(tmp_path)) == 2


@posix
def test_one_rank_s_mistake_is_told_to_all(shared_run, tmp_path):
    assert together(tmp_path, shared_run[0], tmp_path / "meeting", {"options": OPTIONS | {"rows": 0}}) == [1, 1]
    assert any("rank 1 has stopped: rows is 0" in what for _, what in doings(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_command_under_torchrun(tmp_path):
    save(build(num_hidden_layers=1), tmp_path / "in")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "quant_core"]
    command += ["quantize", "in", "out", "--rows", "5", "--seq-len", "32", "--device", "cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("8 layers at")) == (0, 1), done.stderr
    assert {m["tokens"] for m in json.loads((tmp_path / "out/quant_report.json").read_text())["modules"]} == {160}
    assert torch.isfinite(quant_core.load(tmp_path / "out", "cpu")(token_ids(1, 4)).logits).all()


@given(st.lists(st.integers(16, 40_000), min_size=1, max_size=5), st.integers(1, 9), st.integers(10_000, 10**7))
@settings(derandomize=True, database=None, deadline=None)
def test_shares_cover_every_column_once_and_are_dealt_evenly(widths, ranks, limit):
    linears = [Linear(str(i), str(i), 64, width, False, 0, None, ()) for i, width in enumerate(widths)]
    shares = _shares.cut(linears, ranks, limit)
    for linear in linears:
        own = [share for share in shares if share.linear is linear]
        assert [share.start for share in own] + [linear.out_features] == [0] + [share.end for share in own]
        assert all(share.start % 128 == 0 and 0 < share.weights <= limit + 2 * 64 * 128 for share in own)
    owners = _shares.deal(shares, ranks)
    loads = [sum(share.weights for share in shares if owners[share] == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(share.weights for share in shares)
