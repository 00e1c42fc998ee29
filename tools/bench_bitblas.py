"""Times quant-bitblas-bridge beside quant-machete, by the protocol in docs/benchmarks.md. Prints JSON lines."""

import argparse
import functools
import json
import statistics
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from bench_machete import GROUP, Layer, cublas, layer_count, microseconds, ours

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge._generation.trial import random_tensors

SHAPES = [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)]


def linear(k: int, n: int, **options: Any) -> bridge.Linear:
    usual: dict[str, Any] = {
        "W_dtype": "uint4",
        "group_size": GROUP,
        "with_scaling": True,
        "with_zeros": True,
        "zeros_mode": "quantized",
    }
    with torch.device("cuda"):
        layer = bridge.Linear(k, n, **usual | options)
    assert layer.config
    generator = torch.Generator("cuda")
    generator.seed()
    layer.load_state_dict(random_tensors(layer.config, generator), strict=False)
    return layer


def _bitblas(**options: Any) -> Callable[[int, int], Layer]:
    return functools.partial(linear, **options)


# How to make a layer, its bits in memory, and its inputs' type.
KERNELS: dict[str, tuple[Callable[[int, int], Layer], int, torch.dtype]] = {
    "uint4": (_bitblas(), 4, torch.float16),
    "uint4-original": (_bitblas(zeros_mode="original"), 4, torch.float16),
    "uint4-rescale": (_bitblas(zeros_mode="rescale"), 4, torch.float16),
    "uint2": (_bitblas(W_dtype="uint2"), 2, torch.float16),
    "uint2-bfloat16": (_bitblas(W_dtype="uint2", A_dtype="bfloat16", fast_decoding=True), 2, torch.bfloat16),
    "int2-int8": (_bitblas(W_dtype="int2", A_dtype="int8", with_scaling=False, with_zeros=False), 2, torch.int8),
    "quant-machete": (functools.partial(ours, zeros=True), 4, torch.float16),
    "quant-machete-2": (functools.partial(ours, zeros=True, bits=2), 4, torch.float16),
    "cuBLAS": (cublas, 16, torch.float16),
}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def first_calls() -> list[float]:
    """From an empty layer to its first result."""
    layers = [(linear(k, n), torch.randn(1, k, dtype=torch.float16, device="cuda")) for k, n in SHAPES]
    return [round(seconds(functools.partial(layer, x)), 4) for layer, x in layers]


def repacking(act_order: bool) -> list[float]:
    """Of 4096 -> 14336 at 4 bits. The first round includes loading torch's kernels."""
    k, n = 4096, 14336
    words = functools.partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device="cuda")
    module = types.SimpleNamespace(
        qweight=words((k // 8, n)),
        qzeros=words((k // GROUP, n // 8)),
        scales=torch.rand(k // GROUP, n, dtype=torch.float16, device="cuda"),
        g_idx=(torch.randperm if act_order else torch.arange)(k, device="cuda") // GROUP,
    )
    return [round(seconds(functools.partial(linear(k, n).repack_from_gptq, module)), 4) for _ in range(3)]


def host_microseconds() -> float:
    layer, x = linear(4096, 1024), torch.randn(1, 4096, dtype=torch.float16, device="cuda")
    return round(2000 * statistics.median(seconds(lambda: [layer(x) for _ in range(500)]) for _ in range(9)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    options = parser.parse_args()
    print(json.dumps({"first_call_seconds": first_calls(), "imported_bitblas": "bitblas" in sys.modules}))
    print(json.dumps({"repack_seconds": repacking(False), "with_act_order": repacking(True)}))
    print(json.dumps({"host_microseconds": host_microseconds()}), flush=True)
    for kernel in options.kernels:
        make, bits, dtype = KERNELS[kernel]
        times: dict[int, list[float]] = {rows: [] for rows in options.rows}
        for k, n in SHAPES:
            layers = [make(k, n) for _ in range(layer_count(k, n, bits))]
            for rows, own in times.items():
                x = torch.randn(rows, k, device="cuda") * (1 if dtype.is_floating_point else 30)
                own.append(round(microseconds(layers, x.to(dtype)), 2))
        # A block has two linears of each shape but the last.
        blocks = {rows: round(2 * sum(own) - own[-1]) for rows, own in times.items()}
        print(json.dumps({"kernel": kernel, "block": blocks, "shapes": times}), flush=True)


if __name__ == "__main__":
    main()
