"""`load(adapter=)`: its results, its launches, and what it refuses."""

import copy
import functools
import shutil
from unittest import mock

import pytest
import torch
from adapter_folders import edit, hooked, sizes_of, write
from packed_models import PATHS, lone_calls, packed_folder
from safetensors.torch import load_file
from tiny_models import FIXTURES, build, error, needs_gpu, save, token_ids

import quant_core
from quant_core import QuantError
from quant_core.formats import _adapter
from quant_core.runtime import _routed
from quant_core.runtime._decoding import Decoder

GPTQ, EORA = FIXTURES / "integer/v1-4bit-sym-g64", FIXTURES / "eora-r8"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Q = "model.layers.0.self_attn.q_proj"
A, B = _adapter.keys(Q)


@pytest.fixture
def folder_of(tmp_path_factory):
    return functools.partial(packed_folder, tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def _stacked_everywhere(monkeypatch):
    monkeypatch.setattr(_routed, "STACKED_ON", {"cpu", "cuda"})
    with torch.no_grad():
        yield


def logits_of(model, ids=None):
    return model((token_ids(2, 6) % 256 if ids is None else ids).to(model.device)).logits


def usual_miss(found, expected):
    """Rounding may send a token to another expert."""
    return ((found.cpu().float() - expected.cpu()).norm(dim=-1) / expected.cpu().float().norm(dim=-1)).median()


def uneven(model, folder, usual=4, other=7):
    """Some siblings and experts have no update, and some another rank."""
    sizes = {name: size for name, size in sizes_of(model).items() if not name.endswith(("1.self_attn.q_proj", "2.w3"))}
    if hasattr(model.model.layers[0].mlp, "experts"):
        sizes["model.layers.0.mlp.gate"] = 128, 3
    others = "k_proj", "1.w1", "0.w2", "0.mlp.up_proj"
    return write(folder, sizes, {name: other if name.endswith(others) else usual for name in sizes})


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float16", 1e-2), ("bfloat16", 3e-2)])
def test_gptqmodel_s_eora_gives_its_logits(dtype, limit):
    expected = load_file(EORA / "expected.safetensors")
    model = quant_core.load(GPTQ, "cpu" if dtype == "float32" else DEVICE, dtype, adapter=EORA)
    assert error(logits_of(model, expected["input_ids"]), expected["logits"]) < limit


@pytest.mark.parametrize(
    "name",
    ["llama-k4-mul1", "llama-padded-tied-k3-mcg", "integer/v1-dynamic"],
)
def test_every_linear_of_a_format(name, tmp_path):
    plain = quant_core.load(FIXTURES / name, DEVICE, "float32")
    before, folder = logits_of(plain), write(tmp_path, sizes_of(plain))
    found = logits_of(quant_core.load(FIXTURES / name, DEVICE, "float32", adapter=folder))
    assert error(found, logits_of(hooked(plain, folder))) < 5e-3
    assert error(found, before) > 0.1


@pytest.mark.parametrize("name", ["qqq-4bit-g128", "paroquant-4bit-g128"])
def test_formats_that_change_their_input(name, tmp_path):
    """On one MLP, since QQQ's rounding of activations magnifies any difference."""
    load = functools.partial(quant_core.load, FIXTURES / "qqq-paro" / name, DEVICE, "float16")
    plain, x = load(), torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)
    before, folder = plain.model.layers[0].mlp(x), write(tmp_path, sizes_of(plain))
    found, expected = (model.model.layers[0].mlp(x) for model in (load(adapter=folder), hooked(plain, folder)))
    assert error(found, expected) < 2e-2 < 0.1 < error(found, before)


