"""Whole models at run time: shared launches, routed experts, and token-by-token decoding."""

import copy
import functools
import gc
import itertools
import weakref

import pytest
import safetensors.torch
import tiny_models
import torch
from packed_models import PATHS, lone_calls, packed_folder
from tiny_models import error, needs_gpu, token_ids
from transformers import AutoModelForCausalLM

import quant_core
from quant_core.models import _internals
from quant_core.models._stepping import fewer_kernels
from quant_core.runtime import _decoding, _routed
from quant_core.runtime._decoding import Decoder
from quant_core.runtime._packed import PackedLinear


@pytest.fixture
def folder_of(tmp_path_factory):
    return functools.partial(packed_folder, tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def _stacked_everywhere(monkeypatch):
    monkeypatch.setattr(_routed, "STACKED_ON", {"cpu", "cuda"})
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("device", "method"), PATHS)
@pytest.mark.parametrize(
    ("kind", "alone"), [("qwen2", {"o_proj", "down_proj"}), ("mixtral", {"o_proj"}), ("gpt_oss", {"o_proj"})]
)
def test_shared_launches_give_the_reference_s_logits(folder_of, device, method, kind, alone):
    folder = folder_of(kind, method)
    model, reference = (quant_core.load(folder, device, "float16", backend) for backend in ("auto", "torch"))
    for ids in (token_ids(1, 1), token_ids(1, 5), token_ids(3, 40)):
        logits, seen = lone_calls(model, ids)
        assert seen == alone
        # Rounding may send a token to another expert.
        misses = (logits - reference(ids.to(device)).logits).float().norm(dim=-1) / logits.float().norm(dim=-1)
        assert misses.median() < 1e-2


@pytest.mark.parametrize(("device", "method"), PATHS)
@pytest.mark.parametrize("tokens", [1, 7, 30, 300, 900])
def test_routed_experts_match_the_loop(folder_of, device, method, tokens):
    experts = quant_core.load(folder_of("gpt_oss", method), device, "float16").model.layers[0].mlp.experts
    torch.manual_seed(tokens)
    x, weights = torch.randn(tokens, 128, device=device).half(), torch.rand(tokens, 2, device=device).half()
    choices = torch.randint(4, (tokens, 2), device=device).index_fill(1, torch.tensor(0, device=device), 1)  # 3 is none
    assert error(experts(x, choices, weights), _routed.SplitExperts.forward(experts, x, choices, weights)) < 3e-3


@pytest.mark.parametrize("seed", range(20))
def test_every_slot_gets_its_own_place_in_a_group_of_its_expert(seed):
    torch.manual_seed(seed)
    experts, rows, slots = (int(torch.randint(1, most, ())) for most in (12, 20, 200))
    choices = (torch.rand(slots) ** (seed % 4) * (experts + 0.5)).long()
    groups, places = _routed.grouped_slots(choices, experts, rows)
    assert len(places.unique()) == slots
    assert groups[places // rows].equal(choices)


@pytest.mark.parametrize(("device", "method"), PATHS)
def test_teams_survive_saving_copying_moving_and_new_weights(folder_of, tmp_path, device, method):
    model, ids = quant_core.load(folder_of("mixtral", method), device, "float16"), token_ids(1, 6)
    expected = lone_calls(model, ids)[0]
    model.save_pretrained(tmp_path)
    for other in (quant_core.load(tmp_path, device, "float16"), copy.deepcopy(model), model.cpu().to(device)):
        logits, seen = lone_calls(other, ids)
        assert logits.equal(expected)
        assert seen == {"o_proj"}
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for part, assign in itertools.product(("k_proj", "experts.1."), (False, True)):
        changed = {
            name: -t if part in name and name.endswith(("svh", "scales")) else t.clone() for name, t in original.items()
        }
        model.load_state_dict(changed, assign=assign)
        assert error(lone_calls(model, ids)[0], expected) > 0.02
        model.load_state_dict(copy.deepcopy(original), assign=assign)
        assert error(lone_calls(model, ids)[0], expected) < 5e-3


def test_hooks_wrappers_and_direct_calls_still_count(folder_of):
    model, ids = quant_core.load(folder_of("mixtral", "exl3"), "cpu", "float16"), token_ids(1, 6)
    expected, block = model(ids).logits, model.model.layers[0]
    for layer in (block.self_attn.v_proj, block.mlp.experts[1].w1):
        with layer.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)):
            assert error(model(ids).logits, expected) > 0.02
    assert model(ids).logits.equal(expected)
    block.mlp.experts[1].w2 = torch.nn.Sequential(block.mlp.experts[1].w2, torch.nn.ReLU())
    assert error(model(ids).logits, expected) > 0.02
    x = torch.randn(2, 128).half()
    block.self_attn.q_proj(x)
    assert not block.self_attn.k_proj(x.zero_()).any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["buffer", "expert", "forward"])
