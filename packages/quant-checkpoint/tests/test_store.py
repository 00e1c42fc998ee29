"""Commits, and every way in which a disk or a second process can spoil them."""

import contextlib
import errno
import json
import logging
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from quant_checkpoint import Busy, CheckpointError, Damaged, DiskFull, Interrupted, Run, _disk, _generations

HERE = Path(__file__).parent
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def job(folder, steps=3, **options):
    """Returns the file of each step's result."""
    with Run(folder, {"job": 1}, **options) as run:
        results = run.restore([])
        for step in range(len(results), steps):
            results.append(run.save(torch.full((1000,), step)))
            run.commit(results)
    return [folder / "objects" / f"{result._name}.safetensors" for result in results]


def restored(folder, **options):
    with Run(folder, {"job": 1}) as run:
        return [result and int(result.load()[0]) for result in run.restore([], **options)]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path, position=-9, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def newest(folder):
    return max((folder / "generations").iterdir())


def test_finished_work_is_written_once_and_the_rest_is_collected(tmp_path):
    first = job(tmp_path, 1, generators=False)[0].stat()
    with Run(tmp_path, {"job": 1}) as run:
        run.save("abandoned")
    (tmp_path / "drafts/half").write_text("written")
    files = job(tmp_path, 6, generators=False)
    assert (files[0].stat().st_ino, files[0].stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    assert [len(list((tmp_path / part).iterdir())) for part in ("generations", "objects", "drafts")] == [2, 6 + 2, 0]
    assert restored(tmp_path) == [0, 1, 2, 3, 4, 5]


def test_a_value_in_hand_outlives_commits_and_may_hold_others(tmp_path):
    with Run(tmp_path, {}, keep=1) as run:
        outer = run.save({"inner": run.save("deep")})
        run.commit(0)
        run.commit(outer)
    with Run(tmp_path, {}) as run:
        assert run.restore().load()["inner"].load() == "deep"
        with pytest.raises(CheckpointError, match="another Run"):
            run.commit(outer)
        run.clear()
        assert run.restore("new") == "new"
    with pytest.raises(CheckpointError, match="not open"):
        run.commit(1)


@pytest.mark.parametrize(("spoil", "words"), [(truncate, "truncated"), (flip, "checksum"), (Path.unlink, "missing")])
def test_a_damaged_object_is_named_and_never_used(tmp_path, caplog, spoil, words):
    files = job(tmp_path)
    spoil(files[2])
    assert restored(tmp_path) == [0, 1]
    assert re.search(f"{files[2].name}.*{words}", caplog.text)
    job(tmp_path, 4)
    assert restored(tmp_path) == [0, 1, 2, 3]

    spoil(files[0])
    with pytest.raises(Damaged, match=f"{files[0].name}.*{words}.*start afresh"):
        restored(tmp_path)
    assert restored(tmp_path, partial=True) == [None, 1, 2, 3]


def test_damage_after_the_restore_is_seen_too(tmp_path):
    files = job(tmp_path)
    with Run(tmp_path, {"job": 1}) as run:
        results = run.restore()
        flip(files[1])
        with pytest.raises(Damaged, match=files[1].name):
            results[1].load()


def test_the_last_good_generation_outlives_a_torn_manifest(tmp_path, caplog):
    job(tmp_path)
    good = min((tmp_path / "generations").iterdir())
    truncate(torn := newest(tmp_path))
    assert restored(tmp_path) == [0, 1]
    assert f"{torn} is torn" in caplog.text
    job(tmp_path)
    assert (good.exists(), torn.exists()) == (True, False)

    objects = sorted((tmp_path / "objects").iterdir())
    for manifest in (tmp_path / "generations").iterdir():
        manifest.write_bytes(b"")
    with pytest.raises(Damaged, match="no generation"):
        restored(tmp_path)
    assert sorted((tmp_path / "objects").iterdir()) == objects


def test_no_flipped_bit_of_a_manifest_gives_a_wrong_state(tmp_path):
    job(tmp_path)
    manifest, chance = newest(tmp_path), random.Random(0)
    content = manifest.read_bytes()
    for _ in range(60):
        flip(manifest, chance.randrange(len(content)), chance.randrange(8))
        assert restored(tmp_path) == [0, 1]
        manifest.write_bytes(content)


def test_a_newer_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_generations, "VERSION", 2)
        files = job(tmp_path)
    with pytest.raises(CheckpointError, match=r"format version 2.*upgrade"):
        restored(tmp_path)
    assert all(file.exists() for file in files)


