"""The report's charts, each as the address of an SVG image. This is the only module that needs matplotlib."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ._page import Grid

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser has the glyphs that matplotlib lacks
    "svg.hashsalt": "quant",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LONGEST_LABEL = 32
_MARKERS = "osD^v"


@contextmanager
def _drawing(height: float) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure(figsize=(9, height), layout="constrained").subplots()


def _address(axes: Any) -> str:
    axes.figure.savefig(
        image := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}"


def _plain_numbers(axis: Any, values: list[float]) -> None:
    """On a logarithmic axis."""
    span = max(values) / min(values)
    axis.set_major_locator(LogLocator(subs=(1,) if span > 1000 else (1, 2, 5) if span > 8 else range(1, 10)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    axis.set_minor_formatter(NullFormatter())


def _finish(axes: Any, names: list[str], marks: list[Any], values: list[float]) -> str:
    if min(values) > 0 and max(values) > 3 * min(values):
        axes.set_yscale("log")
        _plain_numbers(axes.yaxis, values)
    axes.grid(alpha=0.25)
    axes.figure.legend(marks, list(map(_short, names)), loc="outside right upper", frameon=False)
    return _address(axes)


def by_size(names: list[str], scores: list[dict[str, Any]]) -> str:
    with _drawing(max(4, 0.25 * len(names))) as axes:
        marks = [
            axes.errorbar(own["bytes"] / 1e6, own["kl"], own["kl_standard_error"], fmt=_MARKERS[i % 11 % 5], capsize=3)
            for i, own in enumerate(scores)
        ]
        sizes = [own["bytes"] / 1e6 for own in scores]
        axes.set(xlabel="size in MB", ylabel="KL from the reference", xlim=(0.95 * min(sizes), 1.05 * max(sizes)))
        return _finish(axes, names, marks, [own["kl"] for own in scores])


def by_block(names: list[str], errors: list[list[float]]) -> str:
    with _drawing(max(3.5, 0.25 * len(names))) as axes:
        marks = [axes.plot(own, marker=_MARKERS[i % 11 % 5], markersize=3)[0] for i, own in enumerate(errors)]
        axes.set(xlabel="block", ylabel="error of the hidden state")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return _finish(axes, names, marks, [value for own in errors for value in own])


def by_layer(grid: Grid, label: str, logarithmic: bool) -> str:
    kinds, blocks = list(dict.fromkeys(kind for kind, _ in grid))[:64], 1 + max(block for _, block in grid)
    table = np.array([[grid.get((kind, block), np.nan) for block in range(blocks)] for kind in kinds])
    values = [value for value in grid.values() if 0 < value < math.inf] or [1.0]
    scale = (
        LogNorm(max(min(values), max(values) / 50) / 1.1, max(values) * 1.1)
        if logarithmic
        else Normalize(min(values) - 0.5, max(values) + 0.5)
    )
    with _drawing(0.9 + 0.3 * max(len(kinds), 3)) as axes:
        colours = "magma_r" if logarithmic else "Blues"
        mesh = axes.pcolormesh(range(blocks), range(len(kinds)), table, norm=scale, cmap=colours, edgecolor="white")
        for (row, block), value in np.ndenumerate(table) if not logarithmic and blocks <= 36 else ():
            if value > 0:
                ink = "white" if scale(value) > 0.6 else "black"
                axes.text(block, row, f"{value:.2g}", ha="center", va="center", size=6.5, color=ink)
        axes.set_yticks(range(len(kinds)), list(map(_short, kinds)))
        axes.set(xlabel="block", ylim=(len(kinds) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        bar = axes.figure.colorbar(mesh, label=label)
        if logarithmic:
            _plain_numbers(bar.ax.yaxis, [float(limit) for limit in bar.ax.get_ylim()])
        return _address(axes)
