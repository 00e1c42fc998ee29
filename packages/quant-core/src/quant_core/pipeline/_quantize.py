"""A whole run: check, calibrate, analyse, plan, solve and publish."""

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._errors import QuantError, log, some
from ..calibration._rows import Data
from ..calibration._shelf import Shelf
from ..formats import _adapter
from ..methods._base import Method
from ..methods._exl3 import EXL3
from ..models._checkpoint import Checkpoint
from ..models._streams import NoBackward
from ..models._tensor_files import Tensors
from ..models._whole import load_whole, sample_rows
from . import _report
from ._allocation import Allocation, allocation_of, applied
from ._analyse import Analyser, Findings
from ._blas import fastest_float32
from ._budget import Budget
from ._job import LATER_SETTINGS, Job, Options
from ._journal import Journal, holds_state, journal_in, library
from ._machine import keep_large_tensors_off_the_heap, release, shown
from ._output import check_free, check_room, clear_leftovers, work_folder, work_path
from ._parcel import Parcel
from ._publish import publish
from ._ranks import joined
from ._report import Report
from ._solve import Solver
from ._stage import module_seed


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: Method | None = None,
    calibration: Data | None = None,
    *,
    rows: int | None = None,
    seq_len: int | None = None,
    head_bits: float | None = None,
    overrides: Iterable[str] = (),
    device: torch.device | str | None = None,
    seed: int = 0,
    progress: bool = True,
    max_memory: int | str | None = None,
    distributed: bool = False,
    effort: str = "default",
    size: int | str | None = None,
    allocation: str | os.PathLike[str] | Allocation | None = None,
    whole_bits: bool = False,
    eora_rank: int = 0,
) -> Report:
    """Quantizes a folder or a Hub model into the new folder `out`, by default with `EXL3(bits=4)`.

    `calibration` is a file's path, or an iterable of texts, conversations or token ids. Without
    it, the model samples its own. `overrides` are `"REGEX:bits=6"` or `"REGEX:skip"`. If `out`
    already holds the result of the same request, it is left as it is and its report returned.

    `effort` is `"fast"`, `"default"` or `"max"`. With `size`, such as `"6GB"` for all of `out`, or
    with fractional bits, rates follow each module's measured sensitivity; `whole_bits` rules out
    half bits. `allocation` reuses such rates: a file, a result's folder, or bits by module name.
    `eora_rank` adds the PEFT folder `out/eora`, an adapter that repairs part of the error.

    With quant-checkpoint installed, the same call resumes an interrupted run. `max_memory`, such
    as `"8GB"`, caps the device's memory. With `distributed`, every rank must make this call.
    """
    options = Options(
        method=EXL3() if method is None else method,
        calibration=calibration,
        rows=rows,
        seq_len=seq_len,
        head_bits=head_bits,
        overrides=overrides,
        seed=seed,
        max_memory=max_memory,
        effort=effort,
        size=size,
        allocation=allocation,
        whole_bits=whole_bits,
        eora_rank=eora_rank,
    )
    return run(model, out, options, device, progress, distributed)


def run(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: Options,
    device: torch.device | str | None,
    progress: bool,
    distributed: bool,
) -> Report:
    began = time.perf_counter()
    with torch.inference_mode(False), joined(device, distributed) as ranks, torch.no_grad():
        job = Job(model, out, options, ranks)
        report = finished_report(job) if ranks.leads else None
        if not ranks.from_rank(0, Parcel(report is not None)).info:
            with fastest_float32(ranks.device):
                report = _work(job, progress and ranks.leads, began)
        elif ranks.leads:
            clear_leftovers(job.out)
        shared = ranks.from_rank(0, Parcel(_report.to_json(report)) if report else None)
        return report or _report.from_json(shared.info)


def finished_report(job: Job) -> Report | None:
    """If the output is there already. Raises if something else is."""
    out, source = job.out, job.checkpoint
    if not check_free(out, source.folder, _report.FILE):
        return None
    finished = _report.read_report(out)
    asked = LATER_SETTINGS | finished.request
    if changed := [name for name, value in job.request.items() if asked.get(name, value) != value]:
        raise QuantError(
            f"{out} holds a model made with other {', '.join(changed)}; remove it or choose another folder"
        )
    if lost := [str(file) for file in source.side_files() if not (out / file).exists()]:
        raise QuantError(f"{out} holds this result but lacks {some(lost)}; copy that from {source.folder}")
    if job.plan.eora_rank:
        Tensors([out / _adapter.FOLDER / _adapter.WEIGHTS])  # raises if it is lost or damaged
    Checkpoint(out)  # raises if its weights or config have been damaged since
    log.info("%s already holds this result.", out)
    return finished


