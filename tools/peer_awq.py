"""Runs GPTQModel's AWQ by the protocol in docs/benchmarks.md. It needs that program's environment."""

import argparse
import importlib
from pathlib import Path

from transformers import AutoTokenizer

SEQ_LEN = 512
CALIBRATION_ROWS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True, help="WikiText-2's validation split")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--sym", action="store_true")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    peer = importlib.import_module("gptqmodel")
    text = options.calibration.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(options.model)(text, add_special_tokens=False)["input_ids"]
    starts = range(0, CALIBRATION_ROWS * SEQ_LEN, SEQ_LEN)
    rows = [{"input_ids": ids[start : start + SEQ_LEN], "attention_mask": [1] * SEQ_LEN} for start in starts]
    settings = {"bits": 4, "group_size": options.group_size, "sym": options.sym, "device": options.device}
    model = peer.GPTQModel.load(options.model, peer.QuantizeConfig(method="awq", format="gemm", **settings))
    model.quantize(rows)
    model.save(options.out)


if __name__ == "__main__":
    main()