@pytest.mark.parametrize(("device", "method"), PATHS)
@pytest.mark.parametrize(("kind", "alone"), [("qwen2", {"o_proj", "down_proj"}), ("mixtral", {"o_proj"})])
def test_launches_stay_shared_through_copies_moves_and_casts(folder_of, tmp_path, device, method, kind, alone):
    reference = quant_core.load(folder_of(kind, method), device, "float16", "torch")
    model = quant_core.load(folder_of(kind, method), device, "float16", adapter=uneven(reference, tmp_path))
    hooked(reference, tmp_path)
    others = copy.deepcopy(model), copy.deepcopy(model).to("cpu", torch.float32).to(device, torch.float16)
    for ids in (token_ids(1, 1), token_ids(2, 20)):
        expected = logits_of(reference, ids)
        for each in (model, *others):
            logits, seen = lone_calls(each, ids)
            assert seen == alone
            assert usual_miss(logits, expected) < 1e-2
    assert usual_miss(logits_of(model.to(torch.float32), ids), expected) < 1e-2
    with torch.autocast(device, torch.bfloat16):
        assert usual_miss(logits_of(model, ids), expected) < 0.1


@pytest.mark.parametrize(("device", "method"), PATHS)
def test_grouped_experts_match_the_loop(folder_of, tmp_path, device, method):
    folder = folder_of("mixtral", method)
    model = quant_core.load(folder, device, "float16", adapter=uneven(quant_core.load(folder, "cpu"), tmp_path))
    experts = model.model.layers[0].mlp.experts
    torch.manual_seed(0)
    for tokens in (1, 7, 300):
        x, weights = torch.randn(tokens, 128, device=device).half(), torch.rand(tokens, 2, device=device).half()
        choices = torch.randint(4, (tokens, 2), device=device)  # 3 is none
        choices[:, 0] = 1
        assert error(experts(x, choices, weights), _routed.SplitExperts.forward(experts, x, choices, weights)) < 3e-3


@pytest.mark.parametrize(("device", "method"), PATHS)
def test_it_compiles_into_one_graph(folder_of, tmp_path, device, method):
    folder, ids = folder_of("mixtral", method), token_ids(1, 12).to(device)
    model = quant_core.load(folder, device, "float16", adapter=uneven(quant_core.load(folder, "cpu"), tmp_path))
    del model.model.layers[1:]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    assert usual_miss(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits) < 1e-2


@needs_gpu
@pytest.mark.parametrize("method", ["exl3", "rtn"])
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_few_rows_take_the_native_update(folder_of, tmp_path, monkeypatch, kind, method):
    kernels, calls = pytest.importorskip("quant_machete"), []
    add = kernels.add_low_rank
    monkeypatch.setattr(kernels, "add_low_rank", lambda *operands: calls.append(add(*operands)))
    reference = quant_core.load(folder_of(kind, method), "cuda", "float16", "torch")
    model = quant_core.load(folder_of(kind, method), "cuda", "float16", adapter=uneven(reference, tmp_path, 8, 16))
    hooked(reference, tmp_path)
    for ids, each_block in [(token_ids(1, 1), 4), (token_ids(2, 20), 0)]:
        calls.clear()
        assert usual_miss(logits_of(model, ids), logits_of(reference, ids)) < 1e-2
        assert len(calls) == (each_block and each_block * len(model.model.layers) + 1)


