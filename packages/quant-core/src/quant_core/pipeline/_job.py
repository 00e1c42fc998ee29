"""Everything that is settled before a run starts. All that can be refused is refused here, from shapes alone."""

import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._errors import QuantError, log, some
from ..calibration._rows import Amount, Data, RowMaker
from ..methods._base import Method
from ..models._checkpoint import Checkpoint
from ..models._source import UNKNOWN_LAYER, Source
from ..models._whole import context_length, natural_dtype
from ._budget import Budget, make_budget
from ._machine import parse_size, release
from ._plan import make_plan, parse_override
from ._ranks import Ranks

_TOKENS_PER_CHANNEL = 8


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


class Job:
    def __init__(
        self, model: str | os.PathLike[str], out: str | os.PathLike[str], options: Options, ranks: Ranks
    ) -> None:
        self.options, self.ranks, self.out = options, ranks, Path(os.path.expanduser(out)).resolve()
        method, texts = options.method, options.overrides
        if not isinstance(method, Method):
            raise QuantError(f"method is {method!r}; pass settings such as quant_core.EXL3(bits=4)")
        self._max_memory = None if options.max_memory is None else parse_size("max memory", options.max_memory)
        self._overrides = [parse_override(text, method) for text in ([texts] if isinstance(texts, str) else texts)]
        self.checkpoint = checkpoint = Checkpoint(model)
        self.source = Source(checkpoint, ranks.device, natural_dtype(checkpoint.config(), ranks.device))
        self.plan = make_plan(self.source, method, options.head_bits, self._overrides)
        defaults = (32, 512) if ranks.device.type == "cpu" else (128, 2048)
        self.amount = Amount(options.rows, options.seq_len, *defaults, context_length(self.source.config))
        maker = RowMaker(lambda: checkpoint.tokenizer, self.source.vocabulary, self.amount, start_token=True)
        self.given: list[torch.Tensor] | None = []
        """The calibration rows, or None if they are to be sampled."""
        if self.plan.needs_calibration:
            self.given = None if options.calibration is None else maker.rows(options.calibration)
        elif options.calibration is not None:
            log.warning("%s takes no calibration, so that data is not used.", method.name)

    def own_rows(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        return sorted(rows, key=len)[self.ranks.share(len(rows))] if rows else []

    @property
    def tokens(self) -> int:
        return self.amount.count * self.amount.length if self.given is None else sum(map(len, self.given))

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
        options, amount = self.options, self.amount
        return {
            "source": hashlib.sha256(b"".join(self.checkpoint.digests.values())).hexdigest(),
            "method": options.method.name,
            **options.method.settings(),
            "head_bits": options.head_bits,
            "overrides": [override.text for override in self._overrides],
            "calibration": f"sampled, {amount.count} x {amount.length}" if self.given is None else _digest(self.given),
            "seed": options.seed,
        }

    @property
    def identity(self) -> dict[str, Any]:
        """The request, with each file of the source by itself."""
        return self.request | {"source": {name: digest.hex() for name, digest in self.checkpoint.digests.items()}}

    def notes(self) -> list[str]:
        methods = self.plan.methods
        notes = self.options.method.notes(self.plan.outline)
        if unknown := [name for name, reason in self.plan.kept.items() if reason == UNKNOWN_LAYER]:
            notes.append(f"Large weights stay as they are in modules that are not linear layers: {some(unknown)}.")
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
