import pytest
import torch
from solving import solve
from tiny_models import error
from torch import nn

import quant_core
from quant_core import EXL3, QuantError
from quant_core.calibration._statistics import Statistics
from quant_core.formats import _trellis
from quant_core.methods import _exl3_scales, _viterbi
from quant_core.methods._base import Problem


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_range_of_untrained_rows_does_not_stop_the_run():
    weight = torch.randn(128, 256) * torch.tensor([1e-9, 0.02]).repeat_interleave(128)
    assert error(solve(weight, torch.randn(1024, 128), edges=(0, 128, 256)).matrix, weight) < 0.08


@pytest.mark.parametrize("out_scales", ["auto", "never"])
@pytest.mark.parametrize("size", [1e-6, 0.02, 1e4])
def test_ranges_of_columns_are_as_good_as_the_whole(size, out_scales):
    weight = size * torch.randn(100, 300) * torch.rand(100, 1).exp() * torch.rand(300).exp()
    weight[7, ::5] = 0  # a row that the sample takes for dead
    x, bias, method = torch.randn(1024, 100), torch.randn(300), EXL3(out_scales=out_scales)
    whole, ranges = (solve(weight, x, method, bias=bias, edges=edges) for edges in (None, (0, 128, 300)))
    assert error(ranges.matrix, weight) < 1.05 * error(whole.matrix, weight)
    assert torch.equal(ranges.tensors["bias"], whole.tensors["bias"])


def correlated(tokens, size=128):
    return torch.randn(tokens, size) @ (torch.randn(size, size) * torch.logspace(0, -2, size)[:, None])


@pytest.mark.parametrize(("bits", "codebook"), [(1, "mul1"), (2.5, "mul1"), (3, "mcg"), (4, "3inst"), (8, "mul1")])
def test_error_is_near_the_bound_and_reported_truly(bits, codebook):
    weight, x = torch.randn(128, 128), torch.randn(2048, 128)
    solution = solve(weight, x, EXL3(bits, codebook=codebook))
    assert solution.error == pytest.approx(error(x @ solution.matrix, x @ weight) ** 2, rel=1e-2)
    assert solution.error < (1.2 if bits < 8 else 1.8) * 4.0**-bits


def test_error_feedback_uses_the_inputs():
    weight, x = torch.randn(256, 128) * torch.rand(256, 1).add(0.1), correlated(4096, 256)
    informed, blind = solve(weight, x), solve(weight, x[:0])
    assert error(x @ informed.matrix, x @ weight) < 0.6 * error(x @ blind.matrix, x @ weight)
    assert (informed.fallback, blind.fallback) == (None, "saw no token: quantized without calibration")


def test_drift_correction_moves_toward_the_original_output():
    weight, original = torch.randn(128, 128), torch.randn(4096, 128)
    x = original @ (torch.eye(128) + 0.03 * torch.randn(128, 128))
    corrected, plain = (solve(weight, x, EXL3(drift=drift), original).matrix for drift in (0.5, 0))
    assert error(x @ corrected, original @ weight) < 0.65 * error(x @ plain, original @ weight)


def test_padding_is_zero_and_costs_no_precision():
    weight, bias = torch.randn(70, 130), torch.randn(130)
    solution = solve(weight, torch.randn(2048, 70), bias=bias)
    assert solution.tensors["trellis"].shape == (8, 16, 64)
    assert not solution.tensors["svh"][130:].any()
    assert torch.equal(solution.tensors["bias"], torch.cat([bias, torch.zeros(126)]).half())
    assert solution.error < 4.0**-4


def test_dead_duplicated_and_huge_channels():
    weight, x = torch.randn(128, 128), torch.randn(1024, 128)
    x[:, :9], x[:, 9:20], x[:, 21] = 0, x[:, 20:21], x[:, 21] * 1e4
    assert error(x @ solve(weight, x).matrix, x @ weight) < 0.05


def test_few_tokens_do_not_ruin_unseen_inputs():
    weight, x = torch.randn(128, 128), torch.randn(5, 128)
    solution = solve(weight, x, original=x + 0.1 * torch.randn(5, 128))
    assert "fewer tokens" in solution.fallback
    assert error(solution.matrix, weight) < 0.085


@pytest.mark.parametrize(("negative", "fallback"), [(-0.5, "more damping"), (-100.0, "without calibration")])
def test_a_hessian_that_does_not_factor(negative, fallback):
    hessian, weight = torch.eye(128), torch.randn(128, 128)
    hessian[0, 0] = negative
    (solution,) = EXL3().solve([Problem("it", weight, None, Statistics(4096, hessian, None), 0)])
    assert "did not factor" in solution.fallback
    assert fallback in solution.fallback
    assert error(EXL3().decode(solution.tensors, 128, 128), weight) < 0.1


