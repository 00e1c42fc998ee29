"""`quant bench`: speed and memory on this machine."""

from typing import Any

import torch

from ..pipeline._machine import peak_memory, shown
from ..runtime._packed import PackedLinear
from ..runtime._speed import speed
from ._output import print_json, print_table


def measure(
    model: Any, prompt_tokens: int, new_tokens: int, graphs: bool, adapter: str | None = None
) -> dict[str, Any]:
    device = model.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device}, {torch.get_num_threads()} threads",
        "dtype": str(model.dtype).removeprefix("torch."),
        "backends": sorted({module.backend for module in model.modules() if isinstance(module, PackedLinear)}),
        **({} if adapter is None else {"adapter": adapter}),
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        **speed(model, prompt_tokens, new_tokens, graphs),
        "peak_bytes": peak_memory(device),
    }


def show(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(figures)
        return
    peak = f", {shown(figures['peak_bytes'])} at the peak" if figures["peak_bytes"] else ""
    lines = {
        "device": "{device}; {dtype}; " + (", ".join(figures["backends"]) or "not quantized"),
        **({"adapter": "{adapter}"} if "adapter" in figures else {}),
        "prefill": "{prefill_tokens_per_second:.1f} tokens/s, for {prompt_tokens} tokens",
        "decode": "{decode_tokens_per_second:.1f} tokens/s, for {new_tokens} tokens"
        + figures["cuda_graph"] * ", in a CUDA graph",
        "memory": f"{shown(figures['model_bytes'])} for the model{peak}",
    }
    print_table([[name, line.format(**figures)] for name, line in lines.items()])
