"""Checks that GPTQModel loads our output and agrees with our logits.

GPTQModel pins its own dependencies, so it is installed apart. Pass that environment's python.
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

PEER = """
import sys, torch
from gptqmodel import GPTQModel
from safetensors.torch import load_file, save_file

for folder in sys.argv[2:]:
    model = GPTQModel.load(folder, device="cpu", dtype=torch.float16, backend="exl3_torch").model
    with torch.no_grad():
        logits = model(load_file(sys.argv[1])["input_ids"]).logits
    save_file({"logits": logits.contiguous()}, folder + ".logits")
"""
CASES: list[tuple[str, float, Any]] = [("llama", 4, "mul1"), ("llama", 3.4, "mcg"), ("qwen2", 5, "3inst")]
SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}


def save_tokenizer(folder: Path) -> None:
    """GPTQModel loads no model without one."""
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    peer = parser.parse_args().python
    torch.manual_seed(0)
    ids = torch.randint(SIZES["vocab_size"], (2, 32))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        outs: list[Path] = []
        save_file({"input_ids": ids}, work / "ids")
        for kind, bits, codebook in CASES:
            source, out = work / f"source-{len(outs)}", work / f"{kind}-{bits}-{codebook}"
            config = AutoConfig.for_model(
                kind, **SIZES, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.06
            )
            AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(source)
            save_tokenizer(source)
            quant_core.quantize(
                source, out, quant_core.EXL3(bits, codebook=codebook), rows=32, seq_len=128, progress=False
            )
            outs.append(out)
        subprocess.run([peer, "-c", PEER, work / "ids", *outs], check=True, cwd=work)
        errors = []
        for out in outs:
            ours, theirs = quant_core.load(out, "cpu")(ids).logits.detach(), load_file(f"{out}.logits")["logits"]
            errors.append(float((ours - theirs).norm() / ours.norm()))
            print(f"{out.name}: relative error {errors[-1]:.2e}")
    sys.exit(0 if all(error < 1e-2 for error in errors) else "GPTQModel disagrees")


if __name__ == "__main__":
    main()
