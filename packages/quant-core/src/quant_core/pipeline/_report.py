"""What a run did, as returned to the caller and saved with the model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import QuantError
from ..models._checkpoint import read_json

FILE = "quant_report.json"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ModuleReport:
    name: str
    bits: float
    """The nominal rate."""
    weights: int
    """Without padding."""
    bytes: int
    """Of all its stored tensors: padding, scales and bias included."""
    error: float
    """The squared error of its output on the calibration data, as a share of that output's square."""
    tokens: int
    damping: float
    seconds: float
    fallback: str | None
    """What was done differently for this module, and why."""
    tuned: bool = False
    """Whether its block's scales were tuned, and that was kept."""
    folded_into: str | None = None
    """The norm or linear that has absorbed a scale on its inputs."""
    repaired: float = 0.0
    """The share of its error that the EoRA adapter removes."""

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / self.weights


@dataclass(frozen=True, kw_only=True)
class Report:
    modules: tuple[ModuleReport, ...]
    kept: dict[str, str]
    """The modules that were left alone, each with the reason."""
    notes: tuple[str, ...]
    """Warnings about the result, such as which other programs cannot read it."""
    request: dict[str, Any]
    """Everything that the result depends on."""
    seconds: float

    @property
    def bits_per_weight(self) -> float:
        """Over the quantized modules, counted from their bytes."""
        return 8 * sum(module.bytes for module in self.modules) / sum(module.weights for module in self.modules)


def to_json(report: Report) -> dict[str, Any]:
    content = {"version": VERSION, "bits_per_weight": report.bits_per_weight, **dataclasses.asdict(report)}
    for entry, module in zip(content["modules"], report.modules, strict=True):
        entry["bits_per_weight"] = module.bits_per_weight
    return content


def from_json(content: dict[str, Any]) -> Report:
    names = [field.name for field in dataclasses.fields(ModuleReport)]
    return Report(
        modules=tuple(
            ModuleReport(**{name: entry[name] for name in names if name in entry}) for entry in content["modules"]
        ),
        kept=dict(content["kept"]),
        notes=tuple(content["notes"]),
        request=dict(content["request"]),
        seconds=content["seconds"],
    )


def read_report(folder: Path) -> Report:
    content = read_json(folder / FILE)
    if content.get("version") != VERSION:
        raise QuantError(f"{folder / FILE} has version {content.get('version')!r}, and this release reads {VERSION}")
    try:
        return from_json(content)
    except (KeyError, TypeError, ValueError) as error:
        raise QuantError(f"{folder / FILE} is damaged ({error!r})") from error
