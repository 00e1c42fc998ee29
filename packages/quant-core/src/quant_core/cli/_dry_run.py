"""What a run would do and need. Nothing is written."""

import re
from collections import defaultdict

from ..methods._base import Method
from ..models._source import Linear
from ..pipeline._job import Job
from ..pipeline._journal import holds_state, library
from ..pipeline._machine import shown
from ..pipeline._output import check_room, work_path
from ..pipeline._quantize import finished_report
from ._output import print_table, printable


def _kind(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _form(method: Method) -> str:
    group = method.settings().get("group_size")
    return f"{method.name} {method.bits:g}" + (f", group {group}" if group else "")


def print_plan(job: Job) -> None:
    """Raises where the run itself would be refused."""
    if finished_report(job):
        return
    budget, plan = job.budget(samples=job.given is None and not holds_state(work_path(job.out))), job.plan
    room = check_room(job.out, budget.disk)
    groups: dict[tuple[str, str, str], list[Linear]] = defaultdict(list)
    for linear, method in plan.methods.items():
        size = f"{linear.in_features} -> {linear.out_features}"
        groups[_kind(linear.name), size, _form(method)].append(linear)
    kept: dict[tuple[str, str], int] = defaultdict(int)
    for name, reason in plan.kept.items():
        kept[_kind(name), reason] += 1
    table: list[list[object]] = [["modules", "count", "size", "format", "stored"]]
    for (name, size, form), linears in groups.items():
        table.append([name, len(linears), size, form, shown(sum(map(plan.stored_bytes, linears)))])
    print_table(table + [[name, count, "", "kept", reason] for (name, reason), count in kept.items()])

    weights = sum(linear.weights for linear in plan.methods)
    bits = 8 * sum(map(plan.stored_bytes, plan.methods)) / weights
    size = f"{shown(job.output_bytes(plan))}; {bits:.2f} bits per quantized weight"
    if plan.eora_rank:
        size += f"; {shown(sum(map(plan.adapter_bytes, plan.methods)))} of the size are the EoRA adapter"
    place = f"{shown(budget.spilled)} of them on disk" if budget.spilled else "in memory"
    resume = "on" if library() else "off; in a clone, run: pip install '.[checkpoint]'"
    if holds_state(work_path(job.out)):
        resume += f"; {work_path(job.out)} holds an interrupted run"
    print()
    print_table(
        [
            ["output size", size],
            ["calibration", f"{job.tokens} tokens, {'sampled from the model' if job.given is None else 'given'}"],
            ["activations", f"{shown(budget.activations)}, {place}"],
            ["peak memory", f"up to {shown(budget.peak)} on {job.ranks.device}; solving needs {shown(budget.least)}"],
            ["peak disk", f"{shown(budget.disk)}, of {shown(room)} free"],
            ["resume", resume],
        ]
    )
    if plan.allocates:
        print("These rates are a guess. The run measures each module's sensitivity, and chooses by that.")
    for note in job.notes():
        print(printable(note))
