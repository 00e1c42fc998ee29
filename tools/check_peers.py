"""Checks that GPTQModel and compressed-tensors load our output and agree with our logits.

They pin their own dependencies, so they are installed apart. Pass that environment's python.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import quant_core
from quant_core import AWQ, EXL3, GPTQ, QQQ, RTN, ParoQuant

PEER = """
import json, os, sys, traceback, torch
from safetensors.torch import load_file, save_file

def load(folder):
    method = json.load(open(folder + "/config.json"))["quantization_config"]["quant_method"]
    if method == "compressed-tensors":
        from transformers import AutoModelForCausalLM
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    from gptqmodel import GPTQModel
    from gptqmodel.adapter.adapter import Lora
    backend = "paroquant_cuda" if method == "paroquant" else method + "_torch"
    more = {"adapter": Lora(rank=16, path=folder + "/eora")} if os.path.isdir(folder + "/eora") else {}
    model = GPTQModel.load(folder, device="cpu", dtype=torch.float16, backend=backend, **more).model
    return model.float() if method == "qqq" else model

for folder in sys.argv[2:]:
    try:
        with torch.no_grad():
            logits = load(folder)(load_file(sys.argv[1])["input_ids"]).logits
        save_file({"logits": logits.contiguous()}, folder + ".logits")
    except Exception:
        traceback.print_exc()
"""
MIXED = [r"0\.mlp\.(gate|up):skip", r"1\.self_attn:bits=8", "down_proj:group_size=32"]
# A name, the architecture, the method, other options, and formats to export to.
CASES: list[tuple[str, str, Any, dict[str, Any], list[str]]] = [
    ("exl3-4-mul1", "llama", EXL3(4), {}, []),
    ("exl3-3.4-mcg", "llama", EXL3(3.4, codebook="mcg"), {}, []),
    ("exl3-5-3inst", "qwen2", EXL3(5, codebook="3inst"), {}, []),
    ("gptq-4", "llama", GPTQ(), {}, ["gptq_v2", "awq", "compressed-tensors"]),
    ("gptq-4-asym", "qwen2", GPTQ(group_size=64, sym=False), {}, ["awq", "compressed-tensors"]),
    ("gptq-3-g_idx", "llama", GPTQ(3, group_size=32, act_order="g_idx"), {}, []),
    ("gptq-3", "llama", GPTQ(3), {}, ["compressed-tensors"]),
    ("gptq-2-asym", "llama", GPTQ(2, group_size=32, sym=False), {}, ["compressed-tensors"]),
    ("gptq-mixed", "llama", GPTQ(), {"overrides": MIXED, "head_bits": 8}, ["compressed-tensors"]),
    ("gptq-experts", "qwen3_moe", GPTQ(), {}, []),
    ("rtn-8-channel", "llama", RTN(8, group_size=-1), {}, ["compressed-tensors"]),
    ("awq", "qwen2", AWQ(), {}, ["gptq_v2"]),
    ("qqq", "llama", QQQ(), {}, []),
    ("qqq-one-group", "qwen2", QQQ(group_size=-1), {}, []),
    ("paro", "qwen2", ParoQuant(), {}, []),
    ("paro-64", "llama", ParoQuant(group_size=64), {}, []),
    ("eora-gptq-3", "llama", GPTQ(3), {"eora_rank": 16}, []),
    ("eora-awq", "llama", AWQ(), {"eora_rank": 16}, []),
]
SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
# With every expert chosen, no rounding can flip the routing.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def save_source(kind: str, folder: Path) -> Path:
    sizes = SIZES | (EXPERTS if "moe" in kind else {})
    config = AutoConfig.for_model(kind, **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.06)
    AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    # GPTQModel loads no model without a tokenizer.
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--only", nargs="+", default=[""], help="starts of the cases' names")
    options = parser.parse_args()
    torch.manual_seed(0)
    ids = torch.randint(SIZES["vocab_size"], (34, 128))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        outs: list[Path] = []
        save_file({"input_ids": ids[32:]}, work / "ids")
        for name, kind, method, more, formats in (case for case in CASES if case[0].startswith(tuple(options.only))):
            source = save_source(kind, work / f"source-{name}")
            quant_core.quantize(source, work / name, method, ids[:32], progress=False, **more)
            for form in formats:
                quant_core.export(work / name, work / f"{name} as {form}", form)
            outs += [work / name, *(work / f"{name} as {form}" for form in formats)]
        subprocess.run([options.python, "-c", PEER, work / "ids", *outs], check=True, cwd=work)
        agreed = True
        for out in outs:
            model = quant_core.load(out, "cpu", adapter=out / "eora" if (out / "eora").exists() else None)
            ours, theirs = model(ids[32:]).logits.detach(), Path(f"{out}.logits")
            error = float((ours - load_file(theirs)["logits"]).norm() / ours.norm()) if theirs.exists() else torch.inf
            agreed &= error < (1e-4 if "compressed" in out.name else 1e-2)  # in float32, or else in float16
            print(f"{out.name}: relative error {error:.1e}")
    sys.exit(0 if agreed else "A peer disagrees")


if __name__ == "__main__":
    main()
