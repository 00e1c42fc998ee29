"""Decides which module gets which settings, before any weight is read."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from .._errors import QuantError, about
from ..methods._base import Layer, Method, Outline, for_one_module
from ..models._source import Linear, Source

PLAIN_BITS = 16
EFFORTS = ("fast", "default", "max")


@dataclass(frozen=True)
class Override:
    text: str
    pattern: re.Pattern[str]
    settings: dict[str, Any] | None
    """None to skip."""

    def matches(self, linear: Linear) -> bool:
        return bool(self.pattern.search(linear.name) or self.pattern.search(linear.stored_name))


@dataclass(frozen=True)
class Plan:
    methods: dict[Linear, Method]
    """For every module to be quantized, with a rate that one module can have."""
    kept: dict[str, str]
    """Why each other module stays as it is."""
    blocks: range
    outline: Outline
    open: list[Linear]
    """Those whose rate the user has left to us."""
    effort: str = "default"
    allocates: bool = False
    """Whether the open rates are yet to follow measured sensitivities."""
    is_allocated: bool = False
    """Whether they are worth saving."""
    eora_rank: int = 0

    def with_rates(self, rates: Mapping[Linear, float]) -> Self:
        changed = functools.cache(lambda method, bits: method.changed(bits=bits))
        methods = {x: changed(own, rates[x]) if x in rates else own for x, own in self.methods.items()}
        layers = {x.stored_name: Layer(own, x.in_features, x.out_features) for x, own in methods.items()}
        return dataclasses.replace(self, methods=methods, outline=dataclasses.replace(self.outline, layers=layers))

    def is_two_sided(self, linear: Linear) -> bool:
        return self.effort == "max" and linear.block is not None and self.methods[linear].uses_fisher

    def is_adapted(self, linear: Linear) -> bool:
        """Not the head, which is never in memory whole."""
        return self.eora_rank > 0 and linear.block is not None

    @property
    def folds(self) -> bool:
        return any(method.folds for method in self.methods.values())

    @property
    def tunes(self) -> bool:
        return self.effort == "max"

    @functools.cached_property
    def _by_block(self) -> dict[int | None, list[Linear]]:
        linears = defaultdict(list)
        for linear in self.methods:
            linears[linear.block].append(linear)
        return linears

    def of_block(self, block: int | None) -> list[Linear]:
        return self._by_block[block]

    @property
    def steps(self) -> list[int | None]:
        """Every block, and then None if the head is quantized."""
        return [*self.blocks, None] if self.of_block(None) else [*self.blocks]

    @property
    def needs_drift(self) -> bool:
        methods = self.methods.values()
        only_adapters_calibrate = self.eora_rank > 0 and not any(method.needs_calibration for method in methods)
        return self.tunes or only_adapters_calibrate or any(method.needs_drift for method in methods)

    @property
    def needs_calibration(self) -> bool:
        return self.eora_rank > 0 or any(method.needs_calibration for method in self.methods.values())

    def stored_bytes(self, linear: Linear) -> int:
        return self.methods[linear].stored_bytes(linear.in_features, linear.out_features, linear.has_bias)

    def adapter_bytes(self, linear: Linear) -> int:
        return 2 * self.eora_rank * (linear.in_features + linear.out_features) * self.is_adapted(linear)


def _value(text: str) -> float | bool | str:
    try:
        return float(text)
    except ValueError:
        word = text.strip().lower()
        return {"true": True, "false": False}.get(word, word)


def parse_override(text: str, method: Method) -> Override:
    """`REGEX:skip`, or `REGEX:name=value,...`."""
    with about(f"the override {text!r}"):
        pattern, _, action = text.rpartition(":")
        pairs = [part.partition("=") for part in action.split(",")]
        skip = action.strip().lower() == "skip"
        if not pattern or not (skip or all(equals for _, equals, _ in pairs)):
            raise QuantError("write it as 'REGEX:bits=6' or 'REGEX:skip'")
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise QuantError(f"the pattern is not a regular expression ({error})") from error
        settings = None if skip else {name.strip().lower().replace("-", "_"): _value(value) for name, _, value in pairs}
        if settings:
            for_one_module(method, **{"bits": method.rates()[0]} | settings)
    return Override(text, compiled, settings)


def make_plan(
    source: Source, method: Method, head_bits: float | None, overrides: Iterable[Override], whole_bits: bool = False
) -> Plan:
    linears, kept = source.survey()
    settings: dict[Linear, dict[str, Any] | None] = {linear: {} for linear in linears}
    head = next((linear for linear in linears if linear.block is None), None)
    if head_bits is None and not source.head_tied_to:
        head_bits = method.default_head_bits
    if head and head_bits not in (None, PLAIN_BITS):
        with about("head bits"):
            settings[head] = {"bits": for_one_module(method, bits=head_bits).bits}
    elif head:
        kept[head.name] = "tied to the embedding" if source.head_tied_to else "head bits are 16"
        del settings[head]

    for override in overrides:  # a later one wins
        matched = [linear for linear in settings if override.matches(linear)]
        alone = next((name for name in kept if override.pattern.search(name)), None)
        if not matched and not (alone and override.settings is None):
            hint = (
                f"{alone} is left alone: {kept[alone]}"
                if alone
                else f"names look like {linears[0].name}"
                if linears
                else ""
            )
            raise QuantError(f"the override {override.text!r} matches no module to quantize; {hint}")
        for linear in matched:
            settings[linear] = None if override.settings is None else (settings[linear] or {}) | override.settings

    chosen = {linear: own for linear, own in settings.items() if own is not None}
    kept |= {linear.name: "skipped by an override" for linear in settings if linear not in chosen}
    if not chosen:
        raise QuantError("no module is left to quantize")
    packed_experts = {linear.experts for linear in chosen if linear.experts}
    if torn := next((linear for linear in settings if linear not in chosen and linear.experts in packed_experts), None):
        raise QuantError(
            f"an override skips {torn.name} but not all of {torn.experts}; skip a layer's experts together"
        )
    left = {linear: method.changed(**own).rates() for linear, own in chosen.items() if "bits" not in own}
    rates = _spread(
        {x: [rate for rate in own if not whole_bits or rate % 1 == 0] for x, own in left.items()}, method.bits
    )
    methods = {}
    for linear, own in chosen.items():
        with about(linear.name):
            methods[linear] = for_one_module(method, **{"bits": rates.get(linear)} | own)
    outline = functools.partial(_outline, source, [linear for linear in linears if linear not in methods], kept)
    settled = method.settled(outline(methods))
    methods = {linear: settled[linear.stored_name] for linear in methods}
    return Plan(methods, kept, range(len(source.blocks)), outline(methods), list(left))


def _outline(source: Source, skipped: list[Linear], kept: dict[str, str], methods: dict[Linear, Method]) -> Outline:
    layers = {x.stored_name: Layer(method, x.in_features, x.out_features) for x, method in methods.items()}
    plain = dict.fromkeys([*(linear.stored_name for linear in skipped), *source.stored_linears(kept)])
    head = next((linear.stored_name for linear in (*methods, *skipped) if linear.block is None), None)
    return Outline(layers, list(plain), head, source.config.hidden_size)


def _spread(choices: dict[Linear, list[float]], mean: float) -> dict[Linear, float]:
    """Rates whose mean over weights comes as near to `mean` as it can from below, with nothing measured.

    All start at the rate below. Groups that run together are then raised a step while the budget
    lasts: small ones first, which puts attention before the MLP, and the ends of the model before
    its middle. This order is exllamav3's.
    """
    rates = {linear: max(rate for rate in own if rate <= mean) for linear, own in choices.items()}
    groups: dict[object, list[Linear]] = defaultdict(list)
    for linear in choices:
        groups[linear.experts or (linear.name.rpartition(".")[0], linear.in_features)].append(linear)
    last = max((linear.block or 0 for linear in choices), default=0)

    def priority(group: list[Linear]) -> tuple[int, int]:
        block = group[0].block or 0
        return max(linear.weights for linear in group) * (len(group) if group[0].experts else 1), min(
            block, last - block
        )

    budget = sum((mean - rates[linear]) * linear.weights for linear in choices)
    for group in sorted(groups.values(), key=priority):
        raised = {linear: min(rate for rate in choices[linear] if rate >= mean) for linear in group}
        cost = sum((raised[linear] - rates[linear]) * linear.weights for linear in group)
        if cost <= budget + 1e-3:
            budget -= cost
            rates |= raised
    return rates