@needs_gpu
@pytest.mark.parametrize("ranks", [(4, 7), (8, 16)])
@pytest.mark.parametrize("method", ["exl3", "rtn"])
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_graph_and_eager_steps_agree(folder_of, tmp_path, kind, method, ranks):
    folder, ids = folder_of(kind, method), token_ids(1, 40).cuda()
    model = quant_core.load(folder, "cuda", "float16", adapter=uneven(quant_core.load(folder, "cpu"), tmp_path, *ranks))
    decoders = Decoder(model, 40), Decoder(model, 40, graphs=False)
    assert torch.equal(*(decoder.prefill(ids[:, :20]) for decoder in decoders))
    errors = [error(*(decoder.step(token) for decoder in decoders)) for token in ids[0, 20:, None]]
    assert [decoder.has_graph for decoder in decoders] == [True, False]
    assert sorted(errors)[-2] < 1e-2


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_plain_experts_stay_stacked(folder_of, tmp_path, kind):
    split = quant_core.load(folder_of(kind, "exl3"), "cpu")
    source, sizes = folder_of(kind, "exl3").parent / "in", sizes_of(split)
    folder = write(tmp_path, {name: size for name, size in sizes.items() if "experts.1." in name})
    reference, model = quant_core.load(source, DEVICE), quant_core.load(source, DEVICE, adapter=folder)
    assert {name: t.tolist() for name, t in model.state_dict().items() if "0.mlp" in name} == {
        name: t.tolist() for name, t in reference.state_dict().items() if "0.mlp" in name
    }
    before = logits_of(reference)
    for block in reference.model.layers:
        block.mlp.experts = _routed.SplitExperts(block.mlp.experts, split.model.layers[0].mlp.experts.names)
    assert error(logits_of(model), logits_of(hooked(reference, folder))) < 1e-4 < 0.01 < error(logits_of(model), before)


@pytest.mark.parametrize(
    ("kind", "spelled"),
    [
        ("mixtral", lambda name: name.replace(".mlp.", ".block_sparse_moe.")),
        ("gpt2", lambda name: name.removeprefix("transformer.")),
    ],
)
def test_names_as_a_checkpoint_stores_them(folder_of, tmp_path, kind, spelled):
    reference = quant_core.load(folder_of(kind, "exl3"), "cpu")
    sizes = sizes_of(reference)
    folder = write(tmp_path / "stored", {spelled(name): size for name, size in sizes.items()})
    found = logits_of(quant_core.load(folder_of(kind, "exl3"), "cpu", adapter=folder))
    assert error(found, logits_of(hooked(reference, write(tmp_path / "loaded", sizes)))) < 1e-3


def test_lower_cased_names(tmp_path):
    model = build("ctrl", n_layer=1, dff=32)
    sizes = {name: size for name, size in sizes_of(model).items() if name != name.lower()}
    folder = write(tmp_path / "lower", {name.lower(): size for name, size in sizes.items()})
    found = logits_of(quant_core.load(save(model, tmp_path / "model"), "cpu", adapter=folder))
    assert error(found, logits_of(hooked(model, write(tmp_path / "own", sizes)))) < 1e-4


def test_a_linear_that_the_model_never_calls_is_mentioned(tmp_path, caplog):
    model = build("mamba", num_hidden_layers=1)
    quant_core.load(save(model, tmp_path / "model"), "cpu", adapter=write(tmp_path / "adapter", sizes_of(model)))
    assert "never calls backbone.layers.0.mixer.dt_proj," in caplog.text


def test_saving_writes_the_base_model_and_says_so(tmp_path, caplog):
    plain = quant_core.load(GPTQ, DEVICE)
    folder = write(tmp_path / "adapter", sizes_of(plain))
    model = quant_core.load(GPTQ, DEVICE, "float16", adapter=folder)
    expected = logits_of(model)
    model.save_pretrained(tmp_path / "saved")
    assert f"apply {folder} again" in caplog.text
    saved, original = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", GPTQ))
    assert saved.keys() == original.keys()
    assert all(saved[name].equal(tensor) for name, tensor in original.items())
    model.load_state_dict(saved)
    assert error(logits_of(model), expected) < 1e-3


def test_a_folder_s_own_adapter_is_mentioned_and_not_applied(tmp_path, caplog):
    shutil.copytree(EORA, shutil.copytree(GPTQ, tmp_path / "model") / "eora")
    assert logits_of(quant_core.load(tmp_path / "model")).equal(logits_of(quant_core.load(GPTQ)))
    assert caplog.text.count(f"--adapter {tmp_path / 'model/eora'}") == 1
    with pytest.raises(QuantError, match=r"not a PEFT adapter; pass .*eora"):
        quant_core.load(GPTQ, adapter=tmp_path / "model")


