"""What a run needs of memory and disk, from shapes alone, and what it does with the memory that is left.

The figures are upper estimates. None of the choices made here changes the solved tensors.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from .._errors import QuantError
from ..calibration._importance import panel_shape
from ..methods import _eora
from ..methods._base import Method
from ..methods._sensitivity import SKETCH, SUMS
from ..methods._stacking import StackingMethod
from ..models._predictions import LOGITS_AT_ONCE
from ..models._source import Linear, Source
from ..models._whole import sampling_bytes
from ._fold import SAMPLED_TOKENS
from ._machine import Memory, memory_of, shown
from ._plan import Plan
from ._shares import COLUMN_STEP, batch_size, range_limit

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
BACKWARD_TOKENS = {"cpu": 1024, "cuda": 4096}
_ANALYSED_TOKENS = 1 << 16  # for each rank: every block's input is kept
_CPU_MEMO_BYTES = 2 << 30
_CPU_SAMPLING_BYTES = 4 << 30
_OVERHEAD = {"cpu": 150_000_000, "cuda": 500_000_000}  # code not yet paged in, and the libraries' scratch memory
_SLACK = 1.15  # what allocators lose between pieces


@dataclass(frozen=True)
class Budget:
    """In bytes, for one rank."""

    limit: float
    least: int
    """With every activation on disk, and one batch of experts at a time."""
    activations: int
    shelf: int
    """Room for activations."""
    sums: int
    """Room for the statistics of more experts."""
    memo: int
    """Room for outputs that would otherwise be computed again."""
    peak: int
    sampling: int
    """Room for sampling, beside the model."""
    packed: int
    output: int
    analysis: int = 0
    """Activations of the analyse pass. They get the room of all three above."""
    findings: int = 0

    @property
    def analysis_shelf(self) -> int:
        return self.shelf + self.sums + self.memo

    @property
    def spilled(self) -> int:
        return max(self.activations - self.shelf, self.analysis - self.analysis_shelf, 0)

    @property
    def disk(self) -> int:
        """Packed blocks are on disk twice while the output is written."""
        return self.packed + self.output + self.spilled + self.findings


def sums_bytes(linear: Linear) -> int:
    return 4 * linear.in_features * (2 * linear.in_features + linear.out_features)


def analysed_share(tokens: int) -> slice:
    """Of rows that hold so many."""
    return slice(None, None, -(-tokens // _ANALYSED_TOKENS) or 1)


def batch_tokens(plan: Plan, kind: str, total: int) -> int:
    """Tuning needs several batches, and keeps what a backward pass needs of one."""
    most = BATCH_TOKENS.get(kind, 2048)
    return min(most, 4096, max(total // 8, 1)) if plan.tunes else most


def widest_panel(linear: Linear | None) -> int:
    return 512 if linear and linear.experts else 4096


def _panel_bytes(size: int, linear: Linear | None) -> int:
    count, width = panel_shape(size, widest_panel(linear))
    return 4 * count * width**2


def _fisher_bytes(source: Source, plan: Plan, block: int | None) -> list[int]:
    """Each one's, in float32."""
    own = [_panel_bytes(x.out_features, x) for x in plan.of_block(block) if plan.is_two_sided(x)]
    return own + [_panel_bytes(source.config.hidden_size, None)] * (plan.tunes and block is not None)


def _analysis_bytes(source: Source, plan: Plan, block: int, total: int, length: int) -> int:
    linears, kind = plan.of_block(block), source.device.type
    tokens = min(total, max(BACKWARD_TOKENS.get(kind, 1024), length))
    panels, sketches = _fisher_bytes(source, plan, block), 0
    if plan.allocates:
        panels += [_panel_bytes(linear.in_features, linear) for linear in linears]
        sketches = sum(4 * SKETCH * (x.in_features + SUMS * x.out_features) for x in linears)
        sketches += 4 * 3 * max((linear.weights for linear in linears), default=0)
    work = 2 * sum(panels) + 4 * max(panels, default=0) + sketches + 2 * _forward_bytes(source, linears, tokens, length)
    head = 4 * (8 * LOGITS_AT_ONCE.get(kind, 1 << 22) + 8 * tokens * source.config.hidden_size)
    return max(source.block_bytes(block) + work, head)


