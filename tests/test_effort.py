"""Efforts, and rates that follow measured sensitivity."""

import json
import shutil
import signal
from unittest import mock

import pytest
import torch
from tiny_models import ARCHITECTURES, build, needs_gpu, save, token_ids
from workers import doings, finish, least_memory, posix, start

import quant_core
from quant_core import EXL3, GPTQ, RTN, QuantError
from quant_core.methods import _viterbi
from quant_core.pipeline import _analyse, _job, _journal, _solve, _tune

ROWS = token_ids(16, 64)


def quantize(source, out, method=None, **options):
    return quant_core.quantize(
        source, out, method, **{"calibration": ROWS, "device": "cpu", "progress": False} | options
    )


def kl(source, out):
    ids = token_ids(32, seed=1)
    original, found = (quant_core.load(x, "cpu", "float32")(ids).logits.log_softmax(-1) for x in (source, out))
    return (original.exp() * (original - found)).sum(-1).mean().item()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def weights(out):
    return (out / "model.safetensors").read_bytes()


def rates(report):
    return {module.name: module.bits for module in report.modules}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _narrow_search(monkeypatch):
    """In proportion for every effort, which makes these tests several times as quick."""
    search = _viterbi.search
    monkeypatch.setattr(_viterbi, "search", lambda *args, beam, **form: search(*args, **form, beam=16 if beam else 32))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """The second block's MLP hardly matters."""
    model = build(hidden_size=128, intermediate_size=256, head_dim=32, num_key_value_heads=4, num_hidden_layers=3)
    model.model.layers[1].mlp.down_proj.weight.mul_(0.02)
    return save(model, tmp_path_factory.mktemp("uneven"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save(build("qwen3_moe", num_hidden_layers=3), tmp_path_factory.mktemp("mixture"))


def test_more_effort_loses_less(uneven, tmp_path):
    for effort in ("fast", "default", "max"):
        quantize(uneven, tmp_path / effort, EXL3(3), effort=effort, head_bits=16, calibration=token_ids(64))
    fast, default, best = (kl(uneven, tmp_path / effort) for effort in ("fast", "default", "max"))
    assert best < 0.95 * default < fast < 1.4 * default


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_has_a_backward_pass(tmp_path, kind, device):
    source = save(build(kind).to(torch.bfloat16), tmp_path / "in")
    method = EXL3(5.5) if device == "cuda" else GPTQ(6.5, group_size=32)
    quantize(source, tmp_path / "out", method, effort="max", device=device, head_bits=16)
    assert kl(source, tmp_path / "out") < 0.05


@pytest.mark.parametrize("method", [EXL3(4), GPTQ(8)])
def test_tuning_repairs_wrong_scales_and_held_out_rows_refuse_harm(uneven, tmp_path, monkeypatch, method):
    solve, options = type(method).solve, {"effort": "max", "overrides": r"\.[12]\.|attn:skip", "head_bits": 16}

    def too_large(self, problems):
        for solution in solve(self, problems):
            solution.tensors["svh" if "svh" in solution.tensors else "scales"] *= 1.05
            yield solution

    monkeypatch.setattr(type(method), "solve", too_large)
    for name, pace in (("tuned", 0.004), ("wild", 10), ("still", 0)):
        monkeypatch.setattr(_tune, "_PACE", pace / method.relative_error() ** 0.5)
        assert {module.tuned for module in quantize(uneven, tmp_path / name, method, **options).modules} == {
            name == "tuned"
        }
    assert weights(tmp_path / "wild") == weights(tmp_path / "still")
    assert kl(uneven, tmp_path / "tuned") < 0.8 * kl(uneven, tmp_path / "still")


def test_one_row_is_too_few_to_tune(uneven, tmp_path):
    report = quantize(uneven, tmp_path / "out", GPTQ(), effort="max", calibration=ROWS[:1])
    assert not any(module.tuned for module in report.modules)


@pytest.mark.parametrize("method", [EXL3, GPTQ])
def test_bits_go_where_they_matter(uneven, tmp_path, method):
    quantize(uneven, tmp_path / "even", method(3), head_bits=16)
    found = rates(quantize(uneven, tmp_path / "out", method(), size=size_of(tmp_path / "even") + 6000, head_bits=16))
    assert found["model.layers.1.mlp.up_proj"] == min(found.values()) < 3
    for name, bits in found.items():
        assert bits == found[name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_", "gate_")]
    assert kl(uneven, tmp_path / "out") < 0.9 * kl(uneven, tmp_path / "even")


@pytest.mark.parametrize("method", [GPTQ(), RTN(sym=False)])
@pytest.mark.parametrize("size", [680_000, "777kB", "0.5 MiB"])
def test_the_size_is_met_from_below(uneven, tmp_path, monkeypatch, method, size):
    monkeypatch.setattr("quant_core.pipeline._shards.SHARD_BYTES", 200_000)
    limit = quantize(uneven, tmp_path / "out", method, size=size).request["size"]
    assert 0.98 * limit <= size_of(tmp_path / "out") <= limit


def test_sizes_out_of_reach(uneven, tmp_path):
    with pytest.raises(QuantError, match=r"the size is 100 kB, and this model takes \d+ kB at the lowest rate"):
        quantize(uneven, tmp_path / "out", size="100kB")
    assert not list(tmp_path.iterdir())
    report = quantize(uneven, tmp_path / "out", GPTQ(), size="1GB")
    assert set(rates(report).values()) == {8}
    assert any("well under" in note for note in report.notes)


def test_a_mean_rate_keeps_experts_together_and_overrides_apart(mixture, tmp_path):
    report = quantize(mixture, tmp_path / "out", EXL3(2.5), whole_bits=True, overrides=["k_proj:bits=6"], effort="fast")
    own = [module for module in report.modules if "layers" in module.name and "k_proj" not in module.name]
    assert 2.45 < sum(m.bits * m.weights for m in own) / sum(m.weights for m in own) <= 2.5
    assert all(module.bits % 1 == 0 for module in own)
    assert len({(m.name.split(".")[2], m.bits) for m in own if "experts" in m.name}) == 3
    assert {bits for name, bits in rates(report).items() if "k_proj" in name} == {6}


def test_integer_rates_from_4_up_stay_with_what_vllm_loads(uneven, tmp_path):
    assert set(rates(quantize(uneven, tmp_path / "out", GPTQ(4.6))).values()) == {4, 8}


def test_an_allocation_is_saved_edited_and_reused(mixture, tmp_path, monkeypatch):
    first = quantize(mixture, tmp_path / "first", GPTQ(3.4))
    monkeypatch.delattr(_analyse.Analyser, "analyse")
    quantize(mixture, tmp_path / "again", GPTQ(3.4), allocation=tmp_path / "first")
    assert weights(tmp_path / "again") == weights(tmp_path / "first")
    saved = json.loads((tmp_path / "first/quant_allocation.json").read_text())
    assert len(saved["bits"]) == 3 * 5
    saved["bits"] |= {"model.layers.1.mlp.experts": 8, "model.layers.1.mlp.experts.2.up_proj": 2}
    expected = {name: 8 if "1.mlp" in name else bits for name, bits in rates(first).items()}
    expected["model.layers.1.mlp.experts.2.up_proj"] = 2
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "edited.json").write_bytes(json.dumps(saved, indent=1).replace("\n", "\r\n").encode(encoding))
        assert rates(quantize(mixture, tmp_path / "out", RTN(), allocation=tmp_path / "edited.json")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[4]", 'must give "bits"'),
        ('{"version": 2, "bits": {}}', "has version 2"),
        ('{"bits": {"a": 3, "a": 4}}', "a is there twice"),
        ('{"bits": {"a": NaN}}', "must be a number"),
        ('{"bits": {"model.layers.9.mlp.up_proj": 4}}', "names model.layers.9.mlp.up_proj"),
        ('{"bits": {"model.layers.0.mlp.up_proj": 4.5}}', "up_proj: one module cannot have 4.5 bits"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_allocations_are_named(uneven, tmp_path, content, message):
    (tmp_path / "rates.json").write_text(content)
    with pytest.raises(QuantError, match=message):
        quantize(uneven, tmp_path / "out", allocation=tmp_path / "rates.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "most"}, "use one of fast, default, max"),
        ({"effort": "max", "method": RTN()}, "takes no calibration"),
        ({"size": "1GB", "allocation": {"a": 3}}, "one or the other"),
        ({"size": "large"}, "such as 8GB"),
        ({"allocation": "nowhere.json"}, "no such file"),
    ],
)
def test_bad_settings_are_named(uneven, tmp_path, options, message):
    with pytest.raises(QuantError, match=message):
        quantize(uneven, tmp_path / "out", **options)


def test_a_report_without_the_effort_was_made_at_the_default(uneven, tmp_path):
    quantize(uneven, tmp_path / "out", GPTQ())
    content = json.loads((path := tmp_path / "out/quant_report.json").read_text())
    content["request"] = {name: value for name, value in content["request"].items() if name not in _job.LATER_SETTINGS}
    content["modules"] = [{name: value for name, value in own.items() if name != "tuned"} for own in content["modules"]]
    path.write_text(json.dumps(content))
    assert quantize(uneven, tmp_path / "out", GPTQ()).seconds == content["seconds"]
    with pytest.raises(QuantError, match="made with other effort"):
        quantize(uneven, tmp_path / "out", GPTQ(), effort="max")


def test_inference_mode_changes_nothing(uneven, tmp_path):
    quantize(uneven, tmp_path / "plain", GPTQ(3.5), effort="max")
    with torch.inference_mode():
        quantize(uneven, tmp_path / "out", GPTQ(3.5), effort="max", calibration=ROWS.clone())
    assert weights(tmp_path / "out") == weights(tmp_path / "plain")


def test_without_a_backward_pass_rates_are_guessed(uneven, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.autograd, "grad", mock.Mock(side_effect=RuntimeError("no derivative")))
    guessed = rates(quantize(uneven, tmp_path / "rtn", RTN(3.5)))
    assert rates(quantize(uneven, tmp_path / "out", GPTQ(3.5))) == guessed
    assert "chosen without measuring" in caplog.text
    with pytest.raises(QuantError, match=r"no backward pass \(no derivative\), which the effort max needs"):
        quantize(uneven, tmp_path / "max", GPTQ(), effort="max")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2"])
def test_the_passes_run_in_a_gpu_s_dtypes(tmp_path, monkeypatch, kind, dtype):
    monkeypatch.setattr(_job, "natural_dtype", lambda *_: dtype)
    source = save(build(kind), tmp_path / "in")
    quantize(source, tmp_path / "out", GPTQ(6.5, group_size=32), effort="max")
    assert kl(source, tmp_path / "out") < 0.05


def stop_after(patch, owner, name, count):
    original, calls = getattr(owner, name), []

    def call(*args):
        calls.append(args[1])
        if len(calls) == count:
            signal.raise_signal(signal.SIGTERM)
        return original(*args)

    patch.setattr(owner, name, call)
    return calls


def test_each_pass_resumes_to_the_same_bytes_in_the_least_memory(mixture, tmp_path, monkeypatch):
    options, make = (
        {"method": EXL3(3.8), "effort": "max", "overrides": "self_attn.[qk]:skip", "head_bits": 16},
        _job.make_budget,
    )
    quantize(mixture, tmp_path / "whole", **options)
    monkeypatch.setattr(_job, "make_budget", lambda *args: least_memory(make(*args)))
    analysed = stop_after(monkeypatch, _analyse.Analyser, "_block", 1)
    solved = stop_after(monkeypatch, _solve.Solver, "_solve_block", 2)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            quantize(mixture, tmp_path / "out", **options)
    assert (analysed, solved) == ([2, 1, 0], [0, 1])
    with pytest.raises(QuantError, match="effort"):
        quantize(mixture, tmp_path / "out", **options | {"effort": "default"})
    shutil.copytree(tmp_path / ".out.quant-work", tmp_path / ".damaged.quant-work")
    for path in (tmp_path / ".damaged.quant-work/state").rglob("*"):
        if path.is_file() and path.stat().st_size > 100_000:
            path.write_bytes(b"torn")
    for name in ("out", "damaged"):
        quantize(mixture, tmp_path / name, **options)
        assert weights(tmp_path / name) == weights(tmp_path / "whole")
    assert analysed[:4] == [2, 1, 0, 2]


def test_a_run_that_began_without_measuring_keeps_its_rates(uneven, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("quant_core.pipeline._quantize._analyse", lambda *_: None)
        expected = rates(quantize(uneven, tmp_path / "whole", GPTQ(3.4)))
        commit = _journal.Journal._commit
        patch.setattr(_journal.Journal, "_commit", lambda own: own._state.pop("allocation", 0) or commit(own))
        stop_after(patch, _solve.Solver, "_solve_block", 1)
        with pytest.raises(KeyboardInterrupt):
            quantize(uneven, tmp_path / "out", GPTQ(3.4))
    assert rates(quantize(uneven, tmp_path / "out", GPTQ(3.4))) == expected
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@posix
def test_two_ranks_analyse_and_tune_together(tmp_path):
    source = save(build("qwen3_moe", hidden_size=160), tmp_path / "in")
    options = {
        "method": EXL3(4.1),
        "overrides": r"\.1\.self_attn:skip",
        "effort": "max",
        "calibration": token_ids(17).tolist(),
        "device": "cpu",
        "head_bits": 16,
    }
    ranks = [start(tmp_path, source, options, rank=(rank, tmp_path / "meeting")) for rank in range(2)]
    assert list(map(finish, ranks)) == [0, 0], doings(tmp_path)[-3:]
    quantize(source, tmp_path / "alone", **options)
    assert kl(source, tmp_path / "out") == pytest.approx(kl(source, tmp_path / "alone"), rel=0.3)