def test_a_changed_expert_counts(folder_of, change, compiled):
    experts = quant_core.load(folder_of("mixtral", "exl3"), "cpu", "float16").model.layers[0].mlp.experts
    inputs = torch.randn(2, 128).half(), torch.tensor([[1, 0], [2, 1]]), torch.ones(2, 2).half()
    before, layer = _routed.SplitExperts.forward(experts, *inputs), experts[1].w2
    if change == "buffer":
        layer.svh = -layer.svh
    elif change == "expert":
        experts[1] = experts[2]
    else:
        layer.forward = lambda x: x.new_zeros(len(x), 128)
    if compiled and change == "buffer":
        layer.to("cpu")
    torch.compiler.reset()
    found = (torch.compile(experts, backend="eager") if compiled else experts)(*inputs)
    assert error(found, before) > 0.1
    assert error(found, _routed.SplitExperts.forward(experts, *inputs)) < 3e-3


def test_a_hook_that_changes_its_input_in_place_counts(folder_of):
    folder, ids, found = folder_of("qwen2", "exl3"), token_ids(1, 6), []
    for backend in ("auto", "torch"):
        model = quant_core.load(folder, "cpu", "float16", backend)
        model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
        found.append(model(ids).logits)
    assert error(*found) < 1e-2


def test_layers_are_freed_at_once(folder_of):
    model, ids = quant_core.load(folder_of("mixtral", "exl3"), "cpu", "float16"), token_ids(1, 6)
    expected, attention = model(ids).logits, model.model.layers[0].self_attn
    gc.collect()
    gc.disable()
    try:
        replaced, attention.k_proj = weakref.ref(attention.k_proj), copy.copy(attention.k_proj)
        assert replaced() is None
        assert error(copy.deepcopy(model)(ids).logits, expected) < 5e-3
        layers = [weakref.ref(module) for module in model.modules() if isinstance(module, PackedLinear)]
        del model, attention
        assert not any(layer() for layer in layers)
    finally:
        gc.enable()


def test_safetensors_saves_stacked_experts(folder_of, tmp_path):
    model = quant_core.load(folder_of("mixtral", "exl3"), "cpu", "float16")
    safetensors.torch.save_model(model, tmp_path / "all")
    saved = safetensors.torch.load_file(tmp_path / "all")
    assert all(saved[name].equal(tensor) for name, tensor in model.state_dict().items() if "experts" in name)


def test_compiled_activation_checkpointing(folder_of):
    model, x = quant_core.load(folder_of("qwen2", "exl3"), "cpu", "float32"), torch.randn(3, 128, requires_grad=True)
    mlp = model.model.layers[0].mlp
    torch.compiler.reset()
    with torch.enable_grad():
        run = torch.compile(
            lambda x: torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False),
            backend="aot_eager",
            fullgraph=True,
        )
        assert error(*(torch.autograd.grad(way(x).sum(), x)[0] for way in (run, mlp))) < 1e-4


def test_unlike_experts_fall_back_on_the_loop(folder_of):
    folder, ids = folder_of("mixtral", "exl3", r"experts\.1\.:bits=3"), token_ids(1, 6)
    logits, seen = lone_calls(quant_core.load(folder, "cpu", "float16"), ids)
    assert len(seen) == 4
    assert error(logits, quant_core.load(folder, "cpu", "float16", "torch")(ids).logits) < 1e-2


@pytest.mark.parametrize(("device", "method"), PATHS)
def test_a_mixture_compiles_into_one_graph(folder_of, device, method):
    model = quant_core.load(folder_of("mixtral", method), device, "float16")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    ids = token_ids(1, 12).to(device)
    assert error(compiled(ids, use_cache=False).logits, model(ids).logits) < 1e-2


@pytest.mark.parametrize("outer", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_device_map(folder_of, tmp_path, outer):
    pytest.importorskip("accelerate")
    folder, ids = folder_of("mixtral", "exl3"), token_ids(1, 6).to(outer)
    expected = quant_core.load(folder, outer, "float16")(ids).logits
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], outer)
    for place in {outer, "cpu"}:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float16, device_map=places | {"model.layers.1": place}
        )
        assert error(model(ids).logits, expected) < 1e-2