def _forward_bytes(source: Source, linears: list[Linear], tokens: int, length: int) -> int:
    """One batch on its way through a block, and into the statistics."""
    hidden, itemsize = source.config.hidden_size, source.dtype.itemsize
    widest = max([hidden, *(linear.out_features for linear in linears if linear.block is not None)])
    inputs = max([hidden, *(linear.in_features for linear in linears)])
    per_token = itemsize * (3 * widest + 8 * hidden + inputs) + 4 * 3 * inputs
    if any(linear.experts for linear in linears):
        per_token += 2 * itemsize * inputs * (getattr(source.config, "num_experts_per_tok", None) or 8)
    return tokens * (per_token + length * source.attention_bytes)


def _solve_bytes(method: Method, inputs: int, outputs: int) -> int:
    return 4 * 3 * inputs * outputs + method.working_bytes(inputs, outputs)


def _stack_bytes(method: StackingMethod, group: list[Linear], shapes: Counter[tuple[int, int]], kind: str) -> int:
    """What a stack takes beyond one solve: its other matrices with their sums, and the problem that ends it."""
    inputs, widths, most = group[0].in_features, Counter(linear.out_features for linear in group), 0
    for outputs, alike in widths.items():
        if (size := method.stack_size(inputs, outputs, kind)) > 1:
            count = min(size, shapes[inputs, outputs])
            sums = (count - 1) // (alike if inputs != outputs else 1) * max(map(sums_bytes, group))
            following = 4 * 3 * inputs * max(widths.keys() - {outputs}, default=0)
            most = max(most, (count - 1) * method.stacked_bytes(inputs, outputs) + sums + following)
    return most


def _folding_bytes(source: Source, linears: list[Linear]) -> int:
    """The sampled inputs, of which each token has a few experts', and one linear in float32."""
    routed = max((x.in_features for x in linears if x.experts), default=0)
    routed *= getattr(source.config, "num_experts_per_tok", None) or 8
    widths = [x.in_features for x in linears if not x.experts]
    inputs = sum(widths) + 2 * max(widths, default=0) + routed
    return 4 * (SAMPLED_TOKENS * inputs + 2 * max((x.weights for x in linears), default=0))


