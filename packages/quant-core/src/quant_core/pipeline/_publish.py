"""The publish pass: solved blocks and carried tensors become shards, with the config and the report."""

import copy
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .._errors import log
from . import _report
from ._job import Job
from ._journal import Journal
from ._machine import release
from ._output import staged, write_documents
from ._plan import Plan
from ._report import ModuleReport, Report
from ._shards import Entry, Shards
from ._stage import by_layer


def publish(job: Job, journal: Journal, work: Path, rows: list[torch.Tensor], seconds: float) -> Report:
    """Blocks are read twice, one at a time: for their shapes, and then for their bytes."""
    headers: dict[str, torch.Tensor] = {}
    modules: list[ModuleReport] = []
    for step in job.plan.steps:
        solved = journal.read(step)
        headers |= {name: solved.tensors[name].to("meta") for name in sorted(solved.tensors)}
        modules += [ModuleReport(**fields) for fields in solved.info]
        release()
    report = Report(
        modules=tuple(modules),
        kept=job.plan.kept,
        notes=(*job.notes(), *_fallback_notes(modules)),
        request=job.request,
        seconds=round(seconds, 1),
    )
    configs = _configs(job, *job.options.method.config(job.plan.outline, by_layer(headers), _facts(job.plan, rows)))
    stored, carried = job.checkpoint.tensors, job.source.carried_keys(list(job.plan.methods))
    entries = {name: Entry.stored(stored, key) for name, key in carried.items()}
    with staged(work, job.out, job.checkpoint) as folder:
        shards = Shards(folder, entries | {name: Entry.of(header) for name, header in headers.items()})
        for step in job.plan.steps:
            for name, tensor in journal.read(step).tensors.items():
                shards.write(name, tensor)
            release()
            journal.safe_point()
        for name, key in carried.items():
            shards.write_bytes(name, stored.chunks(key))
        write_documents(folder, {**configs, **shards.finish(), _report.FILE: _report.to_json(report)})
    return report


def _fallback_notes(reports: list[ModuleReport]) -> list[str]:
    counts = Counter(report.fallback for report in reports if report.fallback)
    notes = [
        f"{count} of {len(reports)} modules {fallback}. {_report.FILE} names them."
        for fallback, count in counts.items()
    ]
    for note in notes:
        log.warning(note)
    return notes


def quantizer_tag() -> str:
    return f"quant-core:{metadata.version('quant-core')}"


def _facts(plan: Plan, rows: list[torch.Tensor]) -> dict[str, Any]:
    body = {linear: own for linear, own in plan.methods.items() if linear.block is not None} or plan.methods
    mean = sum(linear.weights * own.bits for linear, own in body.items()) / sum(linear.weights for linear in body)
    head = [own.bits for linear, own in plan.methods.items() if linear.block is None]
    return {
        "bits": round(mean, 4),
        **({"head_bits": head[0] if head[0] % 1 else int(head[0])} if head else {}),
        "calibration": {"rows": len(rows), "cols": max(map(len, rows), default=0)},
        "meta": {"quantizer": [quantizer_tag()]},
    }


def _configs(job: Job, quantization: dict[str, Any], side_file: str) -> dict[str, Any]:
    config = job.checkpoint.raw_config | {"quantization_config": quantization}
    return {"config.json": untied(config) if job.plan.of_block(None) else config, side_file: quantization}


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of config.json's content, for a model whose head is stored by itself."""
    config = copy.deepcopy(config)
    for section in (config, config.get("text_config") or {}):
        section["tie_word_embeddings"] = False
    return config
