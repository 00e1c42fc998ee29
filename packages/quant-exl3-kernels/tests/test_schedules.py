"""Every kernel and way to divide a product, not only those that this GPU would be given."""

import random

import exl3_reference as reference
import pytest
import torch
from exl3_reference import FORMS, error, noise, random_weight

import quant_exl3_kernels as kernels
from quant_exl3_kernels import _devices, _schedule
from quant_exl3_kernels._schedule import CHAIN, STREAM, TILED, Gpu

HEIGHTS = (16, 64, 128, 256)


def check_plans(monkeypatch, x, weights, plans):
    expected = [reference.linear(x, weight) for weight in weights]
    for plan in plans:
        if plan and plan[0] == TILED and not _devices.gpu(x.device).is_hopper:
            continue
        monkeypatch.setattr(_schedule, "plan", lambda *_, plan=plan: plan)
        for y, own in zip(kernels.linear_many(x, weights), expected, strict=True):
            assert error(y, own) < 1e-3, plan
            y.fill_(torch.nan)  # the next plan gets this memory


@pytest.mark.parametrize(("bits", "codebook"), FORMS)
def test_every_kernel_decodes_every_form(monkeypatch, gpu, bits, codebook):
    plans = [None, (STREAM, 2, 4, 0, 0), (CHAIN, 2, 0, 0, 0), *((TILED, height, 2, 0, 2) for height in HEIGHTS)]
    check_plans(monkeypatch, noise(19, 384).half().to(gpu), [random_weight(384, 256, bits, codebook, gpu)], plans)


@pytest.mark.parametrize("rows", [3, 7, 30, 70, 300])
def test_every_division(monkeypatch, gpu, rows):
    weights = [random_weight(2200, 130, device=gpu), random_weight(2200, 384, 3, "mcg", gpu, bias=False)]
    plans = [(STREAM, splits, warps, 0, 0) for splits in (1, 3, 16) for warps in (1, 5, 8)]
    plans += [(STREAM, 1, 16, 0, 0)] * _devices.gpu(weights[0].suh.device).is_hopper
    plans += [(CHAIN, splits, 0, 0, 0) for splits in (1, 5)]
    for height in HEIGHTS:
        tiles = 5 * -(-rows // height)
        plans += [(TILED, height, 1, tiles, 1), (TILED, height, 3, 3, 2), (TILED, height, 3, 0, 3)]
        plans += [(TILED, height, 37, 0, 37), (TILED, height, 9, tiles - 1, 8)]
    check_plans(monkeypatch, noise(rows, 2200).half().to(gpu), weights, plans)


def test_a_plan_gives_every_sharer_work():
    choose = random.Random(0)
    for _ in range(2000):
        rows, chunks, blocks = (int(2 ** choose.uniform(0, bits)) for bits in (14, 8, 10))
        gpu, groups = Gpu(choose.choice([16, 114, 132]), choose.random() < 0.8), choose.choice([None, 1, 8, 300])
        plan = _schedule.plan(rows, 128 * chunks, 128 * blocks, gpu, groups)
        if plan is None or plan[0] == CHAIN:
            assert not gpu.is_hopper or plan is None
            assert groups is None
        elif plan[0] == STREAM:
            assert 1 <= plan[1] <= chunks
            assert 1 <= plan[2] <= (16 if gpu.is_hopper else 8)
        else:
            _, height, grid, whole, sharers = plan
            shared = (-(-rows // height) * blocks * (groups or 1) - whole) * chunks
            assert 1 <= sharers <= grid <= gpu.multiprocessors
            assert shared == 0 or shared >= sharers
