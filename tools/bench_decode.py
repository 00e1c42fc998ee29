"""`quant bench` for random models of real shapes, made on the device. Prints one JSON object a model."""

import argparse
import functools
import gc
import itertools
import json
from pathlib import Path
from typing import Any

import random_models
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quant_core.cli._bench import measure
from quant_core.models import _internals
from quant_core.models._experts import default_projections, is_stacked_experts
from quant_core.runtime._adapter import LowRank
from quant_core.runtime._adapter_folder import Fitted
from quant_core.runtime._install import start_layers
from quant_core.runtime._layer import format_of
from quant_core.runtime._routed import RoutedExperts

CONFIGS: dict[str, dict[str, Any]] = {
    "exl3": {"quant_method": "exl3"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "qqq": {"quant_method": "qqq", "bits": 4, "group_size": 128},
    "paro": {"quant_method": "paroquant", "bits": 4, "group_size": 128},
    "paro-apart": {"quant_method": "paroquant", "bits": 4, "group_size": 128},
}


def random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_rotation(k: int) -> dict[str, torch.Tensor]:
    return {
        "channel_scales": torch.rand(1, k, dtype=torch.float16) + 0.5,
        "pairs": torch.rand(8, k // 128, 128).argsort().flatten(1).short(),
        "theta": torch.randn(8, k // 2, dtype=torch.float16),
    }


shared_rotation = functools.cache(random_rotation)
"""Linears with one input share a rotation in our files, and have their own in GPTQModel's: `paro-apart`."""


def random_tensors(form: str, k: int, n: int, bits: int) -> dict[str, torch.Tensor]:
    if form == "exl3":
        return {
            "trellis": torch.randint(-(2**15), 2**15, (k // 16, n // 16, 16 * bits), dtype=torch.int16),
            "suh": torch.empty(k, dtype=torch.float16).normal_(0, 0.02),
            "svh": torch.randn(n, dtype=torch.float16),
            "mul1": torch.full((), -2082680531, dtype=torch.int32),
        }
    if form == "qqq":
        s_group = torch.empty((k // 128, n), dtype=torch.float16).uniform_(8, 16)
        return {"B": random_words(k // 16, 2 * n), "s_group": s_group, "s_channel": torch.randn(1, n) * 0.0003}
    scales = torch.empty((k // 128, n), dtype=torch.float16).normal_(0, 0.004)
    if form == "gptq":
        zeros = torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32)
        return {"qweight": random_words(k // 8, n), "qzeros": zeros, "scales": scales}
    tensors = {"qweight": random_words(k, n // 8), "qzeros": random_words(k // 128, n // 8), "scales": scales}
    return tensors if form == "awq" else tensors | (shared_rotation if form == "paro" else random_rotation)(k)


def random_adapter(model: Any, rank: int, device: torch.device) -> Fitted:
    """On every linear but the head. Plain experts are no linears."""
    updates = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            shapes = (rank, module.in_features), (module.out_features, rank)
            halves = (torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.01) for shape in shapes)
            updates[name] = LowRank(*halves)
    return Fitted(Path("random"), updates, {})


def build(shape: str, blocks: int, form: str, device: torch.device, rank: int = 0) -> Any:
    """At 4 bits, with the head as each method leaves it by default: 6 bits for EXL3, and otherwise plain."""
    config = AutoConfig.for_model(**random_models.SHAPES[shape], num_hidden_layers=blocks)
    config.max_position_embeddings = 1 << 17  # for long prompts
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layers = {}
    if form in CONFIGS:
        for name, module in list(model.named_modules()):
            if is_stacked_experts(module):
                model.set_submodule(name, RoutedExperts(module, default_projections(module)))
        reader = format_of(CONFIGS[form])
        for name, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Linear) and (form == "exl3" or name != "lm_head"):
                with device:
                    tensors = random_tensors(
                        form, module.in_features, module.out_features, 6 if name == "lm_head" else 4
                    )
                layers[name] = reader.layer(tensors, [name], None, None)
                model.set_submodule(name, layers[name])
    for module in model.modules():
        for name, header in list(module.named_parameters(recurse=False)):
            values = torch.empty_like(header, device=device).normal_(float(header.ndim == 1), 0.02)
            setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
    _internals.rebuild_buffers(model, [model.model.rotary_emb], device)
    if rank:
        random_adapter(model, rank, device).attach(model)
    start_layers(model.eval(), layers, "auto", torch.bfloat16)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=random_models.SHAPES)
    parser.add_argument("--blocks", type=int, required=True)
    parser.add_argument("--formats", nargs="+", choices=["bfloat16", *CONFIGS], default=["bfloat16", "exl3", "gptq"])
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[512])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--adapter-ranks", type=int, nargs="+", default=[0], help="0 is no adapter")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    options = parser.parse_args()
    for form, rank in itertools.product(options.formats, options.adapter_ranks):
        torch.manual_seed(0)
        model = build(options.shape, options.blocks, form, options.device, rank)
        for tokens in options.prompt_tokens:
            figures = measure(model, tokens, options.new_tokens, True)
            print(json.dumps({"format": form, "adapter_rank": rank, **figures}), flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    main()
