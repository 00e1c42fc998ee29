"""Times QQQ and ParoQuant beside plain 4-bit weights and cuBLAS, by the protocol in docs/benchmarks.md.

Prints one JSON object a kernel. `--plans` times each of QQQ's plans instead, beside what its model expects.
"""

import argparse
import functools
import json
from collections.abc import Callable
from unittest import mock

import torch
from bench_machete import BLOCKS, GROUP, Layer, cublas, layer_count, microseconds, ours, random_weight

import quant_machete
from quant_machete import ParoWeight, QqqWeight, _devices, _qqq_plan, _rotate

ROUNDS = 8


def qqq(k: int, n: int, has_groups: bool = True) -> Layer:
    codes = torch.randint(16, (k, n), dtype=torch.uint8, device="cuda")
    scales = torch.rand(k // GROUP, n, device="cuda").add(1).mul(8).half() if has_groups else None
    weight = QqqWeight.prepack(codes, scales, (torch.rand(n, device="cuda") + 0.5) / 4096)
    return functools.partial(quant_machete.matmul, weight=weight)


def paro_weight(k: int, n: int) -> ParoWeight:
    pairs = torch.rand(ROUNDS, k // GROUP, GROUP, device="cuda").argsort().flatten(1).short()
    scales, theta = (torch.rand(1, k, device="cuda") + 0.5).half(), torch.randn(ROUNDS, k // 2, device="cuda").half()
    return ParoWeight.prepack(random_weight(k, n, zeros=True), scales, pairs, theta, group_size=GROUP)


def rotation(k: int, n: int) -> Layer:
    return functools.partial(_rotate.rotate, tables=paro_weight(k, 64).table, inputs=k, outputs=k)


# How to make a layer, and its bits.
KERNELS: dict[str, tuple[Callable[[int, int], Layer], int]] = {
    "cuBLAS": (cublas, 16),
    "GPTQ": (ours, 4),
    "QQQ": (qqq, 4),
    "QQQ-one-group": (functools.partial(qqq, has_groups=False), 4),
    "ParoQuant": (lambda k, n: functools.partial(quant_machete.matmul, weight=paro_weight(k, n)), 4),
    "rotation-alone": (rotation, 4),
}


def layers_of(kernel: str, k: int, n: int) -> list[Layer]:
    make, bits = KERNELS[kernel]
    return [make(k, n) for _ in range(layer_count(k, n, bits))]


def timed(layers: list[Layer], rows: int, k: int) -> float:
    return round(microseconds(layers, torch.randn(rows, k, dtype=torch.float16, device="cuda")), 1)


def compare_plans(kernel: str, k: int, n: int, row_counts: list[int]) -> None:
    layers, gpu, has_groups = layers_of(kernel, k, n), _devices.gpu(torch.device("cuda", 0)), int(kernel == "QQQ")
    for rows in row_counts:
        options = sorted(_qqq_plan.tilings(rows, k, n, has_groups, gpu))
        options = [option for option in options[:8] if option[0] < 1.6 * options[0][0]]
        options += [(0, _qqq_plan.streaming(rows, k, n, True, gpu))] * (rows <= 32)
        chosen, times = _qqq_plan.plan(rows, k, n, has_groups, True, gpu), []
        for expected, plan in options:
            with mock.patch.object(_qqq_plan, "plan", return_value=plan):
                times.append((timed(layers, rows, k), round(expected, 1), plan))
        print(json.dumps({"kernel": kernel, "shape": [rows, k, n], "chosen": chosen, "times": sorted(times)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=["llama-8b"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--plans", action="store_true")
    options = parser.parse_args()
    for block in options.blocks:
        for kernel in options.kernels:
            if not options.plans:
                shapes = [(k, layers_of(kernel, k, n)) for k, n in BLOCKS[block]]
                times = {rows: [timed(layers, rows, k) for k, layers in shapes] for rows in options.rows}
                totals = {rows: round(sum(own), 1) for rows, own in times.items()}
                print(json.dumps({"block": block, "kernel": kernel, "total": totals, "shapes": times}), flush=True)
            elif kernel.startswith("QQQ"):
                for k, n in BLOCKS[block]:
                    compare_plans(kernel, k, n, options.rows)


if __name__ == "__main__":
    main()
