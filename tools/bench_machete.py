"""Times quant-machete beside cuBLAS, torch's int4 kernel and Humming, by the protocol in docs/benchmarks.md.

Prints one JSON object a kernel. `--chart RESULTS CHART` draws such lines, and needs matplotlib but no GPU.
"""

import argparse
import functools
import importlib
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import quant_machete

BLOCKS = {
    "llama-8b": [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)],
    "llama-70b": [(8192, 10240), (8192, 8192), (8192, 57344), (28672, 8192)],
    "qwen2.5-7b": [(3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)],
    "qwen3-1.7b": [(2048, 4096), (2048, 2048), (2048, 12288), (6144, 2048)],
}
GROUP = 128
Layer = Callable[[torch.Tensor], torch.Tensor]


def random_weight(
    k: int, n: int, bits: int = 4, group: int = GROUP, zeros: bool = False, order: bool = False
) -> quant_machete.Weight:
    return quant_machete.prepack(
        torch.randint(-(2**31), 2**31, (k * bits // 32, n), dtype=torch.int32, device="cuda"),
        (torch.rand(k // group, n, device="cuda") + 0.5).div(2**bits * 16).half(),
        torch.randint(2**bits, (k // group, n), dtype=torch.uint8, device="cuda") if zeros else None,
        torch.randperm(k, device="cuda") // group if order else None,
        bits=bits,
        group_size=group,
    )


def ours(k: int, n: int, **options: Any) -> Layer:
    return functools.partial(quant_machete.matmul, weight=random_weight(k, n, **options))


def cublas(k: int, n: int) -> Layer:
    weight = torch.randn(n, k, dtype=torch.float16, device="cuda") / 50
    return lambda x: torch.nn.functional.linear(x, weight)


def torch_int4(k: int, n: int) -> Layer:
    codes = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda"), 8)
    grid = torch.rand(k // GROUP, n, 2, dtype=torch.bfloat16, device="cuda") / 200
    return lambda x: torch._weight_int4pack_mm(x, codes, GROUP, grid)


def humming(k: int, n: int) -> Layer:
    config = {"dtype": "uint4", "group_size": GROUP}
    layer = (
        importlib.import_module("humming.layer")
        .HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.float16)
        .cuda()
    )
    layer.load_from_unquantized(torch.randn(n, k, dtype=torch.float16, device="cuda") / 50)
    layer.transform()
    return layer


# How to make a layer, its bits, and its inputs' type.
KERNELS: dict[str, tuple[Callable[[int, int], Layer], int, torch.dtype]] = {
    "cuBLAS": (cublas, 16, torch.float16),
    "torch-int4": (torch_int4, 4, torch.bfloat16),
    "Humming": (humming, 4, torch.float16),
    "quant-machete": (ours, 4, torch.float16),
    "bfloat16": (ours, 4, torch.bfloat16),
    "zero-points": (functools.partial(ours, zeros=True), 4, torch.float16),
    "act-order": (functools.partial(ours, order=True), 4, torch.float16),
    "group-32": (functools.partial(ours, group=32), 4, torch.float16),
    "8-bits": (functools.partial(ours, bits=8), 8, torch.float16),
}


def microseconds(layers: list[Layer], x: torch.Tensor, replays: int = 12) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for layer in layers:
            layer(x)
        graph.capture_begin()
        for layer in layers:
            layer(x)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * replays)]
        graph.replay()
        for start, end in zip(events[::2], events[1::2], strict=True):
            start.record()
            graph.replay()
            end.record()
    stream.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(events[::2], events[1::2], strict=True)]
    return 1000 * statistics.median(times) / len(layers)


def layer_count(k: int, n: int, bits: int) -> int:
    """Enough that weights come from memory, not from the cache."""
    return max(8, -(-200_000_000 * 8 // (k * n * bits)))


def measure(kernel: str, block: str, row_counts: list[int]) -> dict[int, list[float]]:
    make, bits, dtype = KERNELS[kernel]
    shapes = [(k, [make(k, n) for _ in range(layer_count(k, n, bits))]) for k, n in BLOCKS[block]]
    return {
        rows: [round(microseconds(layers, torch.randn(rows, k, dtype=dtype, device="cuda")), 1) for k, layers in shapes]
        for rows in row_counts
        if kernel != "torch-int4" or rows <= 64
    }


def host_microseconds(rows: int) -> float:
    """Of an eager call, on a layer so small that the GPU keeps up."""
    layer, x = quant_machete.Linear(random_weight(256, 256)), torch.randn(rows, 256, dtype=torch.float16, device="cuda")
    rounds = []
    for _ in range(9):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(500):
            layer(x)
        rounds.append((time.perf_counter() - began) / 500)
    return round(1e6 * statistics.median(rounds), 1)


def draw(results: Path, chart: Path) -> None:
    plot = importlib.import_module("matplotlib.pyplot")
    lines = [json.loads(line) for line in results.read_text().splitlines() if line.startswith("{")]
    totals = {line["kernel"]: line["total"] for line in lines if line.get("block") == "llama-8b"}
    figure, axes = plot.subplots(figsize=(7, 3.8), layout="constrained")
    for name, colour in (("quant-machete", "C3"), ("Humming", "C0"), ("torch-int4", "C2"), ("cuBLAS", "grey")):
        speeds = {int(rows): totals["cuBLAS"][rows] / total for rows, total in totals.get(name, {}).items()}
        axes.plot(list(speeds), list(speeds.values()), "o-", color=colour, label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks([int(rows) for rows in totals["cuBLAS"]], list(totals["cuBLAS"]))
    axes.set(xlabel="rows", ylabel="speed over cuBLAS with float16 weights", ylim=0)
    axes.set_title("A Llama-8B block's linears at 4 bits, H100")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(chart, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=["llama-8b"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--chart", type=Path, nargs=2, metavar=("RESULTS", "CHART"))
    options = parser.parse_args()
    if options.chart:
        draw(*options.chart)
        return
    print(json.dumps({"host_microseconds": {rows: host_microseconds(rows) for rows in (1, 64)}}), flush=True)
    for block in options.blocks:
        for kernel in options.kernels:
            try:
                times = measure(kernel, block, options.rows)
            except ModuleNotFoundError as error:
                print(f"{kernel} is left out: {error}. It comes from: pip install humming-kernels")
                continue
            totals = {rows: round(sum(own), 1) for rows, own in times.items()}
            print(json.dumps({"block": block, "kernel": kernel, "total": totals, "shapes": times}), flush=True)


if __name__ == "__main__":
    main()
