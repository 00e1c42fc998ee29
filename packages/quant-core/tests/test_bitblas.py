"""The `bitblas` backend: its layout and its choice anywhere, and its logits on a GPU."""

import copy
import dataclasses
import re

import pytest
import torch
from test_integer_loader import NAMES, ROOT, logit_error
from tiny_models import error

import quant_core
from quant_core import QuantError
from quant_core.cli import _operators
from quant_core.models._checkpoint import Checkpoint
from quant_core.runtime import _bitblas, _engines
from quant_core.runtime._integer_layer import IntegerLinear

bridge = pytest.importorskip("quant_bitblas_bridge")
needs_operators = pytest.mark.skipif(
    bool(bridge.unavailable_reason() or bridge.generator_problem()), reason="needs a GPU, BitBLAS and nvcc"
)
TWO_BITS, GPU = "v1-2bit-asym-g32", torch.device("cuda", 0)


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    bridge.set_cache_folder(tmp_path_factory.mktemp("operators"))
    yield
    bridge.set_cache_folder(None)


def integer_layers(model):
    return [module for module in model.modules() if isinstance(module, IntegerLinear)]


@pytest.mark.parametrize("name", NAMES)
def test_the_engine_holds_any_integer_weight_exactly(name):
    for layer in integer_layers(quant_core.load(ROOT / name, "cpu", "float32", "torch")):
        weight = layer.unpacked()
        engine, x = _bitblas.Bitblas(weight, None, False), torch.randn(2, 3, weight.in_features)
        before, after = weight.tensors(), copy.deepcopy(engine).weight().tensors()
        assert before.keys() == after.keys()
        assert all(after[key].dtype == tensor.dtype and after[key].equal(tensor) for key, tensor in before.items())
        assert error(engine.forward(x), weight.forward(x)) < 1e-5
        assert sum(tensor.nbytes for tensor in engine.tensors().values()) == _bitblas.memory_bytes(weight)


@pytest.mark.parametrize(
    ("backend", "machete_fits", "at_hand", "dtype", "expected"),
    [
        ("auto", True, True, torch.float16, "machete"),
        ("auto", False, True, torch.float16, "bitblas"),
        ("auto", False, True, None, "bitblas"),
        ("auto", False, True, torch.float32, "torch: .*needs the dtype float16"),
        ("auto", False, False, torch.float16, "torch: .*quant operators MODEL"),
        ("bitblas", True, False, torch.bfloat16, "bitblas"),
    ],
)
def test_auto_takes_only_an_operator_at_hand(monkeypatch, backend, machete_fits, at_hand, dtype, expected):
    weight = integer_layers(quant_core.load(ROOT / TWO_BITS, "cpu"))[0].outline
    monkeypatch.setattr(_engines, "machete_problem", lambda *_: None if machete_fits else "it is not installed")
    monkeypatch.setattr(bridge, "unavailable_reason", lambda _: None)
    monkeypatch.setattr(bridge, "generator_problem", lambda: None)
    monkeypatch.setattr(bridge, "is_at_hand", lambda *_: at_hand)
    choice, _ = _engines.choose(weight, backend, GPU, dtype)
    assert re.match(expected, f"{choice.backend}: {choice.reason}")
    if not at_hand:
        monkeypatch.setattr(bridge, "generator_problem", lambda: "generating needs nvcc")
        with pytest.raises(QuantError, match="not at hand, and generating needs nvcc"):
            _engines.choose(weight, "bitblas", GPU, dtype)


def test_what_it_cannot_run_is_named():
    with pytest.raises(QuantError, match="bitblas backend cannot run on cpu"):
        quant_core.load(ROOT / TWO_BITS, "cpu", backend="bitblas")
    weight = integer_layers(quant_core.load(ROOT / TWO_BITS, "cpu"))[0].unpacked()
    for change, reason in [
        ({"scales": weight.scales.float() * 1e-9}, "scales that torch.float16 can hold"),
        ({"groups": torch.zeros(weight.in_features, dtype=torch.int32)}, "groups of equal size"),
        ({"in_features": 120}, "multiple of 16"),
    ]:
        assert reason in _bitblas.misfit(dataclasses.replace(weight, **change), torch.float16)


@needs_operators
@pytest.mark.parametrize("name", [TWO_BITS, "v1-4bit-sym-g64", "v1-4bit-asym-descact-g32", "v1-dynamic"])
def test_fixtures_give_their_logits(name):
    model = quant_core.load(ROOT / name, GPU, "float16", "bitblas")
    assert {layer.backend for layer in integer_layers(model)} == {"bitblas"}
    assert logit_error(model, name) < 5e-3
    ids, graph = torch.arange(20, device=GPU)[None], torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False)
        torch.compiler.reset()
        assert error(compiled.logits, model(ids).logits) < 2e-3
        mlp, x = model.model.layers[0].mlp, torch.randn(1, 128, device=GPU).half()
        with torch.cuda.graph(graph):
            y = mlp(x)
        x.normal_()
        graph.replay()
        assert y.equal(mlp(x))


@needs_operators
def test_without_machete_a_two_bit_model_runs_on_operators_at_hand(monkeypatch):
    monkeypatch.setattr(_engines, "machete_problem", lambda *_: "it is not installed")
    before = quant_core.load(ROOT / TWO_BITS, GPU, "bfloat16")
    assert {layer.backend for layer in integer_layers(before)} == {"torch"}
    _operators.make(Checkpoint(ROOT / TWO_BITS), "bfloat16", "auto", [], tune=True, force=False)
    model = quant_core.load(ROOT / TWO_BITS, GPU, "bfloat16")
    assert {layer.backend for layer in integer_layers(model)} == {"bitblas"}
    assert logit_error(model, TWO_BITS) < 4e-2
    assert logit_error(model.to(torch.float32), TWO_BITS) < 4e-2
    assert logit_error(model.cpu(), TWO_BITS) < 4e-2


@pytest.mark.skipif(bool(bridge.generator_problem()), reason=str(bridge.generator_problem()))
def test_one_command_makes_a_model_s_operators_with_no_gpu(capsys):
    for outcome in ("made", "at hand"):
        _operators.make(Checkpoint(ROOT / "v1-8bit-sym-perchannel"), "auto", "auto", [80], tune=True, force=False)
        lines = [line for line in capsys.readouterr().out.splitlines() if "-uint8-" in line]
        assert sum(int(line.split()[1]) for line in lines) == 14
        assert all(line.rstrip().endswith(outcome) for line in lines)
    assert len(list(bridge.cache_folder().glob("*/*uint8*/sm_80-*"))) == len(lines)
    with pytest.raises(QuantError, match="no layers in an integer format"):
        _operators.make(Checkpoint(ROOT.parent / "llama-k4-mul1"), "auto", "auto", [80], tune=True, force=False)
