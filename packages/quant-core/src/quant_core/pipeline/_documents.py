"""The JSON files beside a model's weights, and the size of the whole folder before it is made."""

import copy
import json
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import torch

from ..formats import _adapter
from ..methods._base import Method, header
from ..models._source import Source
from . import _allocation, _report
from ._plan import Plan
from ._report import ModuleReport, Report
from ._shards import Entry, shard_bytes

Headers = Mapping[str, Mapping[str, torch.Tensor]]
"""By stored name and suffix."""
ADAPTER_FILE = f"{_adapter.FOLDER}/{_adapter.WEIGHTS}"
_LONGEST_FLOAT = -1.2345678901234567e-100
_LONGEST_FALLBACK = 80


def quantizer_tag() -> str:
    return f"quant-core:{metadata.version('quant-core')}"


def encoded(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of config.json's content, for a model whose head is stored by itself."""
    config = copy.deepcopy(config)
    for section in (config, config.get("text_config") or {}):
        section["tie_word_embeddings"] = False
    return config


def _facts(plan: Plan, lengths: Sequence[int]) -> dict[str, Any]:
    body = {linear: own for linear, own in plan.methods.items() if linear.block is not None} or plan.methods
    mean = sum(linear.weights * own.bits for linear, own in body.items()) / sum(linear.weights for linear in body)
    head = [own.bits for linear, own in plan.methods.items() if linear.block is None]
    return {
        "bits": round(mean, 4),
        **({"head_bits": head[0] if head[0] % 1 else int(head[0])} if head else {}),
        "calibration": {"rows": len(lengths), "cols": max(lengths, default=0)},
        "meta": {"quantizer": [quantizer_tag()]},
    }


def documents(
    source: Source, method: Method, plan: Plan, headers: Headers, lengths: Sequence[int], report: Report
) -> dict[str, Any]:
    """By file name. `lengths` are the calibration rows'."""
    quantization, side_file = method.config(plan.outline, headers, _facts(plan, lengths))
    config = source.checkpoint.raw_config | {"quantization_config": quantization}
    adapter = _adapter.config(plan.eora_rank, [x.name for x in plan.methods if plan.is_adapted(x)])
    return {
        **({f"{_adapter.FOLDER}/{_adapter.CONFIG}": adapter} if plan.eora_rank else {}),
        "config.json": untied(config) if plan.of_block(None) else config,
        side_file: quantization,
        _report.FILE: _report.to_json(report),
        **({_allocation.FILE: _allocation.to_json(plan)} if plan.is_allocated else {}),
    }


def entries(source: Source, plan: Plan, headers: Headers) -> dict[str, Entry]:
    stored, carried = source.checkpoint.tensors, source.carried_keys(list(plan.methods))
    packed = {f"{name}.{suffix}": Entry.of(own) for name, tensors in headers.items() for suffix, own in tensors.items()}
    return {name: Entry.stored(stored, key) for name, key in carried.items()} | packed


def adapter_entries(plan: Plan) -> dict[str, Entry]:
    return {
        key: Entry.of(header(torch.float16, *shape))
        for x in filter(plan.is_adapted, plan.methods)
        for key, shape in zip(
            _adapter.keys(x.name), [(plan.eora_rank, x.in_features), (x.out_features, plan.eora_rank)], strict=True
        )
    }


def most_bytes(
    source: Source, method: Method, plan: Plan, lengths: Sequence[int], notes: Sequence[str], request: dict[str, Any]
) -> int:
    """Of all files of the output. What is not known yet, such as each module's error, is taken at its longest."""
    headers = {x.stored_name: own.headers(x.in_features, x.out_features, x.has_bias) for x, own in plan.methods.items()}
    modules = [
        ModuleReport(
            name=linear.name,
            bits=own.bits,
            weights=linear.weights,
            bytes=plan.stored_bytes(linear),
            error=_LONGEST_FLOAT,
            tokens=sum(lengths),
            damping=_LONGEST_FLOAT,
            seconds=1234567.123,
            fallback="." * _LONGEST_FALLBACK,
            folded_into=linear.name + "." * 32 if own.folds else None,
            repaired=_LONGEST_FLOAT if plan.eora_rank else 0.0,
        )
        for linear, own in plan.methods.items()
    ]
    notes = (*notes, *["." * 2 * _LONGEST_FALLBACK] * 6)
    report = Report(modules=tuple(modules), kept=plan.kept, notes=notes, request=request, seconds=_LONGEST_FLOAT)
    shards, index = shard_bytes(entries(source, plan, headers))
    shards += shard_bytes(adapter_entries(plan), ADAPTER_FILE)[0] if plan.eora_rank else 0
    texts = documents(source, method, plan, headers, lengths, report) | index
    copied = [file for file in source.checkpoint.side_files() if str(file) not in texts]
    side = sum((source.checkpoint.folder / file).stat().st_size for file in copied)
    return shards + side + sum(len(encoded(content)) for content in texts.values())