def _step_bytes(source: Source, plan: Plan, block: int | None, tokens: int, length: int, limit: int) -> int:
    linears = plan.of_block(block)
    work = _forward_bytes(source, linears, tokens, length)
    groups: dict[object, list[Linear]] = defaultdict(list)
    for linear in linears:
        groups[linear.name.rpartition(".")[0], linear.in_features].append(linear)
    kind, shapes = source.device.type, Counter((linear.in_features, linear.out_features) for linear in linears)
    for group in groups.values():
        method, inputs = plan.methods[group[0]], group[0].in_features
        widths = [min(linear.out_features, limit // inputs + COLUMN_STEP) for linear in group]
        if isinstance(method, StackingMethod):
            work = max(work, _solve_bytes(method, inputs, max(widths)) + _stack_bytes(method, group, shapes, kind))
            continue
        batch = min(batch_size(method, group, kind), len(groups)) if group[0].experts else 1
        solve = _solve_bytes(method, inputs, sum(widths) if method.solves_together else max(widths))
        work = max(work, batch * solve + (batch - 1) * sums_bytes(group[0]))
    adapted = [_eora.working_bytes(x.in_features, x.out_features) for x in linears if plan.is_adapted(x)]
    work = max([work, *adapted])
    if plan.folds and block is not None:
        work = max(work, _forward_bytes(source, linears, tokens, length) + _folding_bytes(source, linears))
    if fishers := _fisher_bytes(source, plan, block):
        stacks = (batch_size(plan.methods[x], [x], kind) * _panel_bytes(x.out_features, x) for x in linears)
        widened = 4 * sum(linear.weights for linear in linears) * (source.dtype != torch.float32)
        tuning = 3 * _forward_bytes(source, linears, tokens, length) + widened + fishers[-1]
        work = max(work + 5 * max(stacks, default=0), tuning)
        work += sum(fishers) * (kind == "cpu")
    packed = 3 * sum(plan.stored_bytes(x) + plan.adapter_bytes(x) for x in linears) if kind == "cpu" else 0
    measured = linears if plan.needs_calibration else []
    if block is None:
        return work + 8 * max((linear.in_features**2 for linear in measured), default=0) + packed
    weights = source.block_bytes(block)
    solved = sum(linear.weights for linear in linears) * source.dtype.itemsize
    # While a block is read, its file's pages and the parts of fused experts are there as well.
    return weights + max(2 * weights, solved + work + max(map(sums_bytes, measured), default=0) + packed)


def _sampling_room(source: Source, memory: Memory, limit: float, rows: int, length: int) -> tuple[int, int]:
    """The room beside the model, and the peak. It does not follow the free memory, or nor would the sampled text."""
    model, pages, per_row = sampling_bytes(source.model, source.checkpoint, source.device, source.dtype, length)
    held = memory.used + _OVERHEAD.get(source.device.type, 0) + model
    least = int(held + max(pages, _SLACK * per_row))
    if least > limit:
        raise QuantError(
            f"sampling calibration text takes the whole model, about {shown(least)} of memory, and there is "
            f"{shown(limit)}. Pass --calibration FILE with any text or chats: then one block is held at a time"
        )
    on_gpu = source.device.type == "cuda"
    room = int(min(memory.total // 8 if on_gpu else _CPU_SAMPLING_BYTES, (limit - held) / _SLACK))
    room -= room % (1 << max(room.bit_length() - 3, 0))  # so that small changes in what is held do not move it
    return room, max(least, int(held + _SLACK * min(room, rows * per_row + (0 if on_gpu else model))))


def make_budget(source: Source, plan: Plan, lengths: Counter[int], samples: bool, max_memory: int | None) -> Budget:
    """`lengths` counts this rank's rows by their tokens. Raises if the run cannot fit."""
    kind, memory = source.device.type, memory_of(source.device)
    limit = min(max_memory or math.inf, memory.total)
    total, longest = sum(length * count for length, count in lengths.items()), max(lengths, default=0)
    tokens = min(total, max(batch_tokens(plan, kind, total), longest))
    ranges = range_limit(plan.methods)
    step = max(_step_bytes(source, plan, block, tokens, longest, ranges) for block in (*plan.blocks, None))
    analysis = findings = 0
    if plan.tunes or plan.allocates:
        step = max(step, *(_analysis_bytes(source, plan, block, total, longest) for block in plan.blocks))
        analysis = (len(plan.blocks) + 1) * min(total, _ANALYSED_TOKENS + longest) * source.token_bytes
        findings = sum(sum(_fisher_bytes(source, plan, block)) for block in plan.blocks) // 2
    least = int(memory.used + _OVERHEAD.get(kind, 0) + _SLACK * step + 24 * total)
    if least > limit:
        cause = f"max memory is {shown(limit)}" if limit == max_memory else f"{source.device} has {shown(limit)}"
        raise QuantError(f"one block of this model needs about {shown(least)} of memory to solve, and {cause}")
    sampling, sampling_peak = _sampling_room(source, memory, limit, lengths.total(), longest) if samples else (0, 0)

    streams = 2 if plan.needs_drift else 1
    activations = streams * total * source.token_bytes + sum(map(source.argument_bytes, lengths))
    experts: dict[str, int] = defaultdict(int)
    for linear in plan.methods:
        experts[linear.experts or ""] += sums_bytes(linear) if linear.experts and total else 0
    outputs = max(sum(x.out_features for x in plan.of_block(block) if not x.experts) for block in plan.blocks)
    memo_wanted = streams * total * (outputs + 2 * source.config.hidden_size) * source.dtype.itemsize

    spare = max(min(limit, memory.used + 0.9 * memory.free) - least, 0) / _SLACK
    sums = int(min(max(experts.values()), max(spare - activations, spare / 2)))
    shelf = int(min(max(activations, analysis), spare - sums))
    memo = int(min(memo_wanted, spare - sums - shelf, _CPU_MEMO_BYTES if kind == "cpu" else memory.free / 3))
    peak = max(int(least + _SLACK * (sums + shelf + memo)), sampling_peak)
    packed = sum(plan.stored_bytes(linear) + plan.adapter_bytes(linear) for linear in plan.methods)
    checkpoint = source.checkpoint
    carried = sum(checkpoint.tensors.places[key].nbytes for key in source.carried_keys(list(plan.methods)).values())
    side = sum((checkpoint.folder / file).stat().st_size for file in checkpoint.side_files())
    return Budget(
        limit,
        least,
        activations,
        shelf,
        sums,
        memo,
        peak,
        sampling,
        packed,
        packed + carried + side,
        analysis,
        findings,
    )
