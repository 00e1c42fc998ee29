"""Draws KL against size from the lines that bench_quality.py printed for SmolLM2-135M. It needs matplotlib."""

import argparse
import importlib
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

PROTOCOL = {"model": "HuggingFaceTB/SmolLM2-135M", "method": "exl3", "text": "wikitext2-test.txt", "sampled": False}
# By the same protocol, and so at the same sizes; see docs/benchmarks.md.
EXLLAMAV3 = {2: 0.529, 3: 0.119, 4: 0.0303}
COLOURS = {"fast": "C2", "default": "C0", "max": "C3"}

Run = dict[str, Any]


def points(runs: list[Run]) -> tuple[list[float], list[float]]:
    """Megabytes and KL for each rate, as means over the seeds."""
    rates = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["bytes"]):
        rates[run["bits"] or run["size"]].append(run)
    return (
        [statistics.mean(run["bytes"] for run in seeds) / 1e6 for seeds in rates.values()],
        [statistics.mean(run["kl"] for run in seeds) for seeds in rates.values()],
    )


def draw(runs: list[Run], chart: Path) -> None:
    plot = importlib.import_module("matplotlib.pyplot")
    figure, axes = plot.subplots(figsize=(7, 4.2), layout="constrained")
    peer = [run | {"kl": EXLLAMAV3[run["bits"]]} for run in runs if run["bits"] in EXLLAMAV3]
    axes.plot(*points(peer), "s--", color="grey", label="exllamav3's default")
    for effort, colour in COLOURS.items():
        uniform = [run for run in runs if run["effort"] == effort and run["bits"]]
        if uniform:
            axes.plot(*points(uniform), "o-", color=colour, label=f"--effort {effort}")
    allocated = [run for run in runs if run["effort"] == "max" and run["size"]]
    if allocated:
        axes.plot(*points(allocated), "*", color="black", markersize=11, label="--effort max --size")
    axes.set_yscale("log")
    ticks = [0.02, 0.05, 0.1, 0.2, 0.5]
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="size of the whole folder, MB", ylabel="KL from the original (lower is better)")
    axes.set_title("SmolLM2-135M in EXL3 at 2, 3 and 4 bits, on WikiText-2")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(chart, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    lines = [json.loads(line) for line in options.results.read_text().splitlines() if line.startswith("{")]
    runs = [line for line in lines if PROTOCOL.items() <= line.items()]
    if not runs:
        parser.error(f"no line of {options.results} has {PROTOCOL}")
    draw(runs, options.chart)


if __name__ == "__main__":
    main()
