"""Quantizes a model and scores it by the protocol in docs/benchmarks.md. Prints one JSON line per run."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import quant_core
from quant_core.cli._main import METHODS

SEQ_LEN = 512
CALIBRATION_ROWS = 32
SCORED_ROWS = 16


def score(model: str, text: Path, options: argparse.Namespace) -> dict[str, float]:
    command = [sys.executable, "-m", "quant_core", "eval", model, "--reference", options.model, "--json"]
    command += ["--text", str(text), "--rows", str(SCORED_ROWS), "--seq-len", str(SEQ_LEN)]
    command += ["--device", options.device, "--dtype", "float32", "--backend", "torch"]
    (scores,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {name: round(scores[name], 5) for name in ("kl", "perplexity", "reference_perplexity", "bits_per_weight")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, help="WikiText-2's validation split; without it, self-sampled")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="WikiText-2's test split, and others")
    parser.add_argument("--method", choices=METHODS, default="exl3")
    parser.add_argument("--bits", type=float, nargs="+", default=[3, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--settings", type=json.loads, nargs="+", default=[{}], help='as in {"drift": 0}')
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    for bits, settings, seed in itertools.product(options.bits, options.settings, options.seeds):
        with tempfile.TemporaryDirectory() as out:
            report = quant_core.quantize(
                options.model,
                out,
                METHODS[options.method](bits, **settings),
                options.calibration,
                rows=CALIBRATION_ROWS,
                seq_len=SEQ_LEN,
                head_bits=16,
                device=options.device,
                seed=seed,
            )
            run = {"bits": bits, "seed": seed, **settings, "sampled": options.calibration is None}
            run |= {"linears_at_rate": sum(module.bits == bits for module in report.modules), "seconds": report.seconds}
            for text in options.text:
                print(json.dumps(run | {"text": text.name} | score(out, text, options)), flush=True)


if __name__ == "__main__":
    main()
