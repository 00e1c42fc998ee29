"""Everything that is settled before a run starts. All that can be refused is refused here, from shapes alone."""

import dataclasses
import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._errors import QuantError, log, some
from ..calibration._rows import Amount, Data, RowMaker
from ..methods._base import Method, require_method
from ..methods._eora import MOST_RANK
from ..models._checkpoint import Checkpoint
from ..models._source import UNKNOWN_LAYER, Linear, Source
from ..models._whole import context_length, natural_dtype
from ._allocate import allocate, sharing_groups
from ._allocation import Allocation, applied, read_allocation
from ._budget import Budget, analysed_share, make_budget
from ._documents import most_bytes
from ._machine import parse_size, release, shown
from ._plan import EFFORTS, Plan, make_plan, parse_override
from ._ranks import Ranks

_TOKENS_PER_CHANNEL = 8
LATER_SETTINGS = {"effort": "default", "size": None, "allocation": None, "whole_bits": False, "eora_rank": 0}
"""Runs and reports that do not name these had these values."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `quantize` that shape the run."""

    method: Method
    calibration: Data | None
    rows: int | None
    seq_len: int | None
    head_bits: float | None
    overrides: Iterable[str]
    seed: int
    max_memory: int | str | None
    effort: str = "default"
    size: int | str | None = None
    allocation: str | os.PathLike[str] | Allocation | None = None
    whole_bits: bool = False
    eora_rank: int = 0


