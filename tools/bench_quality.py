"""Quantizes a model and scores it by the protocol in docs/benchmarks.md. Prints one JSON line per run."""

import argparse
import itertools
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import quant_core
from quant_core.cli._eval import evaluate
from quant_core.cli._main import METHODS

SEQ_LEN = 512
CALIBRATION_ROWS = 32
SCORED_ROWS = 16


def score(model: str, text: Path, options: argparse.Namespace, adapter: str | None) -> dict[str, float]:
    (result,) = evaluate(
        [model], options.model, text, SCORED_ROWS, SEQ_LEN, options.device, "float32", "torch", False, adapter
    )
    names = ("kl", "kl_standard_error", "perplexity", "reference_perplexity", "bits_per_weight")
    return {name: round(result.scores[name], 5) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, help="WikiText-2's validation split; without it, self-sampled")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="WikiText-2's test split, and others")
    parser.add_argument("--method", choices=METHODS, default="exl3")
    parser.add_argument("--bits", type=float, nargs="+", default=[3, 4])
    parser.add_argument("--size", help="in place of the bits")
    parser.add_argument("--efforts", nargs="+", default=["default"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--settings", type=json.loads, nargs="+", default=[{}], help='as in {"drift": 0}')
    parser.add_argument("--override", action="append", default=[])
    parser.add_argument("--eora-rank", type=int, default=0, help="scores with and without the adapter")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models")
    options = parser.parse_args()

    cases = itertools.product([4] if options.size else options.bits, options.efforts, options.settings, options.seeds)
    for bits, effort, settings, seed in cases:
        with tempfile.TemporaryDirectory() as out:
            report = quant_core.quantize(
                options.model,
                out,
                METHODS[options.method](bits, **settings),
                options.calibration,
                rows=CALIBRATION_ROWS,
                seq_len=SEQ_LEN,
                head_bits=16,
                overrides=options.override,
                device=options.device,
                seed=seed,
                effort=effort,
                size=options.size,
                eora_rank=options.eora_rank,
            )
            run = {
                "model": options.model,
                "method": options.method,
                "bits": None if options.size else bits,
                "size": options.size,
                "effort": effort,
                "seed": seed,
                "eora_rank": options.eora_rank,
                **settings,
                "overrides": options.override,
                "sampled": options.calibration is None,
            }
            run |= {"rates": Counter(module.bits for module in report.modules), "seconds": report.seconds}
            run |= {"tuned": sum(module.tuned for module in report.modules)}
            run |= {"bytes": sum(path.stat().st_size for path in Path(out).rglob("*"))}
            if options.keep:
                name = "-".join(
                    map(
                        str, (options.method, effort, options.size or bits, *settings.values(), options.eora_rank, seed)
                    )
                )
                shutil.copytree(out, options.keep / name, dirs_exist_ok=True)
            for text, rank in itertools.product(options.text, {0, options.eora_rank}):
                scores = score(out, text, options, f"{out}/eora" if rank else None)
                print(json.dumps(run | {"text": text.name, "adapter": rank} | scores), flush=True)


if __name__ == "__main__":
    main()
