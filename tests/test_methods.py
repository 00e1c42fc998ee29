"""Whole runs of AWQ, QQQ and ParoQuant, and EoRA on every method."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from test_integer_runs import median_error, run
from test_resume import watched
from tiny_models import ARCHITECTURES, build, edit_tensors, error, needs_gpu, save, token_ids

import quant_core
from quant_core import AWQ, EXL3, GPTQ, QQQ, RTN, ParoQuant, QuantError
from quant_core.pipeline import _fold

PARO = ParoQuant(steps=3)
NEW = [AWQ(), QQQ(), PARO]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
# How many linears of the first block get scaled inputs. GELU passes no factor on, nor does GPT-OSS's activation; a
# router is left as it is, and so are values that later blocks share.
FOLDED = {"qwen3_moe": 7, "mixtral": 7, "phi3": 4, "gpt2": 3, "gpt_neox": 3, "gpt_oss": 4, "gemma4_text": 5, "gptj": 5}


def names(value):
    return getattr(value, "name", None)


def with_outliers(kind="llama", **changes):
    """Norms whose channels differ in size, as trained ones do."""
    model = build(kind, **changes)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight") and ".0." in name:
            parameter.add_(torch.rand_like(parameter).pow(12) * 6)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_folding_keeps_what_the_model_computes(tmp_path, monkeypatch, kind, device):
    """With any factors, and with weights that are all but exact, so that a wrong fold cannot hide behind rounding."""

    def factors(self, weight, inputs, ties):
        return (1.5 + ties.sin()).to(inputs)

    monkeypatch.setattr(GPTQ, "folds", True)
    monkeypatch.setattr(GPTQ, "input_factors", factors)
    model = with_outliers(kind).bfloat16()
    report = run(
        model, tmp_path, GPTQ(8, group_size=32, drift=0, search=False), device=device, calibration=token_ids(4)
    )
    assert sum(
        bool(module.folded_into) for module in report.modules if re.search(r"\d+", module.name)[0] == "0"
    ) == FOLDED.get(kind, 7)
    assert median_error(quant_core.load(tmp_path / "out", "cpu"), model.float()) < 0.06
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    changed = {key for key in before if key in after and not torch.equal(before[key], after[key])}
    assert any("norm" in key or "ln_" in key for key in changed)
    assert all(before[key].ndim == 1 for key in changed)


def test_a_fold_that_moves_the_output_is_undone(tmp_path, monkeypatch, caplog):
    absorbed = _fold._absorbed
    monkeypatch.setattr(_fold, "_absorbed", lambda *arguments: (absorbed(*arguments)[0], 3 * arguments[-1]))
    model = build(num_hidden_layers=1)
    assert not any(module.folded_into for module in run(model, tmp_path, AWQ()).modules)
    assert "Block 0 is quantized without scaled inputs" in caplog.text
    assert median_error(quant_core.load(tmp_path / "out", "cpu"), model) < 0.2


def test_a_skipped_linear_and_the_norm_before_it_stay_as_they_are(tmp_path):
    report = run(with_outliers(num_hidden_layers=1), tmp_path, AWQ(), overrides=["v_proj:skip"])
    assert {module.name.split(".")[3] for module in report.modules if module.folded_into} == {"mlp"}
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert all(torch.equal(before[key], after[key]) for key in before if "v_proj" in key or "input_layernorm" in key)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [*NEW, AWQ(feedback=False, drift=0)], ids=names)
def test_each_beats_rounding_and_exports_to_floats(tmp_path, method, device):
    model, errors = with_outliers("qwen2", hidden_size=128, intermediate_size=256, head_dim=32), []
    for own in (RTN(sym=method.name == "qqq"), method):
        run(model, tmp_path / own.name, own, device=device, head_bits=4)
        errors.append(median_error(quantized := quant_core.load(tmp_path / own.name / "out", device), model))
    assert errors[1] < (0.85 if method.drift else 0.95) * errors[0]
    quant_core.export(tmp_path / method.name / "out", tmp_path / "float", "float", dtype="float32")
    assert median_error(quantized, quant_core.load(tmp_path / "float", "cpu")) < (0.08 if method == QQQ() else 2e-3)
    if method.name != "awq":
        with pytest.raises(QuantError, match="use the format float"):
            quant_core.export(tmp_path / method.name / "out", tmp_path / "gptq", "gptq")


@pytest.mark.parametrize("method", NEW, ids=names)
def test_experts_of_awkward_sizes_with_tuning_and_an_adapter(tmp_path, method):
    model = build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=44)
    report = run(model, tmp_path, method, effort="max", eora_rank=48, overrides=["o_proj:skip"])
    assert len(report.modules) == 12
    assert all(module.repaired > 0.999 for module in report.modules if "experts" in module.name)
    plain, adapted = (quant_core.load(tmp_path / "out", "cpu", adapter=own) for own in (None, tmp_path / "out/eora"))
    assert median_error(adapted, model) < 0.6 * median_error(plain, model) < 0.15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("method", [*NEW, EXL3(), GPTQ(3), RTN()], ids=names)
def test_a_resumed_run_gives_the_same_bytes(tmp_path, monkeypatch, method, rank, device):
    source = save(with_outliers(hidden_size=32, intermediate_size=64, head_dim=8).bfloat16(), tmp_path / "in")
    options = {"eora_rank": rank, "device": device, "head_bits": 16, "progress": False}
    options["overrides"] = ["self_attn|gate|up:skip"] * (method == EXL3())
    quant_core.quantize(source, tmp_path / "whole", method, token_ids(4), **options)
    with pytest.MonkeyPatch.context() as patch:
        watched(patch, stop_in=0)
        with pytest.raises(KeyboardInterrupt):
            quant_core.quantize(source, tmp_path / "out", method, token_ids(4), **options)
    with pytest.raises(QuantError, match="eora_rank"):
        quant_core.quantize(source, tmp_path / "out", method, token_ids(4), **options | {"eora_rank": 5})
    blocks = watched(monkeypatch)
    quant_core.quantize(source, tmp_path / "out", method, token_ids(4), **options)
    whole, resumed = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*") if "report" not in path.name}
        for name in ("whole", "out")
    )
    assert (blocks, resumed) == ([1], whole)
    assert ("adapter_model.safetensors" in whole) == bool(rank)


def test_an_adapter_repairs_error_counts_towards_the_size_and_is_exported(tmp_path):
    model, out = build(), tmp_path / "out"
    run(model, tmp_path / "without", GPTQ(3))
    run(model, tmp_path, GPTQ(3), eora_rank=24)
    adapted = quant_core.load(out, "cpu", adapter=out / "eora")
    assert median_error(adapted, model) < 0.8 * median_error(quant_core.load(tmp_path / "without/out", "cpu"), model)
    assert json.loads((out / "eora/adapter_config.json").read_text())["r"] == 24
    quant_core.export(out, tmp_path / "v2", "gptq_v2")
    assert median_error(quant_core.load(tmp_path / "v2", "cpu", adapter=tmp_path / "v2/eora"), adapted) < 1e-5

    run(model, tmp_path / "sized", RTN(), eora_rank=24, size=460_000)
    assert 440_000 < sum(path.stat().st_size for path in (tmp_path / "sized/out").rglob("*.*")) <= 460_000
    (out / "eora/adapter_model.safetensors").unlink()
    with pytest.raises(QuantError, match=r"adapter_model\.safetensors"):
        run(model, tmp_path, GPTQ(3), eora_rank=24)


@pytest.mark.parametrize("method", NEW, ids=names)
def test_dead_channels_and_zero_weights(tmp_path, method):
    def damage(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:40] = 0
        tensors["model.layers.0.mlp.up_proj.weight"].zero_()

    edit_tensors(source := save(build(num_hidden_layers=1), tmp_path / "in"), damage)
    quant_core.quantize(source, tmp_path / "out", method, token_ids(4), device="cpu", eora_rank=2, progress=False)
    found = quant_core.load(tmp_path / "out", "cpu", adapter=tmp_path / "out/eora")(token_ids(2)).logits
    assert error(found, quant_core.load(source, "cpu")(token_ids(2)).logits) < 0.2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda _: AWQ(3), "awq has only 4"),
        (lambda _: QQQ(group_size=64), "use one of 128, -1"),
        (lambda _: ParoQuant(steps=-1), "steps is -1"),
        (lambda folder: run(build(), folder, QQQ(), size="1MB"), "one rate"),
        (lambda folder: run(build(), folder, PARO, head_bits=8), "head bits: bits is 8"),
        (lambda folder: run(build(), folder, RTN(), eora_rank=-1), "EoRA rank is -1"),
    ],
)
def test_mistakes(tmp_path, attempt, message):
    with pytest.raises(QuantError, match=message):
        attempt(tmp_path)
