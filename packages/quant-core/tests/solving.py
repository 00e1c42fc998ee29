"""Runs a method on one matrix."""

import itertools
from types import SimpleNamespace

from quant_core import EXL3
from quant_core.calibration._statistics import Accumulator
from quant_core.methods._base import Problem


def solve(weight, x, method=None, original=None, bias=None, edges=None):
    """With `edges`, range by range."""
    sums, method = Accumulator({"": weight}, drift=original is not None), method or EXL3()
    sums.add(x, original)
    sample, cuts = edges and weight[:, ::5], itertools.starmap(slice, itertools.pairwise(edges or (0, None)))
    problems = [
        Problem("it", weight[:, cut], None if bias is None else bias[cut], sums.statistics("", cut), 0, sample)
        for cut in cuts
    ]
    parts = [part for problem in problems for part in method.solve([problem])]
    tensors = method.join([part.tensors for part in parts])
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert sum(tensor.nbytes for tensor in tensors.values()) == method.stored_bytes(*weight.shape, bias is not None)
    return SimpleNamespace(**vars(parts[0]) | {"tensors": tensors, "matrix": method.decode(tensors, *weight.shape)})