@pytest.mark.parametrize("outer", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_accelerate_places_an_integer_model(folder_of, outer):
    accelerate = pytest.importorskip("accelerate")
    model, ids = quant_core.load(folder_of("qwen2", "rtn"), "cpu", "float16"), token_ids(1, 6)
    expected = model(ids).logits
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], outer)
    accelerate.dispatch_model(model, places | {"model.layers.1": "cpu"}, main_device="cpu", force_hooks=True)
    assert error(model(ids).logits.cpu(), expected) < 1e-2


@needs_gpu
@pytest.mark.parametrize("method", ["exl3", "rtn"])
def test_transformers_compiles_its_own_step(folder_of, method):
    model, ids = quant_core.load(folder_of("qwen2", method), "cuda", "float16"), token_ids(1, 6).cuda()
    torch.compiler.reset()
    found = model.generate(
        ids, max_new_tokens=5, cache_implementation="static", output_logits=True, return_dict_in_generate=True
    )
    assert error(torch.stack(found.logits, 1), model(found.sequences).logits[:, 5:-1].float()) < 1e-2


@pytest.mark.parametrize("kind", tiny_models.ARCHITECTURES)
def test_a_fixed_cache_and_fewer_kernels_keep_the_logits(kind):
    model, ids, position = tiny_models.build(kind), token_ids(1, 12), torch.tensor(7)
    for name, parameter in model.named_parameters():
        parameter.add_(torch.rand_like(parameter) * ("norm" in name))
    if not _internals.can_fix_cache(model):
        pytest.skip("transformers gives it no static cache")
    expected, cache = model(ids).logits, _internals.fixed_cache(model(ids[:, :7]).past_key_values, 12, position)
    with fewer_kernels(model):
        for index in range(7, 12):
            assert (
                error(
                    model(ids[:, index, None], **{_internals.cache_argument(model): cache}).logits[:, 0],
                    expected[:, index],
                )
                < 1e-4
            )
            position += 1
            cache = _internals.fixed_cache(cache, 12, position)
    assert model(ids).logits.equal(expected)


def greedy(ids, logits):
    return logits.argmax(-1), ids.new_zeros(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", tiny_models.ARCHITECTURES)
def test_the_decoder_writes_what_transformers_does(kind, device, monkeypatch):
    monkeypatch.setattr(_decoding, "_HEADROOM", 3)
    model, ids = tiny_models.build(kind, eos_token_id=None).to(device), token_ids(1, 6).to(device)
    expected = model.generate(ids, max_new_tokens=9, do_sample=False)[0, 6:].tolist()
    decoder = Decoder(model, 15)
    assert list(decoder.tokens(ids, greedy)) == expected
    assert (
        decoder.has_graph
        or device == "cpu"
        or kind not in ("llama", "qwen2", "qwen3_moe", "gemma3_text", "gpt2", "gpt_oss")
    )
    stopping = decoder.tokens(ids, lambda seen, logits: (logits.argmax(-1), seen.new_full((1,), seen.shape[1] == 9)))
    assert list(stopping) == expected[:4]


@needs_gpu
@pytest.mark.parametrize("method", ["exl3", "rtn"])
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_graph_and_eager_steps_agree(folder_of, kind, method):
    model, ids = quant_core.load(folder_of(kind, method), "cuda", "float16"), token_ids(1, 40).cuda()
    decoders = Decoder(model, 40), Decoder(model, 40, graphs=False)
    assert torch.equal(*(decoder.prefill(ids[:, :20]) for decoder in decoders))
    errors = [error(*(decoder.step(token) for decoder in decoders)) for token in ids[0, 20:, None]]
    assert [decoder.has_graph for decoder in decoders] == [True, False]
    assert sorted(errors)[-2] < 1e-2


@needs_gpu
def test_a_model_that_reads_the_gpu_runs_without_a_graph(caplog):
    model, ids = tiny_models.build("llama", eos_token_id=None).cuda(), token_ids(1, 6).cuda()
    model.model.norm.register_forward_hook(lambda _, inputs, output: output * float(output.isfinite().all()))
    assert list(Decoder(model, 12).tokens(ids, greedy)) == model.generate(ids, max_new_tokens=6)[0, 6:].tolist()
    assert "without a CUDA graph" in caplog.text
