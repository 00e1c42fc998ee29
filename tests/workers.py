"""Runs that are killed. They are forked from a server that has done the imports, so that each starts at once."""

import dataclasses
import itertools
import multiprocessing
import os
import signal
import sys
from unittest import mock

import pytest
import torch

import quant_core
from quant_core.pipeline import _job, _journal, _shares, _stage

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
_FILE_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "fsync")


def start(folder, source, options, **behaviour):
    """Quantizes `source` into `folder/out` in another process, which writes its doings to `folder/log`."""
    folder.mkdir(exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["quant_core"])
    # OpenMP's threads and CUDA do not survive a fork.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        process = context.Process(target=_work, args=(folder, source, options), kwargs=behaviour, daemon=True)
        process.start()
    return process


def finish(process):
    process.join(300)
    return process.exitcode


def doings(folder):
    """Empties the log."""
    path = folder / "log"
    lines = path.read_text().splitlines() if path.exists() else []
    path.write_text("")
    return [tuple(line.split(" ", 1)) for line in lines]


def least_memory(budget):
    return dataclasses.replace(budget, shelf=0, sums=0, memo=0)


def _after(owner, name, action):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        changed = action(result, *args)
        return result if changed is None else changed

    setattr(owner, name, wrapper)


def _work(folder, source, options, die_at=None, tight=False, copies=False, rank=None):
    """`die_at` is a kind of doing and its number. `tight` spills all, and `copies` stores activations at each block."""
    log, counts = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), {}

    def note(kind, what):
        os.write(log, f"{kind} {what}\n".encode())
        if (kind, next(counts.setdefault(kind, itertools.count()))) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    phase = ["commit"]

    def on_file(event, args):
        if event in _FILE_EVENTS or (event == "open" and "quant-work" in str(args[0]) and args[2] & 3):
            phase[0] = "publish" if "quant-work/model/" in str(args[0]) else phase[0]
            note(phase[0], event)

    _after(os, "fsync", lambda *_: sys.audit("fsync", ""))
    _after(
        _stage.StageSolver,
        "_problem",
        lambda _, __, share, *___: note("solve", f"{share.linear.block} {share.linear.name}:{share.start}"),
    )
    _after(_journal.Journal, "_commit", lambda _, own: [note("kept", step) for step in own._state["steps"]] and None)
    _journal.ACTIVATION_SHARE = float("inf") if copies else 0
    _shares.LEAST_HEAD_RANGE = 1
    if tight:
        _after(_job, "make_budget", lambda budget, *_: least_memory(budget))
    if rank is not None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.distributed.init_process_group("gloo", f"file://{rank[1]}", rank=rank[0], world_size=2)
    sys.addaudithook(on_file)
    try:
        quant_core.quantize(source, folder / "out", **options, progress=False, distributed=rank is not None)
    except quant_core.QuantError as error:
        note("error", error)
        os._exit(1)
    os._exit(0)
