"""Makes the BitBLAS operators that a model needs."""

from collections import Counter
from typing import Any

import torch

from .. import _kernels
from .._errors import QuantError
from ..models._checkpoint import Checkpoint
from ..models._whole import natural_dtype
from ..runtime import _bitblas
from ..runtime._integer_layer import IntegerLinear
from ..runtime._load import checked_skeleton, float_dtype
from ._output import print_table


def _needed(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Counter[Any], Counter[str]]:
    """How many layers use each operator, and how many can have none, by reason."""
    layers = checked_skeleton(checkpoint)[1].layers.values()
    outlines = [layer.outline for layer in layers if isinstance(layer, IntegerLinear)]
    if not outlines:
        raise QuantError(f"{checkpoint.folder} has no layers in an integer format, such as GPTQ or AWQ")
    misfits = Counter(filter(None, (_bitblas.misfit(outline, dtype) for outline in outlines)))
    operators = Counter(_bitblas.operator(own, dtype) for own in outlines if not _bitblas.misfit(own, dtype))
    if not operators:
        raise QuantError(f"no layer of {checkpoint.folder} can have an operator: {next(iter(misfits))}")
    return operators, misfits


def make(checkpoint: Checkpoint, dtype: str, device: str, architectures: list[int], tune: bool, force: bool) -> None:
    if problem := _kernels.find("bitblas").problem:
        raise QuantError(problem)
    chosen = natural_dtype(checkpoint.config(), torch.device("cuda")) if dtype == "auto" else float_dtype(dtype)
    operators, misfits = _needed(checkpoint, chosen)
    gpu = None if device == "auto" else _kernels.choose_device(device)
    paths = _bitblas.generate(operators, device=gpu, architectures=architectures or None, tune=tune, force=force)
    made = {path.parent.name for path in paths}
    rows = [[own.name, str(count), "made" if own.name in made else "at hand"] for own, count in operators.items()]
    print_table([["operator", "layers", ""], *rows, *(["none", str(count), why] for why, count in misfits.items())])
    print(f"The cache is {_kernels.find('bitblas').module.cache_folder()}.")
