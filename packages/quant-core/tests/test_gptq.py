"""The integer methods, on single matrices."""

import pytest
import torch
from solving import solve
from tiny_models import error, needs_gpu

import quant_core
from quant_core import GPTQ, RTN, QuantError
from quant_core.calibration._statistics import Accumulator, Statistics
from quant_core.methods import _sweep
from quant_core.methods._base import Problem

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def inputs(size, tokens=2048):
    mixing = torch.randn(size, size) * torch.logspace(0, -1.5, size)[:, None]
    return torch.randn(tokens, size) @ mixing * torch.rand(size).mul(2).exp()


@pytest.mark.parametrize("device", DEVICES)
def test_the_sweep_is_the_paper_s_algorithm(device):
    x, weights = inputs(256).double(), torch.randn(256, 9, dtype=torch.float64)
    hessian, order = x.T @ x + 1e3 * torch.eye(256), torch.randperm(256)
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian[order][:, order]), upper=True)
    rest, expected = weights[order], []
    for i in range(256):
        expected.append(((rest[i] / 0.4).round() + 7).clamp(0, 15))
        rest[i:] -= upper[i, i:, None] * (rest[i] - 0.4 * (expected[-1] - 7)) / upper[i, i]
    grid = torch.ones(1, 9, dtype=torch.float64)
    arguments = weights[order], _sweep.feedback_matrix(hessian, order), 0.4 * grid, 7 * grid, torch.zeros(256).long()
    assert _sweep.sweep(*(t[None].to(device) for t in arguments), 4)[0].tolist() == torch.stack(expected).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "settings",
    [{"group_size": 32}, {"group_size": -1, "sym": False}, {"group_size": 64, "sym": False, "act_order": "g_idx"}],
)
def test_it_beats_rounding_and_reports_its_true_error(bits, settings, device):
    weight, x, bias = torch.randn(200, 50, device=device), inputs(200).to(device), torch.randn(50, device=device)
    rounded = solve(weight, x, RTN(bits, **{name: value for name, value in settings.items() if name != "act_order"}))
    solution = solve(weight, x, GPTQ(bits, **settings), bias=bias)
    assert rounded.error == pytest.approx(error(rounded.matrix, weight) ** 2, rel=1e-3)
    assert solution.error == pytest.approx(error(x @ solution.matrix, x @ weight) ** 2, rel=1e-2)
    assert error(x @ solution.matrix, x @ weight) < 0.65 * error(x @ rounded.matrix, x @ weight)
    assert (solution.tensors["g_idx"].diff() < 0).any() == ("act_order" in settings)


def test_each_refinement_helps():
    weight, original = torch.randn(256, 64), inputs(256)
    x = original + 0.05 * original @ torch.randn(256, 256) / 16

    def miss(**settings):
        return error(x @ solve(weight, x, GPTQ(3, **settings), original).matrix, original @ weight)

    assert all(miss() < 0.99 * miss(**off) for off in ({"search": False}, {"act_order": "none"}, {"drift": 0}))
    assert solve(weight, x, RTN(3, search=True)).error < 0.8 * solve(weight, x, RTN(3)).error


@pytest.mark.parametrize("device", DEVICES)
def test_together_and_in_ranges_is_as_alone(device):
    method, problems = GPTQ(4, group_size=32, sym=False), []
    for _ in range(3):
        weights = {name: torch.randn(96, width, device=device) for name, width in (("gate", 160), ("up", 40))}
        sums = Accumulator(weights)
        sums.add(x := inputs(96).to(device))
        problems += [Problem(name, weight, None, sums.statistics(name), 0) for name, weight in weights.items()]
    for problem, together in zip(problems, method.solve(problems), strict=True):
        assert together.error == pytest.approx(next(method.solve([problem])).error, rel=2e-2)
    whole, ranges = (solve(weights["gate"], x, method, edges=edges).matrix for edges in (None, (0, 128, 160)))
    assert (whole == ranges).float().mean() > 0.98


@pytest.mark.parametrize("method", [GPTQ(group_size=32), GPTQ(group_size=32, sym=False), RTN(group_size=32)])
def test_awkward_groups_and_inputs(method):
    weight, x = torch.randn(128, 8), inputs(128, 40)
    weight[:, 0], weight[:, 1], weight[:, 2] = 0, 0.7, -weight[:, 2].abs()
    x[:, 3], x[:, 4], x[:, 5] = 0, x[:, 6], x[:, 5] * 1e4
    matrix = solve(weight, x, method).matrix
    assert not matrix[:, 0].any()
    assert error(matrix[:, 1], weight[:, 1]) < 2e-3
    assert error(matrix, weight) < 0.25
    assert "below the range of float16" in solve(weight * 1e-6, x, method).fallback
    with pytest.raises(QuantError, match=r"it: .* too large for float16"):
        solve(weight * 1e7, x, method)


def test_a_hessian_that_does_not_factor():
    hessian = torch.eye(64)
    hessian[0, 0] = -0.3
    (solution,) = GPTQ().solve([Problem("it", torch.randn(64, 8), None, Statistics(4096, hessian, None), 0)])
    assert "did not factor" in solution.fallback


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_on_tensor_cores(dtype):
    x, original, weight = (
        torch.randn(shape, device="cuda").to(dtype) for shape in ((300, 4200), (300, 4200), (4200, 9))
    )
    found, exact = Accumulator({"": weight}, drift=True), Accumulator({"": weight}, drift=True)
    found.add(x * 64, original * 64)
    exact.add(x.float() * 64, original.float() * 64)
    assert error(found.statistics("").hessian, exact.statistics("").hessian) < 1e-5
    assert error(found.statistics("").drift, exact.statistics("").drift) < 5e-3


def test_one_convolution():
    convolution, x = torch.nn.Conv2d(16, 24, 2), torch.randn(8, 16, 9, 9)
    assert error(quant_core.quantize_layer(convolution, x, GPTQ(8))(x), convolution(x)) < 0.01


@pytest.mark.parametrize(
    "settings", [{"bits": 1}, {"group_size": 48}, {"sym": "no"}, {"act_order": True}, {"format": "gptq", "sym": False}]
)
def test_bad_settings(settings):
    with pytest.raises(QuantError, match=next(iter(settings))):
        GPTQ(**settings)