class Job:
    def __init__(
        self, model: str | os.PathLike[str], out: str | os.PathLike[str], options: Options, ranks: Ranks
    ) -> None:
        self.options, self.ranks, self.out = options, ranks, Path(os.path.expanduser(out)).resolve()
        method, texts = options.method, options.overrides
        require_method(method)
        if options.effort not in EFFORTS:
            raise QuantError(f"effort is {options.effort!r}; use one of {', '.join(EFFORTS)}")
        if options.effort == "max" and not method.needs_calibration:
            raise QuantError(f"{method.name} takes no calibration, which the effort max needs; use gptq")
        if type(options.eora_rank) is not int or not 0 <= options.eora_rank <= MOST_RANK:
            raise QuantError(f"the EoRA rank is {options.eora_rank!r}; it must be from 1 to {MOST_RANK}, or 0 for none")
        if options.size is not None and len(method.rates()) == 1:
            raise QuantError(f"{method.name} has one rate, so it cannot fit a size; use exl3 or gptq")
        if options.size is not None and options.allocation is not None:
            raise QuantError("an allocation settles the size; give one or the other")
        self.size = None if options.size is None else parse_size("size", options.size)
        self._allocation = None if options.allocation is None else read_allocation(options.allocation)
        self._max_memory = None if options.max_memory is None else parse_size("max memory", options.max_memory)
        self._overrides = [parse_override(text, method) for text in ([texts] if isinstance(texts, str) else texts)]
        self.checkpoint = checkpoint = Checkpoint(model)
        self.source = Source(checkpoint, ranks.device, natural_dtype(checkpoint.config(), ranks.device))
        plan = make_plan(self.source, method, options.head_bits, self._overrides, options.whole_bits)
        is_mixed = self._allocation is None and bool(plan.open) and bool(self.size or method.bits % 1)
        allocates = is_mixed and method.needs_calibration
        self.plan = dataclasses.replace(
            plan if self._allocation is None else applied(plan, self._allocation),
            effort=options.effort,
            allocates=allocates,
            is_allocated=is_mixed or self._allocation is not None,
            eora_rank=options.eora_rank,
        )
        """Until `allocate` has been called, its rates may be guesses."""
        if options.eora_rank and not any(map(self.plan.is_adapted, plan.methods)):
            raise QuantError("only the head is left to quantize, and it gets no EoRA adapter")
        default_rows, length = (32, 512) if ranks.device.type == "cpu" else (128, 2048)
        defaults = (16 if ranks.device.type == "cpu" else 32) if options.effort == "fast" else default_rows, length
        self.amount = Amount(options.rows, options.seq_len, *defaults, context_length(self.source.config))
        maker = RowMaker(lambda: checkpoint.tokenizer, self.source.vocabulary, self.amount, start_token=True)
        self.given: list[torch.Tensor] | None = []
        """The calibration rows, or None if they are to be sampled."""
        if self.plan.needs_calibration:
            self.given = None if options.calibration is None else maker.rows(options.calibration)
        elif options.calibration is not None:
            log.warning("%s takes no calibration, so that data is not used.", method.name)
        if self.size:
            self.plan = self._within_size(self.size, {}, None)
            if (least := self.output_bytes(self.plan)) > self.size:
                raise QuantError(
                    f"the size is {shown(self.size)}, and this model takes {shown(least)} at the lowest rate; "
                    f"{'the EoRA adapter, ' if options.eora_rank else ''}"
                    "embeddings, and modules that are skipped or overridden, do not shrink with it"
                )

    def _rates(self, linear: Linear, mean: float) -> list[float]:
        rates = self.plan.methods[linear].rates_around(mean)
        return [rate for rate in rates if not self.options.whole_bits or rate % 1 == 0]

    def _within_size(self, size: int, sensitivities: Mapping[str, float], inputs: list[list[str]] | None) -> Plan:
        plan, changed = self.plan, functools.cache(lambda method, bits: method.changed(bits=bits))

        def cost(x: Linear, rate: float) -> float:
            return changed(plan.methods[x], rate).stored_bytes(x.in_features, x.out_features, x.has_bias)

        mean = 4 if self.output_bytes(plan.with_rates(dict.fromkeys(plan.open, 4))) <= size else 3
        rates = functools.partial(self._rates, mean=mean)
        return allocate(plan, sharing_groups(plan, inputs), sensitivities, rates, cost, self.output_bytes, size)

    def allocate(self, sensitivities: Mapping[str, float], inputs: list[list[str]]) -> Plan:
        """`inputs` are the names of linears that share one."""
        if self.size:
            return self._within_size(self.size, sensitivities, inputs)
        plan, mean = self.plan, self.options.method.bits
        return allocate(
            plan,
            sharing_groups(plan, inputs),
            sensitivities,
            functools.partial(self._rates, mean=mean),
            lambda linear, rate: linear.weights * rate,
            lambda own: sum(linear.weights * own.methods[linear].bits for linear in own.open),
            mean * sum(linear.weights for linear in plan.open) + 1e-3,
        )

    def output_bytes(self, plan: Plan) -> int:
        """An upper bound for all files of the output, by about 100 bytes a module."""
        request = {"source": "." * 64, **self._settings}
        return most_bytes(self.source, self.options.method, plan, self._lengths, self.notes(plan), request)

    @property
    def _lengths(self) -> list[int]:
        return [self.amount.length] * self.amount.count if self.given is None else list(map(len, self.given))

    def analysed_rows(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        own = self.own_rows(rows)
        return own[analysed_share(sum(map(len, own)))]

    def own_rows(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        return sorted(rows, key=len)[self.ranks.share(len(rows))] if rows else []

    @property
    def tokens(self) -> int:
        return sum(self._lengths)

    def budget(self, samples: bool) -> Budget:
        if self.given is not None:
            lengths = Counter(map(len, self.own_rows(self.given)))
        else:
            lengths = Counter({self.amount.length: len(range(self.amount.count)[self.ranks.share(self.amount.count)])})
        release(self.ranks.device)  # what the tokenizer used
        return make_budget(self.source, self.plan, lengths, samples, self._max_memory)

    @functools.cached_property
    def request(self) -> dict[str, Any]:
        """What the result depends on. This reads the whole source."""
        return {"source": hashlib.sha256(b"".join(self.checkpoint.digests.values())).hexdigest(), **self._settings}

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        options, amount, rates = self.options, self.amount, self._allocation
        return {
            "method": options.method.name,
            **options.method.settings(),
            "head_bits": options.head_bits,
            "overrides": [override.text for override in self._overrides],
            "calibration": f"sampled, {amount.count} x {amount.length}" if self.given is None else _digest(self.given),
            "seed": options.seed,
            "effort": options.effort,
            "size": self.size,
            "allocation": rates and hashlib.sha256(json.dumps(rates, sort_keys=True).encode()).hexdigest(),
            "whole_bits": bool(options.whole_bits),
            "eora_rank": options.eora_rank,
        }

    @property
    def identity(self) -> dict[str, Any]:
        """The request, with each file of the source by itself."""
        request = {name: value for name, value in self.request.items() if (name, value) not in LATER_SETTINGS.items()}
        return request | {"source": {name: digest.hex() for name, digest in self.checkpoint.digests.items()}}

    def notes(self, plan: Plan | None = None) -> list[str]:
        plan = plan or self.plan
        methods, notes = plan.methods, self.options.method.notes(plan.outline)
        if unknown := [name for name, reason in self.plan.kept.items() if reason == UNKNOWN_LAYER]:
            notes.append(f"Large weights stay as they are in modules that are not linear layers: {some(unknown)}.")
        if self.size and all(methods[x].bits == methods[x].rates()[-1] for x in plan.open):
            notes.append("No rate can be raised further, so the result may be well under the size.")
        widest = max(linear.in_features for linear in methods)
        if 0 < self.tokens < _TOKENS_PER_CHANNEL * widest:
            notes.append(
                f"{self.tokens} calibration tokens are few for a linear with {widest} inputs; "
                f"{_TOKENS_PER_CHANNEL * widest} or more give a better model."
            )
        return notes


def _digest(rows: list[torch.Tensor]) -> str:
    """Of the rows as one JSON list."""
    digest = hashlib.sha256()
    for number, row in enumerate(rows):
        digest.update(f"{', ' if number else '['}{json.dumps(row.tolist())}".encode())
    digest.update(b"]")
    return digest.hexdigest()
