import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import build, save

from quant_core import EXL3, QuantError
from quant_core.cli._main import quantize_command
from quant_core.models._checkpoint import Checkpoint
from quant_core.models._source import Source
from quant_core.pipeline._plan import make_plan, parse_override


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    sources = {}

    def planned(kind="llama", method=None, head_bits=None, overrides=(), **changes):
        if kind not in sources:
            folder = save(build(kind, num_hidden_layers=6, **changes), tmp_path_factory.mktemp(kind))
            sources[kind] = Source(Checkpoint(folder), torch.device("cpu"), torch.float32)
        method = method or EXL3()
        return make_plan(sources[kind], method, head_bits, [parse_override(text, method) for text in overrides])

    return planned


def rates(plan):
    return {linear.name: method.bits for linear, method in plan.methods.items()}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.floats(1, 8), st.sampled_from(["mul1", "mcg"]))
def test_any_mean_rate_is_met_from_below(plan, bits, codebook):
    methods = plan(method=EXL3(bits, codebook=codebook), head_bits=16).methods
    mean = sum(linear.weights * method.bits for linear, method in methods.items()) / sum(
        linear.weights for linear in methods
    )
    assert bits - 0.07 < mean <= bits + 1e-6
    assert all(method.bits in method.rates() for method in methods.values())


def test_linears_that_run_together_share_a_rate_and_attention_goes_first(plan):
    found = rates(plan(method=EXL3(4.25)))
    assert {found[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv"} == {5}
    assert found["model.layers.2.self_attn.q_proj"] == 4 or found["model.layers.2.mlp.up_proj"] == 4
    assert all(
        found[f"model.layers.{i}.mlp.up_proj"] == found[f"model.layers.{i}.mlp.gate_proj"] == 4 for i in range(6)
    )
    experts = {bits for name, bits in rates(plan("mixtral", EXL3(4.6))).items() if ".0.mlp.experts" in name}
    assert len(experts) == 1


def test_heads(plan):
    assert rates(plan())["lm_head"] == 6
    assert plan(head_bits=16).kept["lm_head"] == "head bits are 16"
    assert plan("qwen3").kept["lm_head"] == "tied to the embedding"
    assert rates(plan("qwen3", head_bits=5))["lm_head"] == 5


def test_the_last_override_wins(plan):
    result = plan(
        overrides=["mlp:bits=3", r"(?:\.0\.).*down:bits=2.5, out_scales=never", "o_proj:skip", r"\.5\.:bits=8"]
    )
    found = rates(result)
    assert [found[f"model.layers.{i}.mlp.down_proj"] for i in (0, 1, 5)] == [2.5, 3, 8]
    assert result.kept["model.layers.0.self_attn.o_proj"] == "skipped by an override"
    assert found["model.layers.5.self_attn.o_proj"] == 8


def test_routers_norms_and_tiny_projections_are_recorded(plan):
    kept = plan(
        "qwen2_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32
    ).kept
    assert kept["model.layers.0.mlp.gate"] == "router"
    assert kept["model.layers.0.mlp.shared_expert_gate"] == "tiny projection"
    assert kept["model.layers.0.input_layernorm"] == "not a linear layer"


def test_overrides_match_either_spelling_of_a_name(plan):
    assert rates(plan("mixtral", overrides=["block_sparse_moe.*w2:bits=6"]))["model.layers.0.mlp.experts.2.w2"] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": ["dwon_proj:skip"]}, "matches no module.*names look like model.layers.0"),
        ({"overrides": ["layernorm:bits=4"]}, "is left alone: not a linear layer"),
        ({"overrides": ["down_proj"]}, "write it as"),
        ({"overrides": ["(:skip"]}, "not a regular expression"),
        ({"overrides": ["mlp:size=4"]}, "no setting 'size'"),
        ({"overrides": ["mlp:bits=4.5"]}, "cannot have 4.5 bits"),
        ({"overrides": [".:skip"]}, "no module is left"),
        ({"head_bits": 12}, "head bits: bits is 12"),
        ({"kind": "mixtral", "overrides": ["w2:skip"]}, "skip a layer's experts together"),
    ],
)
def test_bad_plans_are_named(plan, options, message):
    with pytest.raises(QuantError, match=message):
        plan(**options)


def test_a_dry_run_counts_the_adapter_apart_from_the_weights(tmp_path, capsys):
    source, lines = str(save(build(num_hidden_layers=1), tmp_path / "in")), []
    for rank in (0, 8):
        quantize_command(source, tmp_path / "out", "awq", eora_rank=rank, device="cpu", dry_run=True)
        lines += [line.split("; ") for line in capsys.readouterr().out.splitlines() if line.startswith("output size")]
    assert lines[1][1:] == [lines[0][1], "20.8 kB of the size are the EoRA adapter"]
