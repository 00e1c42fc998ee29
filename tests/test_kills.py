"""SIGKILL at seeded random moments. `QUANT_KILLS=50 pytest tests/test_kills.py` runs more of them."""

import os
import random
import signal
import time
from collections import Counter

import pytest
import torch
from tiny_models import build, needs_gpu, save, token_ids
from workers import doings, finish, posix, start

from quant_core import EXL3, GPTQ, RTN

pytestmark = posix
CASES = {
    "mixtral": {"method": GPTQ(4, group_size=32, act_order="g_idx"), "overrides": ["w2:bits=3"], "head_bits": 8},
    "llama": {"calibration": None, "rows": 8, "seq_len": 32, "overrides": ["k_proj:skip", "o_proj:bits=5"]},
    "qwen3_moe": {"overrides": [r"layers\.1\.self_attn:skip"], "head_bits": 4},
    "gemma4_text": {"head_bits": 4},
    "gpt2": {"method": GPTQ(3, sym=False)},
    "qwen2": {"method": RTN(4), "calibration": None, "head_bits": 4},
}
MOMENTS = ("clock", "commit", "publish", "clock", "commit")


def options(kind, device="cpu"):
    return {"method": EXL3(4), "calibration": token_ids(40, 64).tolist(), "device": device} | CASES[kind]


def files(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir() if path.name != "quant_report.json"}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    made = {}

    def run(kind, device="cpu"):
        if (kind, device) not in made:
            folder = tmp_path_factory.mktemp(kind)
            model = build(kind).to(torch.bfloat16 if device == "cuda" else torch.float32)
            process = start(folder, source := save(model, folder / "in"), options(kind, device), copies=True)
            began = time.perf_counter()
            assert finish(process) == 0
            seconds = time.perf_counter() - began
            made[kind, device] = source, files(folder), seconds, Counter(kind for kind, _ in doings(folder))
        return made[kind, device]

    return run


def assert_resumes(folder, source, settings, expected, **behaviour):
    kept = {what for kind, what in doings(folder) if kind == "kept"}
    assert not (folder / "out").exists() or files(folder) == expected
    assert finish(start(folder, source, settings, **behaviour)) == 0
    assert not kept & {what.split()[0] for kind, what in doings(folder) if kind == "solve"}
    assert files(folder) == expected
    assert sorted(path.name for path in folder.iterdir()) == ["log", "out"]
    return kept


@pytest.mark.parametrize("seed", range(int(os.environ.get("QUANT_KILLS", 6))))
def test_a_killed_run_resumes_to_the_same_bytes(uninterrupted, tmp_path, seed):
    chance, kind, moment = random.Random(seed), list(CASES)[seed % len(CASES)], MOMENTS[seed % 5]
    source, expected, seconds, counts = uninterrupted(kind)
    if moment == "clock":
        delay = chance.uniform(0.05, 0.95) * seconds
        for attempt in range(20):  # this run may be quicker than the one that was timed
            process = start(folder := tmp_path / str(attempt), source, options(kind), copies=chance.random() < 0.5)
            process.join(delay * 0.8**attempt)
            process.kill()
            if finish(process):
                break
    else:
        die_at = moment, chance.randrange(counts[moment])
        process = start(folder := tmp_path, source, options(kind), copies=True, die_at=die_at)
    assert finish(process) == -signal.SIGKILL
    assert_resumes(folder, source, options(kind), expected, tight=chance.random() < 0.5)


@needs_gpu
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("kind", CASES)
def test_on_a_gpu(uninterrupted, tmp_path, kind, copies):
    source, expected, _, counts = uninterrupted(kind, "cuda")
    process = start(tmp_path, source, options(kind, "cuda"), copies=copies, die_at=("solve", counts["solve"] * 3 // 4))
    assert finish(process) == -signal.SIGKILL
    assert assert_resumes(tmp_path, source, options(kind, "cuda"), expected, tight=copies) == {"0"}
