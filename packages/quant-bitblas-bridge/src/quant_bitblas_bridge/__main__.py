"""Generates and lists compiled BitBLAS operators. For all of a model's, quant-core has: quant operators MODEL."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

from . import _store
from ._config import ACTIVATIONS, WEIGHTS, ZEROS_MODES, Config
from ._generation.schedules import ROWS
from ._operators import CANDIDATES, generate


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="quant-bitblas", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="Show the operators in the wheel and the cache.")
    add = commands.add_parser("generate", help="Put operators into the cache.").add_argument
    add("operators", nargs="+", metavar="OPERATOR", help="INxOUT, such as 4096x1024, or an operator's whole name.")
    add("--activations", type=str.lower, choices=ACTIVATIONS, default="float16")
    add("--weights", type=str.lower, choices=WEIGHTS, default="uint4")
    add("--output", type=str.lower, help="The output's dtype. By default the activations', or int32 for int8.")
    add("--group-size", type=int, help="Inputs that share a scale; -1 for all. Without it there are no scales.")
    add("--zeros", type=str.lower, choices=ZEROS_MODES, help="Without it there are no zero points.")
    add("--bias", action="store_true")
    add("--fast-decoding", action=argparse.BooleanOptionalAction)
    add("--rows", type=int, nargs="+", default=ROWS, help="The buckets. One row always has its own.")
    add("--device", help="The GPU to check and tune on.")
    add("--arch", type=int, nargs="+", help="Use no GPU, and build for these, such as 80 90.")
    add("--tune", action=argparse.BooleanOptionalAction, default=True)
    add("--candidates", type=int, default=CANDIDATES, help="Schedules to time for each bucket.")
    add("--force", action="store_true", help="Also make those that are at hand.")
    return parser


def _config(text: str, options: Any) -> Config:
    if not (shape := re.fullmatch(r"(\d+)x(\d+)", text := text.strip().lower())):
        return Config.from_name(text)
    return Config(
        int(shape[1]),
        int(shape[2]),
        A_dtype=options.activations,
        W_dtype=options.weights,
        out_dtype=options.output,
        group_size=-1 if options.group_size is None else options.group_size,
        with_scaling=options.group_size is not None,
        zeros_mode=options.zeros,
        bias=options.bias,
        fast_decoding=options.fast_decoding,
    )


def announce(done: int, total: int, config: Config) -> None:
    print(f"[{done + 1}/{total}] {config.name}", file=sys.stderr, flush=True)


def _generate(options: Any) -> None:
    paths = generate(
        [_config(text, options) for text in options.operators],
        device=options.device,
        architectures=options.arch,
        rows=options.rows,
        tune=options.tune,
        candidates=options.candidates,
        force=options.force,
        progress=announce,
    )
    print("\n".join(map(str, paths)) or "All are at hand. --force makes them again.")


def _list() -> None:
    for where, root in {"wheel": _store.SHIPPED, "cache": _store.cache_folder()}.items():
        for path, compiled in _store.stored(root):
            print(where, compiled.config.name, path.stem, sep="\t")
    print(f"The cache is {_store.cache_folder()}.", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        _list() if options.command == "list" else _generate(options)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The operators that were finished are in the cache.")


if __name__ == "__main__":
    main()
