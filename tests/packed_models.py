"""Small quantized models for the tests of running, made once for each process."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tiny_models
import torch
from tiny_models import needs_gpu, token_ids

import quant_core
from quant_core.formats._trellis import padded
from quant_core.methods import _exl3
from quant_core.runtime._packed import PackedLinear

PATHS = [("cpu", "exl3"), pytest.param("cuda", "exl3", marks=needs_gpu), pytest.param("cuda", "rtn", marks=needs_gpu)]
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "moe_intermediate_size": 64}


def noise_solution(self, problems):
    """These tests are of running, and any bits are a valid trellis."""
    for problem in problems:
        generator, (k, n) = torch.Generator().manual_seed(problem.seed), map(padded, problem.weight.shape)
        tensors = {
            "trellis": torch.randint(
                -(2**15), 2**15, (k // 16, n // 16, int(16 * self.bits)), generator=generator
            ).short(),
            "suh": torch.randn(k, generator=generator).half() * 0.05,
            "svh": torch.randn(n, generator=generator).half(),
            "mul1": torch.tensor(-2082680531, dtype=torch.int32),
        }
        if problem.bias is not None:
            tensors["bias"] = torch.randn(n, generator=generator).half() / 10
        yield _exl3.Solution(tensors, 0.0, 1.0, 0.0, None)


@functools.cache
def packed_folder(home, kind, method, *overrides):
    """Its original is the folder `in` beside it."""
    root = Path(tempfile.mkdtemp(dir=home))
    source = tiny_models.save(tiny_models.build(kind, **SIZES), root / "in")
    settings = quant_core.EXL3(drift=0) if method == "exl3" else quant_core.RTN(group_size=64)
    with mock.patch.object(quant_core.EXL3, "solve", noise_solution):
        quant_core.quantize(
            source,
            root / "out",
            settings,
            token_ids(2),
            overrides=overrides,
            head_bits=16,
            device="cpu",
            progress=False,
        )
    return root / "out"


def lone_calls(model, ids):
    """The logits, and the names of the layers that had a launch to themselves."""
    names, seen = {module: name.rpartition(".")[2] for name, module in model.named_modules()}, set()
    kind = next(type(module) for module in names if isinstance(module, PackedLinear))
    original = kind.alone
    with mock.patch.object(kind, "alone", lambda self, x: seen.add(names[self]) or original(self, x)):
        return model(ids.to(model.device)).logits, seen
