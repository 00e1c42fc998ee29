"""What the backward pass measures, and the solver that uses it."""

import itertools

import pytest
import torch
from tiny_models import build, save, token_ids

from quant_core import EXL3, GPTQ
from quant_core.calibration._importance import PanelSums, columns_of, panel_shape, token_weights
from quant_core.calibration._shelf import Shelf
from quant_core.calibration._statistics import Accumulator, residual_gap
from quant_core.methods import _ldlq
from quant_core.methods._base import Problem
from quant_core.methods._sensitivity import Sensitivity
from quant_core.models import _predictions
from quant_core.models._checkpoint import Checkpoint
from quant_core.models._source import Source
from quant_core.models._streams import run_head, start_batches

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def correlated(tokens, size):
    return torch.randn(tokens, size) * torch.logspace(0, -1.5, size) @ torch.linalg.qr(torch.randn(size, size))[0]


def rounding(tiles):
    return tiles.round(), tiles.round().short()


@pytest.mark.parametrize(
    ("count", "rows", "columns", "width"), [(1, 128, 128, 128), (2, 256, 384, 256), (3, 128, 512, 512)]
)
def test_each_tile_is_the_rounding_of_its_two_sided_target(count, rows, columns, width):
    torch.manual_seed(count)
    panels = -(-columns // width)

    def feedback(size):
        x = correlated(2 * size, size).double()
        return _ldlq.feedback_matrix(x.T @ x + torch.eye(size))

    left = torch.stack([feedback(rows) for _ in range(count)])
    right = torch.stack([feedback(width) for _ in range(count * panels)]).view(count, panels, width, width)
    weights = 4 * torch.randn(count, rows, columns).double()
    quantized = weights.clone()
    states = _ldlq.quantize_diagonals(quantized, left.clone(), right.clone(), rounding)
    for own in range(count):
        assert _ldlq.from_tiles(states[own].contiguous()).equal(quantized[own].round().short())
    whole = columns // width * width  # a last panel that is cut short has fillers beside it
    for weight, found, down, along in zip(weights, quantized, left, right, strict=True):
        along = (torch.block_diag(*along) + torch.eye(panels * width))[:whole, :whole]
        misses = (down + torch.eye(rows)).T @ (weight - found)[:, :whole] @ along
        assert 0.49 < misses.abs().max() <= 0.5 + 1e-9


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("edges", [[0, 300], [0, 128, 300]])
def test_a_fisher_matrix_moves_error_out_of_what_matters(device, edges):
    torch.manual_seed(0)
    weight, x, gradients = (t.to(device) for t in (torch.randn(100, 300), correlated(2000, 100), correlated(4000, 300)))
    sums, panels, method = Accumulator({"": weight}), PanelSums(300, 4096, weight.device), EXL3(bits=4)
    sums.add(x)
    panels.add(gradients)
    fisher, sample = panels.damped(0.02, 0).half(), weight if len(edges) > 2 else None

    def loss(two_sided):
        parts = []
        for start, end in itertools.pairwise(edges):
            own = columns_of(fisher, start, end) if two_sided else None
            problem = Problem("it", weight[:, start:end], None, sums.statistics(""), 0, sample, own)
            parts += [solution.tensors for solution in method.solve([problem, problem])][:1]
        return (x @ (method.decode(method.join(parts), 100, 300) - weight) @ gradients.T).square().sum()

    assert loss(True) < (0.6 if sample is None else 0.85) * loss(False)


@pytest.mark.parametrize("seed", range(20))
def test_a_range_s_panels_are_part_of_the_whole(seed):
    torch.manual_seed(seed)
    size, widest = int(torch.randint(129, 1200, ())), 128 * int(torch.randint(1, 5, ()))
    count, width = panel_shape(size, widest)
    assert width <= widest
    assert (count - 1) * width < size <= count * width
    start = 128 * int(torch.randint(size // 128, ()))
    end = min(start + 128 * int(torch.randint(1, 8, ())), size)
    panels = torch.rand(count, width, width) + 1
    part = columns_of(panels, start, end)
    mask = torch.block_diag(*torch.ones_like(part))[: end - start, : end - start]
    assert torch.block_diag(*part)[: end - start, : end - start].equal(
        torch.block_diag(*panels)[start:end, start:end] * mask
    )


def test_one_token_s_panels_fit_float16():
    panels = PanelSums(768, 512, CPU)
    panels.add(torch.eye(768)[:1])
    assert torch.linalg.cholesky(panels.damped(0.2, 0.1).half().float()).isfinite().all()


def test_a_gap_that_16_bits_cannot_repair_is_left_out():
    original, noise = torch.randn(2, 3, 20, 64, generator=torch.Generator().manual_seed(0))
    original[:, 0, 7] = 20_000
    stream = original * (1 + noise / 10)
    assert residual_gap(original, stream).equal(original - stream)
    original, stream = original.bfloat16(), stream.bfloat16()
    expected = original.float() - stream.float()
    assert expected[:, 0, 7].all()
    expected[:, 0, 7] = 0
    assert residual_gap(original, stream).equal(expected)


def test_first_tokens_count_more_unless_they_are_huge():
    x = torch.ones(2 * 64, 8)
    x[64] = 1000
    weights = token_weights(x, 64).view(2, 64)
    assert weights[0].mean() == pytest.approx(1)
    assert weights[0, 0] > 8 * weights[0, -1] > weights[1, 0]
    assert token_weights(x * 0, 64).isfinite().all()


@pytest.mark.parametrize("two_sided", [False, True])
def test_exl3_s_sensitivity_predicts_its_loss(two_sided):
    torch.manual_seed(0)
    weight, x, gradients = torch.randn(200, 300) * torch.rand(300), correlated(8192, 200), correlated(8192, 300)
    sums, inputs, outputs = Accumulator({"": weight}), PanelSums(200, 4096, CPU), PanelSums(300, 4096, CPU)
    for each, rows in ((sums, x), (inputs, x), (outputs, gradients)):
        each.add(rows)
    method, fisher = EXL3(bits=4), outputs.damped(0.05, 0) if two_sided else None
    sensitivity = Sensitivity(method, weight, inputs.damped(0.025, 0), torch.Generator().manual_seed(0))
    sensitivity.add(sensitivity.project(x), gradients)
    (solution,) = method.solve([Problem("it", weight, None, sums.statistics(""), 0, None, fisher)])
    loss = (x @ (method.decode(solution.tensors, 200, 300) - weight) * gradients).sum(1).square().sum() / 2
    assert float(sensitivity.total(fisher)) * method.relative_error() == pytest.approx(float(loss), rel=0.3)


def test_sensitivity_is_the_loss_under_noise():
    torch.manual_seed(0)
    weight, x, gradients = torch.randn(128, 256) * torch.rand(256), torch.randn(512, 128), correlated(512, 256)
    sensitivity = Sensitivity(GPTQ(), weight, torch.eye(128)[None], torch.Generator().manual_seed(0))
    for rows in torch.arange(512).split(64):
        sensitivity.add(sensitivity.project(x[rows]), gradients[rows])
    noises = (torch.randn(128, 256) * weight.square().mean(0).sqrt() for _ in range(50))
    expected = sum((x @ noise * gradients).sum(1).square().sum() / 2 for noise in noises) / 50
    assert float(sensitivity.total(None)) == pytest.approx(float(expected), rel=0.1)


@pytest.mark.parametrize(("kind", "changes"), [("gptj", {}), ("gemma3_text", {"final_logit_softcapping": 1.0})])
def test_label_gradients_have_the_fisher_matrix_as_their_covariance(tmp_path, monkeypatch, kind, changes):
    source = Source(Checkpoint(save(build(kind, **changes), tmp_path)), CPU, torch.float32)
    source.load_outside_blocks()
    monkeypatch.setitem(_predictions.LOGITS_AT_ONCE, "cpu", 100 * 2048)
    (batch,) = start_batches(source, [token_ids(16, 128)], Shelf())
    hidden, direction = torch.randn(2, 96, generator=torch.Generator().manual_seed(0))
    batch.hidden = hidden.expand(16, 128, 96)
    before, after = (
        run_head(source, batch, batch.hidden + step * direction)[0, 0].double().log_softmax(0) for step in (0, 0.02)
    )
    found = [_predictions.label_gradient(source, batch, torch.Generator().manual_seed(seed)) for seed in range(12)]
    curvature = 2 * (before.exp() * (before - after)).sum() / 0.02**2
    assert float((torch.cat(found) @ direction).square().mean()) == pytest.approx(float(curvature), rel=0.2)


@pytest.mark.parametrize("method", [EXL3(bits=2.5), EXL3(codebook="3inst"), GPTQ(bits=3, group_size=32, sym=False)])
def test_stored_tensors_are_as_announced_and_can_be_rescaled(method):
    torch.manual_seed(0)
    sums = Accumulator({"": (weight := torch.randn(96, 40))})
    sums.add(torch.randn(200, 96))
    (solution,) = method.solve([Problem("it", weight, torch.ones(40), sums.statistics(""), 0)])
    forms = [
        {name: (t.shape, t.dtype) for name, t in own.items()}
        for own in (solution.tensors, method.headers(96, 40, True))
    ]
    assert forms[0] == forms[1]
    rows, columns = 1 + torch.rand(96) * method.scales_inputs, 1 + torch.rand(40)
    expected = method.decode(solution.tensors, 96, 40) * rows[:, None] * columns
    assert torch.allclose(method.decode(method.rescaled(solution.tensors, rows, columns), 96, 40), expected, rtol=2e-3)
