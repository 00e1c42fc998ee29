"""Solving EXL3 matrices in stacks, as a GPU does, against solving them one by one."""

import dataclasses
import itertools

import pytest
import torch
from tiny_models import build, error, needs_gpu, save, token_ids

import quant_core
from quant_core import EXL3, QuantError
from quant_core.calibration._statistics import Accumulator, Statistics
from quant_core.methods import _exl3, _viterbi
from quant_core.methods._base import Problem
from quant_core.models._source import Linear
from quant_core.pipeline import _budget, _shares

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def stacks(monkeypatch):
    """Lets a CPU stack four matrices of 128 columns, and lists the sizes of the stacks."""
    torch.manual_seed(0)
    sizes, solve = [], EXL3._solve_stack
    monkeypatch.setitem(_exl3.BAND_TILES, "cpu", 32)
    monkeypatch.setattr(EXL3, "_solve_stack", lambda own, stack: sizes.append(len(stack)) or solve(own, stack))
    return sizes


def problem(name, inputs=200, outputs=100, size=0.02, tokens=1024, device="cpu"):
    weight = (size * torch.randn(inputs, outputs) * torch.rand(inputs, 1).exp()).to(device)
    x = (torch.randn(tokens, inputs) @ (torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None])).to(
        device
    )
    sums = Accumulator({"": weight}, drift=True)
    if tokens:
        sums.add(x, x + 0.01 * torch.randn_like(x))
    return Problem(name, weight, torch.randn(outputs).to(device), sums.statistics(""), sum(name.encode()))


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_stack_is_as_good_as_one_by_one(stacks, monkeypatch, device):
    monkeypatch.setitem(_exl3.BAND_TILES, device, 32)
    settings = [{}, {"size": 0}, {"tokens": 0}, {"size": 1e3}, {}, {"tokens": 5}, {"outputs": 256}, {}, {}, {}]
    problems = [problem(str(number), device=device, **own) for number, own in enumerate(settings)]
    broken = torch.eye(200, device=device)
    broken[0, 0] = -0.5
    problems[4] = dataclasses.replace(problems[4], statistics=Statistics(4096, broken, None))
    problems[8] = dataclasses.replace(problems[8], sample=problems[8].weight[:, ::2])
    together = list(EXL3().solve(iter(problems)))
    assert stacks == [4, 2, 1, 1, 1, 1]
    assert "did not factor" in together[4].fallback
    for own, found in zip(problems, together, strict=True):
        (alone,) = EXL3().solve([own])
        assert (found.fallback, found.damping) == (alone.fallback, alone.damping)
        assert (found.error, found.energy) == pytest.approx((alone.error, alone.energy), rel=0.05)
        assert torch.equal(found.tensors["bias"], alone.tensors["bias"])
        matrix = EXL3().decode(found.tensors, *own.weight.shape)
        assert error(matrix, own.weight) < 0.15 if own.weight.any() else not matrix.any()


def test_a_stack_shares_its_searches(monkeypatch):
    tiles, search = [], _viterbi.search
    monkeypatch.setattr(_viterbi, "search", lambda x, **own: tiles.append(len(x)) or search(x, **own))
    list(EXL3().solve(problem(name, 128, 128) for name in "abcd"))
    assert tiles[-8:] == [4 * 8] * 8
    assert tiles[:2] == [4 * 4] * 2
    assert len(tiles) <= 8 + 5


@pytest.mark.parametrize(
    ("change", "message"),
    [({"weight": torch.full((200, 100), 1e20)}, "its weights"), ({"bias": torch.full((100,), 1e6)}, "its bias")],
)
def test_an_error_names_its_own_module(change, message):
    with pytest.raises(QuantError, match=f"^b: {message}"):
        list(EXL3().solve([problem("a"), dataclasses.replace(problem("b"), **change), problem("c")]))


def test_without_stacks_no_problem_is_made_early(monkeypatch):
    monkeypatch.delitem(_exl3.BAND_TILES, "cpu")
    names = iter("ab")
    next(EXL3().solve(problem(name) for name in names))
    assert list(names) == ["b"]


@pytest.mark.parametrize(
    ("inputs", "widths", "groups"),
    [(2048, [768, 768], 11), (768, [2048], 8), (4096, [14336, 14336], 1), (14336, [4096], 1)],
)
def test_a_batch_of_experts_fills_one_stack(inputs, widths, groups):
    group = [Linear("", "", inputs, outputs, False, 0, "experts", ()) for outputs in widths]
    assert [_shares.batch_size(EXL3(), group, kind) for kind in ("cuda", "cpu")] == [groups, 1]


@pytest.mark.parametrize("shape", [(512, 128), (128, 512), (256, 256)])
def test_a_stack_takes_no_more_memory_than_stated(monkeypatch, shape):
    monkeypatch.setitem(_exl3.BAND_TILES, "cpu", 1000)
    monkeypatch.setattr(_viterbi, "search", lambda x, **_: (x.round(), x.short()))
    problems = [problem(name, *shape) for name in "abcdefgh"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        list(EXL3().solve(problems))
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    held = sum(own.weight.nbytes + own.statistics.drift.nbytes for own in problems)
    stated = _budget._solve_bytes(EXL3(), *shape) + 7 * EXL3().stacked_bytes(*shape)
    assert stated / 2 < held + peak < stated


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_in_stacks_is_as_good_and_does_not_follow_the_memory(tmp_path, monkeypatch, stacks, device):
    source = save(build("qwen3_moe", num_hidden_layers=1, num_experts=5), tmp_path / "in")

    def run(name, tiles):
        monkeypatch.setitem(_exl3.BAND_TILES, device, tiles)
        options = {"calibration": token_ids(), "head_bits": 16, "device": device, "progress": False}
        return {module.name: module.error for module in quant_core.quantize(source, tmp_path / name, **options).modules}

    together = run("together", 32)
    assert stacks == [1, 2, 1, 4, 4, 2, 4, 1]
    assert together == pytest.approx(run("alone", 0), rel=0.2)
    budget = _budget.Budget
    monkeypatch.setattr(_budget, "Budget", lambda *fields: dataclasses.replace(budget(*fields), sums=0))
    run("tight", 32)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("together", "tight")}) == 1