def _work(job: Job, progress: bool, began: float) -> Report | None:
    """The report, on rank 0."""
    ranks = job.ranks
    if ranks.device.type == "cpu":
        keep_large_tensors_off_the_heap()
    resuming = ranks.from_rank(0, Parcel(ranks.leads and holds_state(work_path(job.out)))).info
    budget = job.budget(samples=job.given is None and not resuming)
    with contextlib.ExitStack() as exits:
        work: Path | None = None
        if ranks.leads:
            check_room(job.out, budget.disk)
            work = exits.enter_context(work_folder(job.out))
            for note in () if job.plan.allocates else job.notes():
                log.warning(note)
        elif (free := shutil.disk_usage(tempfile.gettempdir()).free) < budget.spilled:
            raise QuantError(
                f"TMPDIR ({tempfile.gettempdir()}) has {shown(free)} free; activations need {shown(budget.spilled)}"
            )
        solver = Solver(job.source, job.plan, job.options.seed, ranks, budget)
        _require_one_request(job)
        journal = exits.enter_context(journal_in(work, job.identity, ranks, budget.disk))
        preparing = time.perf_counter() - began
        try:
            rows = _solve(job, solver, journal, budget, work, progress)
            return publish(job, journal, work, rows, preparing + journal.seconds) if work else None
        except BaseException:
            if journal.is_worth_keeping:
                done, steps = len(journal.done), len(job.plan.steps)
                log.warning(
                    "%d of %d blocks are kept in %s. The same command resumes; for another, remove it.",
                    done,
                    steps,
                    work,
                )
            raise


def _require_one_request(job: Job) -> None:
    own = {**job.request, "device": job.ranks.device.type, "quant-checkpoint": bool(library())}
    own |= {package: metadata.version(package) for package in ("torch", "transformers", "quant-core")}
    requests = [parcel.info for parcel in job.ranks.gather(Parcel(own))]
    for rank, request in enumerate(requests):
        if changed := [name for name in request | requests[0] if request.get(name) != requests[0].get(name)]:
            raise QuantError(
                f"rank {rank} has other {', '.join(changed)} than rank 0; all need one command and installation"
            )


def _solve(
    job: Job, solver: Solver, journal: Journal, budget: Budget, work: Path | None, progress: bool
) -> list[torch.Tensor]:
    """Returns the calibration rows."""
    if journal.is_worth_keeping:
        log.info("Resuming: %d of %d blocks are done.", len(journal.done), len(job.plan.steps))
    rows = job.given
    if rows is None:
        rows = journal.rows() if journal.has_rows else _sample(job, journal, progress)
    _analyse(job, rows, journal, budget, work, progress)
    total = sum(linear.weights for linear in job.plan.methods)
    done = sum(linear.weights for linear in job.plan.methods if linear.block in journal.done)
    shelf = Shelf(budget.shelf, work)
    with _bar("Quantizing", total, "weights", progress, done) as bar, contextlib.closing(shelf):
        solver.solve(job.plan, job.own_rows(rows), journal, shelf, bar.update)
    return rows


def _analyse(
    job: Job, rows: list[torch.Tensor], journal: Journal, budget: Budget, work: Path | None, progress: bool
) -> None:
    """Finds what the journal lacks for the blocks that are left, and settles the job's rates."""
    is_open = job.plan.allocates
    # Blocks without an allocation are from a release that did not measure, and have the rates of the first plan.
    plan = job.plan = dataclasses.replace(job.plan, allocates=is_open and not journal.allocation and not journal.done)
    needed = set(plan.blocks) - journal.done if plan.allocates or plan.tunes else set()
    if wanted := needed - journal.analysed:
        shelf, passes = Shelf(budget.analysis_shelf, work), 2 * len(plan.blocks) - min(wanted)
        analyser = Analyser(job.source, plan, job.options.seed, job.ranks, budget.limit)
        try:
            with _bar("Analysing", passes, "blocks", progress) as bar, contextlib.closing(shelf):
                analyser.analyse(job.analysed_rows(rows), wanted, journal, shelf, bar.update)
        except NoBackward as error:
            if plan.tunes:
                raise QuantError(f"{error}, which the effort max needs") from error
            log.warning("Rates are chosen without measuring: %s.", error)
            journal.commit_allocation(allocation_of(plan))
    if plan.allocates and not journal.allocation:
        found = [Findings.from_parcel(journal.findings(block, with_tensors=False)) for block in plan.blocks]
        sensitivities = {name: value for own in found for name, value in own.sensitivities.items()}
        journal.commit_allocation(allocation_of(job.allocate(sensitivities, [g for own in found for g in own.groups])))
    if journal.allocation:
        job.plan = applied(plan, journal.allocation)
    for note in job.notes() if is_open and job.ranks.leads else ():
        log.warning(note)


def _bar(title: str, total: int, unit: str, visible: bool, done: int = 0) -> "tqdm[Any]":
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=total > 1000,
        smoothing=0,
        mininterval=interval,
        maxinterval=60,
        disable=not visible,
    )


def _sample(job: Job, journal: Journal, progress: bool) -> list[torch.Tensor]:
    source, amount, ranks, room = job.source, job.amount, job.ranks, job.budget(samples=True).sampling
    generator = torch.Generator().manual_seed(module_seed(job.options.seed, "calibration"))
    draws = torch.rand((amount.count, amount.length), generator=generator, dtype=torch.float32, device="cpu")
    share = draws[ranks.share(amount.count)]
    with _bar("Sampling calibration", share.numel(), "tokens", progress) as bar:

        def advance(tokens: int) -> None:
            bar.update(tokens)
            journal.safe_point()

        own = sample_rows(load_whole(source.checkpoint, source.device, source.dtype), share, room, advance)
    release(ranks.device)
    parts = [parcel.rows() for parcel in ranks.gather(Parcel.of_rows(list(own)))]
    rows = [parts[number % ranks.count][number // ranks.count] for number in range(amount.count)]
    journal.commit_rows(rows)
    return rows
