"""The page that `quant eval --report` writes: one HTML file that loads nothing and runs nothing."""

import importlib
import os
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from .._errors import QuantError, first_line, writing
from ._output import printable

COLUMNS = ["model", "KL", "standard error", "perplexity", "top-1 agreement", "bits per weight", "MB"]
_MARK = b'<meta name="generator" content="quant eval">'
Grid = dict[tuple[str, int], float]
"""By the kind of layer and its block."""


@dataclass(frozen=True)
class Evaluated:
    scores: dict[str, Any]
    layers: list[dict[str, Any]]
    layer_errors: dict[str, float]
    block_errors: list[float]


def cells(result: Evaluated) -> list[str]:
    error = "-" if result.scores["kl_standard_error"] is None else "{kl_standard_error:.5f}"
    forms = ["{model}", "{kl:.5f}", error, "{perplexity:.3f}", "{top1_agreement:.1%}", "{bits_per_weight:.2f}"]
    return [*(form.format(**result.scores) for form in forms), f"{result.scores['bytes'] / 1e6:.1f}"]


def adapter_note(results: list[Evaluated]) -> str:
    if "adapter" not in (scores := results[0].scores):
        return ""
    return (
        f"The adapter {scores['adapter']} is applied to each model, and not to the reference. "
        f"The sizes leave out its {scores['adapter_bytes'] / 1e6:.1f} MB."
    )


def _charts() -> Any:
    try:
        return importlib.import_module("._charts", __package__)
    except ImportError as error:
        raise QuantError(
            f"--report needs matplotlib ({first_line(error)}); in a clone, run: pip install '.[report]'"
        ) from error


def checked_path(path: Path) -> Path:
    """Raises now, before the time is spent, if the page could not be made or would replace something else."""
    _charts()
    path = Path(os.path.expanduser(path))
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise QuantError(f"cannot write the report {path}; name a file in a folder that exists")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if _MARK not in file.read(1024):
                raise QuantError(f"{path} exists and is not a report of this command; choose another name")
    return path


def _grid(values: dict[str, float]) -> Grid:
    """A layer's experts are averaged."""
    found = defaultdict(list)
    for name, value in values.items():
        if match := re.search(r"\.(\d{1,4})\.(.+)", name):
            found[printable(re.sub(r"\.\d+\.", ".*.", match[2])), int(match[1])].append(value)
    return {key: statistics.fmean(own) for key, own in found.items()}


def write(path: Path, results: list[Evaluated], reference: str, text: Path) -> None:
    charts, names, sections = _charts(), [printable(result.scores["model"]) for result in results], []
    for name, result in zip(names, results, strict=True):
        bits, errors = _grid({layer["name"]: layer["bits"] for layer in result.layers}), _grid(result.layer_errors)
        sections.append(
            {
                "name": name,
                "bits": bits and charts.by_layer(bits, "bits", logarithmic=False),
                "errors": errors and charts.by_layer(errors, "error of the output", logarithmic=True),
                "layers": [(block, kind, rate, errors.get((kind, block))) for (kind, block), rate in bits.items()],
            }
        )
    by_block = [result.block_errors for result in results]
    template = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        reference=printable(reference),
        text=printable(text.name),
        adapter_note=printable(adapter_note(results)),
        first=results[0].scores,
        columns=COLUMNS,
        table=[list(map(printable, cells(result))) for result in results],
        by_size=charts.by_size(names, [result.scores for result in results]),
        by_block=any(map(any, by_block)) and charts.by_block(names, by_block),
        sections=sections,
    )
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    with writing(path):
        try:
            unfinished.write_text(page, encoding="utf-8")
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