@pytest.mark.parametrize("out_scales", ["auto", "always", "never"])
def test_zero_and_constant_rows_and_columns(out_scales):
    weight = torch.randn(128, 128)
    weight[3], weight[:, 4], weight[5], weight[:, 6] = 1, -2, 0, 0
    matrix = solve(weight, torch.randn(2048, 128), EXL3(out_scales=out_scales)).matrix
    assert not matrix[5].any()
    assert not matrix[:, 6].any()
    assert max(error(matrix[3], weight[3]), error(matrix[:, 4], weight[:, 4])) < 0.1


def test_zero_and_constant_matrices():
    assert not solve(torch.zeros(128, 128), torch.randn(256, 128)).matrix.any()
    # Rotating a matrix of rank one leaves heavy tails, which cost about a bit.
    assert error(solve(torch.ones(128, 128), torch.randn(1024, 128)).matrix, torch.ones(128, 128)) < 2 * 2.0**-4


@pytest.mark.parametrize("size", [1e-8, 1e7])
def test_extreme_weights_share_their_range_between_the_scales(size):
    weight = torch.randn(128, 128) * size
    assert error(solve(weight, (torch.randn(2048, 128) * 1e7).bfloat16()).matrix, weight) < 0.075


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_scales_that_float16_cannot_hold_are_refused(size):
    with pytest.raises(QuantError, match="float16 scales"):
        solve(torch.randn(128, 128) * size, torch.randn(256, 128))


def test_the_gain_search_follows_each_matrix_that_is_not_as_expected():
    matrices = torch.randn(3, 128, 128) * torch.tensor([3, 1, 0.3])[:, None, None]
    gains = _exl3_scales.search_gains(matrices, [0, 0, 0], 4, 1.0, lambda t: _viterbi.search(t, 4, "mul1"))
    assert 0.2 < gains[0] < 0.42
    assert 0.7 < gains[1] < 1.2
    assert 2 < gains[2] < 4.2


@pytest.mark.parametrize("bits", [2.5, 4])
def test_the_torch_search_closes_its_rings(bits):
    targets = torch.randn(4, 256) * 0.9
    values, states = _viterbi.reference_search(targets, bits, "mul1")
    assert torch.equal(_trellis.unpack(_trellis.pack(states, bits)), states.int() & 0xFFFF)
    assert error(values, targets) ** 2 < 1.3 * 4.0**-bits


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(40, 30), (5, 200, 40)),
        (lambda: nn.Conv1d(8, 20, 4, padding="same", dilation=3, padding_mode="circular"), (9, 8, 70)),
        (lambda: nn.Conv2d(6, 20, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (4, 6, 15, 12)),
        (lambda: nn.Conv3d(4, 20, 2, padding=1, bias=False, padding_mode="replicate"), (4, 6, 7, 8)),
    ],
)
def test_single_layers_and_convolutions(make, shape):
    module, x = make(), torch.randn(shape)
    assert error(quant_core.quantize_layer(module, [x, -x], EXL3(5))(x), module(x)) < 0.04


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EXL3(9), "from 1 to 8"),
        (lambda: EXL3(float("nan")), "from 1 to 8"),
        (lambda: EXL3("4"), "from 1 to 8"),
        (lambda: EXL3(codebook="e8"), "use one of 3inst"),
        (lambda: EXL3(out_scales=True), "use one of auto"),
        (lambda: quant_core.quantize_layer(nn.Linear(8, 8), torch.ones(2, 8), EXL3(4.5)), "cannot have 4.5 bits"),
        (lambda: quant_core.quantize_layer(nn.Linear(8, 8), torch.ones(2, 4)), "must be 8"),
        (lambda: quant_core.quantize_layer(nn.Linear(8, 8), torch.full((2, 8), torch.inf)), "NaN or infinity"),
        (lambda: quant_core.quantize_layer(nn.Conv1d(8, 8, 1, groups=2), []), "2 groups"),
        (lambda: quant_core.quantize_layer(nn.Linear(8, 8), torch.ones(2, 8), "awq"), "method is 'awq'"),
        (lambda: quant_core.quantize_layer(nn.Linear(8, 8), [(torch.ones(2, 8), 0)]), "an input is a tuple"),
        (lambda: quant_core.ParoQuant(steps=2.5), "whole number"),
        (lambda: quant_core.quantize_layer(nn.ReLU(), []), "neither"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(QuantError, match=message):
        call()
