"""A whole run: check, plan, calibrate, solve and publish."""

import copy
import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._errors import QuantError, log, some
from .._kernels import choose_device
from ..calibration._rows import Amount, Data, RowMaker
from ..methods._base import Method
from ..methods._exl3 import EXL3
from ..models._checkpoint import Checkpoint
from ..models._source import UNKNOWN_LAYER, Source
from ..models._whole import context_length, load_whole, natural_dtype, sample_rows
from . import _report
from ._output import check_destination, work_folder
from ._plan import Plan, make_plan, parse_override
from ._report import ModuleReport, Report
from ._solve import Solver, module_seed

_TOKENS_PER_CHANNEL = 8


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
) -> Report:
    """Quantizes a folder or a Hub model into the new folder `out`, by default with `EXL3(bits=4)`.

    `calibration` is a file's path, or an iterable of texts, conversations or token ids. Without
    it, the model samples its own. `overrides` are `"REGEX:bits=6"` or `"REGEX:skip"`. If `out`
    already holds the result of the same request, it is left as it is and its report returned.
    """
    began = time.perf_counter()
    method = EXL3() if method is None else method
    if not hasattr(method, "solve") or isinstance(method, type):
        raise QuantError(f"method is {method!r}; pass settings such as quant_core.EXL3(bits=4)")
    parsed = [parse_override(text, method) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    device, out = choose_device(device), Path(os.path.expanduser(out)).resolve()
    checkpoint = Checkpoint(model)
    finished = check_destination(out, checkpoint.folder)
    source = Source(checkpoint, device, natural_dtype(checkpoint.config(), device))
    plan = make_plan(source, method, head_bits, parsed)
    amount = Amount(rows, seq_len, *((32, 512) if device.type == "cpu" else (128, 2048)), context_length(source.config))
    maker = RowMaker(lambda: checkpoint.tokenizer, source.vocabulary, amount, start_token=True)
    given = None if calibration is None else maker.rows(calibration)
    request = {
        "source": checkpoint.digest(),
        "method": method.name,
        **method.settings(),
        "head_bits": head_bits,
        "overrides": [override.text for override in parsed],
        "calibration": _digest(given) if given else f"sampled, {amount.count} x {amount.length}",
        "seed": seed,
    }
    if finished:
        return _same_request(finished, request, out, checkpoint)

    notes = _notes(source, plan, method, sum(map(len, given)) if given else amount.count * amount.length)
    for note in notes:
        log.warning(note)
    carried = source.carried_keys(list(plan.methods))
    # The packed blocks are written twice: to the work folder, and into the shards.
    needed = sum(checkpoint.tensors.headers[key].nbytes for key in carried.values())
    needed += int(sum(2 * linear.weights * own.bits / 8 for linear, own in plan.methods.items()))
    with work_folder(out, needed) as work, torch.no_grad():
        solver = Solver(source, plan, seed)
        token_rows = given or _sample(source, amount, seed, progress)
        reports: list[ModuleReport] = []
        layers: dict[str, dict[str, torch.Tensor]] = {}
        with _bar("Quantizing", sum(linear.weights for linear in plan.methods), "weights", progress) as bar:
            for block in solver.blocks(token_rows, bar.update):
                work.add_block(block.tensors)
                reports += block.reports
                layers |= {name: {s: t.to("meta") for s, t in own.items()} for name, own in block.tensors.items()}
        notes += _fallback_notes(reports)
        seconds = round(time.perf_counter() - began, 1)
        report = Report(modules=tuple(reports), kept=plan.kept, notes=tuple(notes), request=request, seconds=seconds)
        configs = _configs(source, plan, method.config(layers, _facts(plan, token_rows)))
        work.publish(out, checkpoint, carried, {**configs, _report.FILE: _report.to_json(report)})
    return report


def _bar(title: str, total: int, unit: str, shown: bool) -> "tqdm[Any]":
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        smoothing=0,
        mininterval=interval,
        maxinterval=60,
        disable=not shown,
    )


def _digest(rows: list[torch.Tensor]) -> str:
    return hashlib.sha256(json.dumps([row.tolist() for row in rows]).encode()).hexdigest()


def _same_request(finished: Report, request: dict[str, Any], out: Path, source: Checkpoint) -> Report:
    # A setting that the report does not know was added after it was written.
    if changed := [name for name, value in request.items() if finished.request.get(name, value) != value]:
        raise QuantError(
            f"{out} holds a model made with other {', '.join(changed)}; remove it or choose another folder"
        )
    if lost := [str(file) for file in source.side_files() if not (out / file).exists()]:
        raise QuantError(f"{out} holds this result but lacks {some(lost)}; copy that from {source.folder}")
    Checkpoint(out)  # raises if its weights or config have been damaged since
    log.info("%s already holds this result.", out)
    return finished


def _sample(source: Source, amount: Amount, seed: int, progress: bool) -> list[torch.Tensor]:
    model = load_whole(source.checkpoint, source.device, source.dtype)
    with _bar("Sampling calibration", amount.count * amount.length, "tokens", progress) as bar:
        return list(sample_rows(model, amount.count, amount.length, module_seed(seed, "calibration"), bar.update))


def _notes(source: Source, plan: Plan, method: Method, tokens: int) -> list[str]:
    sizes = {
        linear.stored_name: (linear.in_features, linear.out_features, own.bits) for linear, own in plan.methods.items()
    }
    notes = method.peer_limits(sizes, source.config.hidden_size)
    if unknown := [name for name, reason in plan.kept.items() if reason == UNKNOWN_LAYER]:
        notes.append(f"Large weights stay as they are in modules that are not linear layers: {some(unknown)}.")
    widest = max(linear.in_features for linear in plan.methods)
    if tokens < _TOKENS_PER_CHANNEL * widest:
        notes.append(
            f"{tokens} calibration tokens are few for a linear with {widest} inputs; "
            f"{_TOKENS_PER_CHANNEL * widest} or more give a better model."
        )
    return notes


def _fallback_notes(reports: list[ModuleReport]) -> list[str]:
    counts = Counter(report.fallback for report in reports if report.fallback)
    notes = [
        f"{count} of {len(reports)} modules {fallback}. {_report.FILE} names them."
        for fallback, count in counts.items()
    ]
    for note in notes:
        log.warning(note)
    return notes


def _facts(plan: Plan, rows: list[torch.Tensor]) -> dict[str, Any]:
    body = {linear: own for linear, own in plan.methods.items() if linear.block is not None} or plan.methods
    mean = sum(linear.weights * own.bits for linear, own in body.items()) / sum(linear.weights for linear in body)
    head = [own.bits for linear, own in plan.methods.items() if linear.block is None]
    return {
        "bits": round(mean, 4),
        **({"head_bits": head[0] if head[0] % 1 else int(head[0])} if head else {}),
        "calibration": {"rows": len(rows), "cols": max(map(len, rows))},
        "meta": {"quantizer": [f"quant-core:{metadata.version('quant-core')}"]},
    }


def _configs(source: Source, plan: Plan, quantization: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(source.checkpoint.raw_config) | {"quantization_config": quantization}
    if any(linear.block is None for linear in plan.methods):
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = False
    return {"config.json": config, "quantization_config.json": quantization}
