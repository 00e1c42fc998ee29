"""Memory and time of whole runs, each in a new process. Linux only. Prints one JSON object a run."""

import argparse
import itertools
import json
import logging
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest import mock

import random_models
import torch

import quant_core
from quant_core.cli._main import METHODS
from quant_core.pipeline._budget import Budget
from quant_core.pipeline._job import Job
from quant_core.pipeline._journal import Journal
from quant_core.pipeline._solve import Solver


def timed(owner: type, name: str, calls: list[tuple[float, float, Any]]) -> Any:
    """Records each call's start and end, and the budget if it returns one."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        began, result = time.perf_counter(), original(*args, **kwargs)
        calls.append((began, time.perf_counter(), result if isinstance(result, Budget) else None))
        return result

    return mock.patch.object(owner, name, call)


def peak_resident() -> int:
    match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return (int(match[1]) if match else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) << 10


def measure(model: str, out: Path, method: str, rows: int, options: argparse.Namespace) -> dict[str, Any]:
    events = BufferingHandler(1 << 30)
    logging.getLogger("quant_checkpoint").addHandler(events)
    logging.getLogger("quant_checkpoint").setLevel(logging.INFO)
    ids = torch.randint(32000, (rows, options.seq_len), generator=torch.Generator().manual_seed(0))
    budgets: list[tuple[float, float, Budget]] = []
    commits: list[tuple[float, float, Any]] = []
    blocks: list[tuple[float, float, Any]] = []
    began = time.perf_counter()
    with timed(Job, "budget", budgets), timed(Journal, "commit", commits), timed(Solver, "_solve_block", blocks):
        report = quant_core.quantize(
            model,
            out,
            METHODS[method](options.bits),
            None if options.sample else options.calibration or ids,
            rows=rows,
            seq_len=options.seq_len,
            head_bits=options.head_bits,
            overrides=options.override,
            device=options.device,
            max_memory=options.max_memory,
            progress=False,
            effort=options.effort,
            eora_rank=options.eora_rank,
        )
    seconds, budget = time.perf_counter() - began, budgets[0][2]
    megabytes = {"resident": peak_resident(), "planned": budget.peak, "least": budget.least, "spilled": budget.spilled}
    if options.device != "cpu":
        megabytes |= {"gpu": torch.cuda.max_memory_allocated(), "gpu_reserved": torch.cuda.max_memory_reserved()}
    return {
        "seconds": round(seconds, 1),
        "block_seconds": [round(end - start, 2) for start, end, _ in blocks[:3]],
        "solve_seconds": round(sum(module.seconds for module in report.modules), 1),
        "checkpoint_seconds": round(sum(end - start for start, end, _ in commits), 2),
        "commits": sum(getattr(record, "event", None) == "commit" for record in events.buffer),
        **{f"{name}_mb": round(size / 1e6) for name, size in megabytes.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a folder, a Hub id, or a random one of {', '.join(random_models.SHAPES)}")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2], help="of a random model")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to a random model's config")
    parser.add_argument("--rows", type=int, nargs="+", default=[32])
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--calibration", help="a file; by default random tokens")
    parser.add_argument("--sample", action="store_true", help="let the model sample its calibration")
    parser.add_argument("--method", nargs="+", choices=METHODS, default=["exl3"])
    parser.add_argument("--bits", type=float, default=4)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--eora-rank", type=int, default=0)
    parser.add_argument("--head-bits", type=float)
    parser.add_argument("--override", action="append", default=[])
    parser.add_argument("--max-memory")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    for blocks in options.blocks:
        with tempfile.TemporaryDirectory() as folder:
            model, name = options.model, {"model": options.model}
            if model in random_models.SHAPES:
                model = str(random_models.write(Path(folder, "in"), model, blocks, options.device, **options.config))
                name["blocks"] = blocks
            for number, (method, rows) in enumerate(itertools.product(options.method, options.rows)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    figures = pool.submit(measure, model, Path(folder, str(number)), method, rows, options).result()
                print(json.dumps(name | {"method": method, "rows": rows} | figures), flush=True)


if __name__ == "__main__":
    main()
