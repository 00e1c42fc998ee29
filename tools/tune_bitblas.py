"""Tunes the operators that quant-bitblas-bridge's release wheel holds, on this GPU.

It updates the installed package's `tuned.json`, which in an editable install is the clone's. A run that is
interrupted records the operators that it has finished.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import _store
from quant_bitblas_bridge.__main__ import announce
from quant_bitblas_bridge._generation.schedules import ROWS, TUNED

# The hidden size, the width of k and v, the MLP's width, and whether q, k and v have a bias.
MODELS = {
    "llama-3-8b": (4096, 1024, 14336, False),
    "llama-3-70b": (8192, 1024, 28672, False),
    "llama-3.2-3b": (3072, 1024, 8192, False),
    "llama-2-7b": (4096, 4096, 11008, False),
    "qwen2.5-7b": (3584, 512, 18944, True),
    "qwen3-8b": (4096, 1024, 12288, False),
}
# What quant-core asks for, and `Linear`'s usual form.
FORMATS: list[dict[str, Any]] = [
    *(
        {"A_dtype": dtype, "W_dtype": weights, "zeros_mode": "quantized", "fast_decoding": True}
        for dtype in ("float16", "bfloat16")
        for weights in ("uint4", "uint2")
    ),
    {"W_dtype": "uint4", "zeros_mode": "original"},
]
MORE_FOR_LLAMA_8B: list[dict[str, Any]] = [
    {"W_dtype": "uint4", "zeros_mode": "rescale"},
    {"W_dtype": "uint2", "zeros_mode": "original"},
    {"W_dtype": "uint4"},
    {"W_dtype": "int4"},
    {"A_dtype": "int8", "W_dtype": "int2", "with_scaling": False},
]


def configs() -> list[bridge.Config]:
    found = []
    for model, (hidden, keys, wide, bias) in MODELS.items():
        attention = [(hidden, hidden, bias), (hidden, keys, bias), (hidden, hidden, False)]
        for form in FORMATS + MORE_FOR_LLAMA_8B * (model == "llama-3-8b"):
            for inputs, outputs, has_bias in [*attention, (hidden, wide, False), (wide, hidden, False)]:
                options: dict[str, Any] = {"group_size": 128, "with_scaling": True, "bias": has_bias} | form
                found.append(bridge.Config(inputs, outputs, **options))
    return list(dict.fromkeys(found))


def record(cache: Path) -> None:
    table = json.loads(TUNED.read_text())["operators"]
    for _, compiled in _store.stored(cache):
        kernels = compiled.kernels
        table[compiled.config.name] = {
            rows: kernels[min(own for own in kernels if own >= rows)].schedule for rows in ROWS
        }
    lines = ",\n".join(f'"{own.name}": {json.dumps(table[own.name])}' for own in configs() if own.name in table)
    TUNED.write_text(f'{{"gpu": {json.dumps(torch.cuda.get_device_name())}, "operators": {{\n{lines}\n}}}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=8)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="Of operators' names. The others keep their schedules."
    )
    options = parser.parse_args()
    chosen = [config for config in configs() if re.search(options.only, config.name)]
    with tempfile.TemporaryDirectory() as folder:
        bridge.set_cache_folder(folder)
        try:
            bridge.generate(chosen, candidates=options.candidates, force=True, progress=announce)
        finally:
            record(Path(folder))


if __name__ == "__main__":
    main()
