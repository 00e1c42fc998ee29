"""Run while a wheel is built: compiles the tuned operators into the folder given, with no GPU."""

import os
import re
import sys
from pathlib import Path

from ..__main__ import announce
from . import run, schedules

RELEASE = (80, 86, 89, 90, 120)


def main() -> None:
    gpus, pattern = os.environ.get("QUANT_CUDA", ""), os.environ.get("QUANT_OPERATORS", "")
    architectures = [int(number) for number in re.findall(r"\d+", gpus)] or RELEASE
    configs = [config for config in schedules.tuned() if re.search(pattern, config.name)]
    if not configs:
        sys.exit(f"QUANT_OPERATORS is {pattern!r}, which matches no operator in {schedules.TUNED.name}")
    run.build(lambda: configs, Path(sys.argv[1]), architectures, schedules.ROWS, progress=announce)


if __name__ == "__main__":
    main()