def test_a_hub_id_fetches_two_files():
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(FIXTURES)) as download:
        found = logits_of(quant_core.load(GPTQ, adapter="someone/model/eora-r8"))
    download.assert_called_once_with(
        "someone/model", allow_patterns=["eora-r8/adapter_config.json", "eora-r8/adapter_model.safetensors"]
    )
    assert found.equal(logits_of(quant_core.load(GPTQ, adapter=EORA)))


def refusal(folder, dtype="float16"):
    unread = mock.patch("quant_core.runtime._load.load_whole", side_effect=AssertionError("the weights are read"))
    with unread, pytest.raises(QuantError) as raised:
        quant_core.load(GPTQ, "cpu", dtype, adapter=folder)
    return str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "sets target_parameters"),
        ({"lora_bias": True, "layer_replication": [[0, 1]]}, "sets lora_bias, layer_replication"),
        ({"of_a_later_release": {"on": 1}}, "sets of_a_later_release"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"r": 8}, "lora_A has shape [4, 128]; the model and the rank 8 need [8, 128]"),
        ({"r": "4"}, 'r is "4"'),
        ({"lora_alpha": float("nan")}, "lora_alpha is NaN"),
        ({"lora_alpha": 1e9}, "torch.float16 cannot hold"),
        ({"use_rslora": "false"}, "true or false"),
        ({"rank_pattern": {"(": 4}}, "invalid regular expression"),
        ({"alpha_pattern": ["q_proj"]}, "must be an object"),
        ({"target_modules": ["proj"]}, "leave it out"),
        ({"target_modules": "q_proj"}, "leave it out"),
        ({"exclude_modules": ["q_proj"]}, "leave it out"),
        ({"target_modules": ["q_proj"], "layers_to_transform": 1}, "leave it out"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    assert message in refusal(write(tmp_path, {Q: (128, 128)}, **settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {A: t[A]}, f"other half of the pair is missing for {A}"),
        (lambda t: {}, "holds no LoRA matrices"),
        (lambda t: t | {B: t[B][:64]}, f"{Q}: lora_B has shape [64, 4]"),
        (lambda t: t | {A: t[A] / 0}, "lora_A holds NaN or infinity"),
        (lambda t: t | {B: t[B].int()}, "lora_B is torch.int32"),
        (lambda t: {key.replace("0", "9"): t[key] for key in t}, "no linear layer model.layers.9.self_attn.q_proj"),
        (lambda t: {key.replace(".q_proj", ""): t[key] for key in t}, "no linear layer model.layers.0.self_attn;"),
        (lambda t: t | {key.replace("model.layers", "layers"): t[key] + 1 for key in t}, "second spelling"),
        (lambda t: t | {"base_model.model.model.embed_tokens.lora_embedding_A": t[A] + 1}, "an embedding's LoRA"),
        (lambda t: t | {B.replace("weight", "bias"): torch.ones(128)}, "is a bias"),
        (lambda t: t | {"base_model.model.lm_head.base_layer.weight": torch.ones(256, 128)}, "would replace"),
        (lambda t: t | {"base_model.model.lm_head.weight": torch.ones(256, 128)}, "not a LoRA matrix"),
    ],
)
def test_tensors_that_are_refused(tmp_path, change, message):
    edit(write(tmp_path, {Q: (128, 128)}), change)
    assert message in refusal(tmp_path)


def test_files_that_are_refused(tmp_path):
    weights = write(tmp_path, {Q: (128, 128)}) / _adapter.WEIGHTS
    assert "is a file" in refusal(weights)
    assert "no adapter folder" in refusal(tmp_path / "absent")
    assert "no adapter folder" in refusal("")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "cannot read" in refusal(tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    assert "adapter_model.bin, are never read" in refusal(tmp_path)
