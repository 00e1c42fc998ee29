"""An allocation as people save and edit it: a rate for each module by name."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import QuantError, about, first_line, some
from ..methods._base import for_one_module
from ._plan import Plan

FILE = "quant_allocation.json"
VERSION = 1
_MAX_BYTES = 16 << 20
Allocation = Mapping[str, float]


def allocation_of(plan: Plan) -> dict[str, float]:
    """Of the open rates. A layer's experts are one entry if they are alike."""
    alike = defaultdict(set)
    for linear in plan.open:
        alike[linear.experts].add(plan.methods[linear].bits)
    return {x.experts if x.experts and len(alike[x.experts]) == 1 else x.name: plan.methods[x].bits for x in plan.open}


def to_json(plan: Plan) -> dict[str, Any]:
    return {"version": VERSION, "bits": allocation_of(plan)}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, value in pairs:
        if content.setdefault(name, value) is not value and content[name] != value:
            raise QuantError(f"{name} is there twice, with different values")
    return content


def _read(path: Path) -> Any:
    if not path.is_file():
        raise QuantError("there is no such file")
    if path.stat().st_size > _MAX_BYTES:
        raise QuantError("it is larger than the limit of 16 MiB")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except QuantError:
        raise
    except (ValueError, RecursionError) as error:
        raise QuantError(f"it is not valid JSON: {first_line(error)}") from error
    fields = {name.lower(): value for name, value in content.items()} if isinstance(content, dict) else {}
    if fields.get("version", VERSION) not in (VERSION, str(VERSION)):
        raise QuantError(f"it has version {fields['version']!r}, and this release reads {VERSION}")
    return fields.get("bits")


def read_allocation(given: str | os.PathLike[str] | Allocation) -> dict[str, float]:
    """From a file, the folder of a model that was made with one, or the rates themselves."""
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given))
        with about(path := path / FILE if path.is_dir() else path):
            return _checked(_read(path))
    with about("the allocation"):
        return _checked(given)


def _checked(rates: object) -> dict[str, float]:
    if not isinstance(rates, Mapping) or not rates:
        raise QuantError('it must give "bits" for each module by name')
    for name, rate in rates.items():
        if not re.fullmatch(r"\s*[1-9]\d?(\.\d*)?\s*", str(rate)):
            raise QuantError(f"{name} has {str(rate)[:40]!r}; it must be a number of bits")
    return {str(name): float(rate) for name, rate in rates.items()}


def applied(plan: Plan, allocation: Allocation) -> Plan:
    """A linear's own entry comes before that of its layer's experts. Overrides and the head's rate stay."""
    linears = [linear for linear in plan.methods if linear.block is not None]
    known = {*(name for x in linears for name in (x.name, x.experts)), *plan.kept}
    known |= {name.rsplit(".", 2)[0] for name, reason in plan.kept.items() if "override" in reason}
    if unknown := [name for name in allocation if name not in known]:
        raise QuantError(
            f"the allocation names {some(unknown)}, which this model's blocks lack; the head's rate is --head-bits"
        )
    rates = {}
    for linear in plan.open:
        if rate := allocation.get(linear.name) or allocation.get(linear.experts or ""):
            with about(f"the allocation: {linear.name}"):
                rates[linear] = for_one_module(plan.methods[linear], bits=rate if rate % 1 else int(rate)).bits
    return plan.with_rates(rates)
