"""The publish pass: solved blocks and carried tensors become shards, with the config and the report."""

from collections import Counter
from pathlib import Path

import torch

from .._errors import log
from ..formats import _adapter
from . import _report
from ._documents import ADAPTER_FILE, adapter_entries, documents, entries
from ._fold import FACTORS
from ._job import Job
from ._journal import Journal
from ._machine import release
from ._output import staged, write_documents
from ._report import ModuleReport, Report
from ._shards import Shards
from ._solved import SolvedBlock, by_layer, flat


def publish(job: Job, journal: Journal, work: Path, rows: list[torch.Tensor], seconds: float) -> Report:
    """Blocks are read twice, one at a time: for their shapes, and then for their bytes."""
    headers: dict[str, torch.Tensor] = {}
    modules: list[ModuleReport] = []
    for step in job.plan.steps:
        solved = SolvedBlock.from_parcel(journal.read(step))
        headers |= {name: tensor.to("meta") for name, tensor in sorted(flat(solved.tensors).items())}
        modules += solved.reports
        release()
    report = Report(
        modules=tuple(modules),
        kept=job.plan.kept,
        notes=(*job.notes(), *_fallback_notes(modules)),
        request=job.request,
        seconds=round(seconds, 1),
    )
    texts = documents(job.source, job.options.method, job.plan, by_layer(headers), list(map(len, rows)), report)
    stored, carried = job.checkpoint.tensors, job.source.carried_keys(list(job.plan.methods))
    with staged(work, job.out, job.checkpoint) as folder:
        shards = Shards(folder, entries(job.source, job.plan, by_layer(headers)))
        adapter = Shards(folder, adapter_entries(job.plan), ADAPTER_FILE) if job.plan.eora_rank else None
        for step in job.plan.steps:
            solved = SolvedBlock.from_parcel(journal.read(step))
            for name, tensor in flat(solved.tensors).items():
                shards.write(name, tensor)
            for name, tensor in solved.changes.items():
                if name.rpartition(".")[2] not in FACTORS:
                    shards.write(carried.pop(job.source.stored_key(name) or ""), tensor)
            if adapter:
                _write_adapters(adapter, solved)
            release()
            journal.safe_point()
        for name, key in carried.items():
            shards.write_bytes(name, stored.chunks(key))
        write_documents(folder, texts | shards.finish() | (adapter.finish() if adapter else {}))
    return report


def _write_adapters(adapter: Shards, solved: SolvedBlock) -> None:
    for name, own in solved.adapters.items():
        for key, suffix in zip(_adapter.keys(name), ("down", "up"), strict=True):
            adapter.write(key, own[suffix])


def _fallback_notes(reports: list[ModuleReport]) -> list[str]:
    counts = Counter(report.fallback for report in reports if report.fallback)
    notes = [
        f"{count} of {len(reports)} modules {fallback}. {_report.FILE} names them."
        for fallback, count in counts.items()
    ]
    for note in notes:
        log.warning(note)
    return notes
