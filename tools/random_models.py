"""Random bfloat16 models of real shapes, written one block at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def _shape(kind: str, hidden: int, inner: int, heads: int, shared: int, vocabulary: int, **more: int) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    sizes = dict(zip(names, (hidden, inner, heads, shared, vocabulary), strict=True))
    return {"model_type": kind, "head_dim": 128, "max_position_embeddings": 4096, **sizes, **more}


_ROUTING = {"num_experts": 128, "num_experts_per_tok": 8}
SHAPES = {
    "50mb": _shape("llama", 1536, 4096, 12, 6, 32000),
    "llama-8b": _shape("llama", 4096, 14336, 32, 8, 128256),
    "llama-70b": _shape("llama", 8192, 28672, 64, 8, 128256),
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 6144, 32, 4, 151936, moe_intermediate_size=768, **_ROUTING),
    "qwen3-235b-a22b": _shape("qwen3_moe", 4096, 12288, 64, 4, 151936, moe_intermediate_size=1536, **_ROUTING),
}


def write(folder: Path, shape: str, blocks: int, device: str = "cpu", **changes: Any) -> Path:
    config = AutoConfig.for_model(**SHAPES[shape] | changes, num_hidden_layers=blocks, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        headers = AutoModelForCausalLM.from_config(config).state_dict()
    files = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in headers}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        tensors = {
            name: torch.empty_like(header, device=device).normal_(float(header.ndim == 1), 0.02).cpu()
            for name, header in headers.items()
            if files[name] == file
        }
        save_file(tensors, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
