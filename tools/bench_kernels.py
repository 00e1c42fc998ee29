"""Times the EXL3 kernels beside torch's dense product. The method is in docs/benchmarks.md."""

import argparse
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.functional import linear

import quant_exl3_kernels as kernels

LLAMA_8B = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
COLD_BYTES = 200e6
# The best RMS of a Gaussian input, as a multiple of the codebook's.
GAINS = {1: 1.1, 1.5: 1.05, 2: 1.0, 2.5: 0.97, 3: 0.95, 3.5: 0.93, 4: 0.92, 5: 0.88, 6: 0.85, 7: 0.8, 8: 0.77}


def median_seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        if device == "cuda":
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        else:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def microseconds_each(calls: Sequence[Callable[[], object]], device: str) -> float:
    def run() -> None:
        for call in calls:
            call()

    if device == "cpu":
        return median_seconds(run, device, 12) / len(calls) * 1e6
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return median_seconds(graph.replay, device, 12) / len(calls) * 1e6


def random_weights(k: int, n: int, bits: float, codebook: kernels.Codebook, device: str) -> list[kernels.Weight]:
    return [
        kernels.Weight(
            torch.randint(-(2**15), 2**15, (k // 16, n // 16, int(16 * bits)), dtype=torch.int16, device=device),
            torch.randn(k, device=device).div(k**0.5).half(),
            torch.randn(n, device=device).half(),
            codebook=codebook,
        )
        for _ in range(max(8, math.ceil(COLD_BYTES / (k * n * bits / 8))))
    ]


def matmul(options: argparse.Namespace) -> None:
    device = options.device
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    contenders: dict[str, list[list[Callable[[torch.Tensor], object]]]] = defaultdict(list)
    for k, n in LLAMA_8B:
        first = torch.randn(n, k, device=device).to(dtype)
        contenders[f"dense {dtype}"].append([partial(linear, weight=first.roll(i, 0)) for i in range(8)])
        for bits in options.bits or [4]:
            weights = random_weights(k, n, bits, options.codebook, device)
            contenders[f"{bits:g} bits {options.codebook}"].append([partial(kernels.linear, weight=w) for w in weights])
    for rows in options.rows:
        inputs = [torch.randn(rows, k, device=device).to(dtype) for k, _ in LLAMA_8B]
        for name, shapes in contenders.items():
            rounds = ([partial(layer, x) for layer in layers] for x, layers in zip(inputs, shapes, strict=True))
            each = [microseconds_each(calls, device) for calls in rounds]
            print(f"M={rows:<5} {name:22} {sum(each):9.1f} us   ({', '.join(f'{t:.1f}' for t in each)})")


def search(options: argparse.Namespace) -> None:
    targets = torch.randn(options.tiles or (8448 if options.device == "cuda" else 1000), 256, device=options.device)
    for bits in options.bits or kernels.RATES:
        scaled = targets * GAINS[bits] * (1.0 if options.codebook == "mul1" else 1.244)
        work = partial(kernels.search_tiles, scaled, bits, options.codebook)
        mse = (work()[0] - scaled).square().sum() / scaled.square().sum()
        rate = targets.numel() / median_seconds(work, options.device, 3) / 1e6
        print(f"{bits:3g} bits   MSE {mse:.4g}   {rate:.3g} M weights/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", choices=["matmul", "search"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--bits", type=float, nargs="+", choices=kernels.RATES)
    parser.add_argument("--codebook", choices=kernels.CODEBOOKS, default="mul1")
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--tiles", type=int)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--isa", choices=kernels.instruction_sets(), default=kernels.instruction_sets()[0])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{options.isa}, {options.threads} threads"
    print(f"{hardware}; torch {torch.__version__}")
    with kernels.instruction_set(options.isa):
        (matmul if options.kernel == "matmul" else search)(options)


if __name__ == "__main__":
    main()