def test_a_folder_of_version_1_opens(tmp_path):
    folder = shutil.copytree(HERE / "fixtures/version-1", tmp_path / "copy")
    with Run(folder, {"rate": 0.5, "rows": [torch.arange(3)], "names": {"a b": None}}) as run:
        state = run.restore()
        assert state["done"].load().tolist() == [[0, 1], [2, 3]]
    assert state["plain"] == (1.5, b"x", {2: [None, True]})
    assert (random.random(), state["generator"].random()) == (random.Random(5).random(), random.Random(6).random())


@pytest.mark.parametrize("failing_call", range(8))
def test_a_full_disk_at_any_write_keeps_a_whole_generation(tmp_path, monkeypatch, failing_call):
    job(tmp_path, 2)
    calls, sync = iter(range(100)), _disk.sync

    def filling(path):
        if next(calls) == failing_call + 2:  # opening takes two
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(_disk, "sync", filling)
        with pytest.raises(DiskFull, match=r"is full \(No space"):
            job(tmp_path)
    assert not list((tmp_path / "drafts").iterdir())
    assert restored(tmp_path) == ([0, 1, 2] if failing_call == 7 else [0, 1])


@posix
def test_a_write_that_the_system_cuts_short(tmp_path):
    import resource

    job(tmp_path, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(DiskFull, match=str(tmp_path)):
            job(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert restored(tmp_path) == [0, 1]


def test_a_foreign_folder_is_left_alone(tmp_path):
    for name in ("drafts", "objects", "generations"):
        (tmp_path / name).mkdir()
    (tmp_path / "drafts/thesis.txt").write_text("precious")
    with pytest.raises(CheckpointError, match="holds other files"):
        job(tmp_path)
    with pytest.raises(CheckpointError, match="cannot write"):
        job(tmp_path / "drafts/thesis.txt")
    assert (tmp_path / "drafts/thesis.txt").read_text() == "precious"


def test_events(tmp_path, caplog):
    caplog.set_level(logging.INFO, "quant_checkpoint")
    job(tmp_path, 1, generators=False)
    restored(tmp_path)
    assert [record.event for record in caplog.records] == ["capture", "capture", "commit", "restore"]
    assert all(record.bytes > 0 and record.seconds > 0 for record in caplog.records)
    assert (caplog.records[-1].generation, caplog.records[-1].folder) == (1, str(tmp_path))


def test_the_readme_example_is_killed_and_resumes(tmp_path, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (HERE.parent / "README.md").read_text(), re.DOTALL)[1]
    with subprocess.Popen([sys.executable, "-c", example], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as child:
        assert [child.stdout.readline() for _ in range(4)][-1] == "step 3\n"
        with pytest.raises(Busy, match="another writer"):
            job(tmp_path / "job-state")
        child.kill()
    monkeypatch.setattr("time.sleep", lambda _: None)
    printed = []
    for folder in (tmp_path, tmp_path / "whole"):
        folder.mkdir(exist_ok=True)
        with contextlib.chdir(folder):
            exec(example, {})
        printed.append(capsys.readouterr().out.splitlines())
    resumed, whole = printed
    assert 1 < len(resumed) <= len(whole) - 3
    assert resumed == whole[-len(resumed) :]
    assert json.loads(newest(tmp_path / "job-state").read_text())["content"]["version"] == 1


@pytest.fixture
def handlers():
    """Replaces both handlers by one that records, and checks that they are back in the end."""
    seen, numbers = [], (signal.SIGINT, signal.SIGTERM)

    def record(number, _frame):
        seen.append(number)

    before = [signal.signal(number, record) for number in numbers]
    yield seen
    assert [signal.signal(*pair) for pair in zip(numbers, before, strict=True)] == [record, record]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_commit(tmp_path, handlers, number):
    with Run(tmp_path, {}) as run:
        signal.raise_signal(number)
        assert handlers == []
        with pytest.raises(Interrupted, match=number.name):
            run.commit("kept")
        assert (run.restore(), handlers) == ("kept", [number])


def test_a_second_signal_acts_at_once_and_none_is_swallowed(tmp_path, handlers):
    def work():
        with Run(tmp_path, {}):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGINT)
            assert handlers == [signal.SIGINT]

    with pytest.raises(Interrupted, match="SIGTERM"):
        work()
    assert restored(tmp_path) == []  # the lock is free


def test_another_thread_runs_without_handlers(tmp_path, handlers):
    thread = threading.Thread(target=job, args=[tmp_path])
    thread.start()
    thread.join()
    assert restored(tmp_path) == [0, 1, 2]
