"""What to ask of BitBLAS for a kernel, and how its answer becomes a file that nvcc accepts."""

import re
from pathlib import Path
from typing import Any

import torch

from .._config import Config
from .._layout import FLOAT8, TABLES, stored_order
from .schedules import Schedule, Tiles, Vector

# gemm.h does not compile with CUDA 13, and these kernels call nothing from any of the three.
_UNUSED = re.compile(r"#include <tl_templates/cuda/(gemm|reduce|debug)\.h>\n")
_OPENING = re.compile(r"__global__ .*\{\n")
_PREFETCH = """
// A block's share of a tensor is kRuns runs of kBytes, which lie kStride apart.
template <int kRuns, int kBytes, int kStride>
__device__ __forceinline__ void prefetch(const void* tensor) {
    constexpr int kSectors = (kBytes + 31) / 32;
    const char* share = static_cast<const char*>(tensor) + blockIdx.x * kBytes;
    for (int i = threadIdx.x; i < kRuns * kSectors; i += blockDim.x)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(share + i / kSectors * kStride + i % kSectors * 32));
}
"""


def _has_upstream_decoder(config: Config) -> bool:
    """Of BitBLAS's other fast decoders, some have the wrong offset for signed codes, or read past a zero point."""
    if config.A_dtype == "int8":
        return bool(config.fast_decoding) and config.bits == 2
    plain = config.A_dtype == "float16" and config.kind == "uint" and config.zeros_mode != "quantized"
    return bool(config.fast_decoding) and plain


def request(config: Config, schedule: Schedule) -> dict[str, Any]:
    is_vector, is_upstream = isinstance(schedule, Vector), _has_upstream_decoder(config)
    problem = {
        "N": config.out_features,
        "K": config.in_features,
        "in_dtype": config.A_dtype,
        "out_dtype": config.out_dtype,
        "accum_dtype": "int32" if config.A_dtype == "int8" else "float32",
        "num_bits": config.bits,
        "storage_dtype": "uint8",  # with int8, the mask of an 8-bit zero point does not fit
        "source_format": config.kind if is_upstream else "uint",
        "with_scaling": config.with_scaling,
        "with_zeros": config.zeros_mode is not None,
        "zeros_mode": config.zeros_mode or "original",
        "group_size": config.group_size,
        "fast_decoding": is_upstream,
        "with_bias": config.bias,
    }
    return {
        "template": "gemv" if is_vector else "mma",
        "problem": problem,
        "schedule": schedule._asdict() | ({} if is_vector else {"split_k_factor": 1}),
        "decoder": None if is_upstream else "bridge::decode",
    }


def _lookup(name: str, values: list[int]) -> str:
    items = ", ".join(map(str, values))
    return f"__host__ __device__ constexpr int {name}(int i) {{ constexpr int all[] = {{{items}}}; return all[i]; }}"


def _decoder(config: Config) -> str:
    order, shift, gain, entries = stored_order(config), 0, 1.0, [0] * 16
    dtype = getattr(torch, config.A_dtype)
    if config.kind == "table":
        table = torch.tensor(TABLES[config.W_dtype], dtype=dtype, device="cpu")
        entries = table.view(torch.uint16).tolist()
    if config.kind == "float":
        mantissa = {"float16": 10, "bfloat16": 7}[config.A_dtype]
        shift, gain = (
            mantissa - int(config.W_dtype[3]),
            torch.finfo(FLOAT8[config.W_dtype]).tiny / torch.finfo(dtype).tiny,
        )
    kind = {"uint": "kUnsigned", "int": "kSigned", "table": "kTable", "float": "kFloat"}[config.kind]
    lines = [
        "#include <tl_templates/cuda/common.h>",
        "namespace bridge {",
        "enum Kind { kUnsigned, kSigned, kTable, kFloat };",
        f"constexpr Kind kKind = {kind};",
        f"constexpr int kBits = {config.bits}, kShift = {shift};",
        f"constexpr bool kRescale = {int(config.zeros_mode == 'rescale')};",
        f"constexpr float kGain = {gain.hex()}f;",
        _lookup("place", [order.index(code) for code in range(len(order))]),
        _lookup("entry", entries),
        "}",
        Path(__file__).with_name("decode.cuh").read_text(),
    ]
    return "\n".join(lines)


def _prefetching(config: Config, schedule: Tiles) -> str:
    """The tiled template reads scales and zero points only when a step needs them, and would wait for each."""
    columns, groups = schedule.block_columns, config.in_features // config.group_size
    runs = {"Scale": (1, 2 * columns * groups, 0)} if config.with_scaling else {}
    if config.zeros_mode == "quantized":
        runs["Qzeros"] = groups, columns * config.bits // 8, config.out_features * config.bits // 8
    elif config.zeros_mode:
        runs["Zeros"] = runs["Scale"]
    return "".join(f"  prefetch<{count}, {size}, {stride}>({name});\n" for name, (count, size, stride) in runs.items())


def completed(config: Config, schedule: Schedule, generated: str) -> str:
    text = _UNUSED.sub("", generated)
    if isinstance(schedule, Tiles):
        text = _PREFETCH + _OPENING.sub(lambda found: found[0] + _prefetching(config, schedule), text)
    return text if _has_upstream_decoder(config) else _decoder(config) + text
