"""The publish pass: solved blocks and carried tensors become shards, with the config and the report."""

from collections import Counter
from pathlib import Path

import torch

from .._errors import log
from . import _report
from ._documents import documents, entries
from ._job import Job
from ._journal import Journal
from ._machine import release
from ._output import staged, write_documents
from ._report import ModuleReport, Report
from ._shards import Shards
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
    texts = documents(job.source, job.options.method, job.plan, by_layer(headers), list(map(len, rows)), report)
    stored, carried = job.checkpoint.tensors, job.source.carried_keys(list(job.plan.methods))
    with staged(work, job.out, job.checkpoint) as folder:
        shards = Shards(folder, entries(job.source, job.plan, by_layer(headers)))
        for step in job.plan.steps:
            for name, tensor in journal.read(step).tensors.items():
                shards.write(name, tensor)
            release()
            journal.safe_point()
        for name, key in carried.items():
            shards.write_bytes(name, stored.chunks(key))
        write_documents(folder, texts | shards.finish())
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
