"""PEFT on loaded models, and `load(adapter=)` against PEFT."""

import functools
import re
from pathlib import Path

import pytest
import torch
from adapter_folders import sizes_of, write
from packed_models import packed_folder
from tiny_models import FIXTURES, build, error, save, token_ids
from transformers import Trainer, TrainingArguments

import quant_core
from quant_core import QuantError

peft = pytest.importorskip("peft")

EXL3, GPTQ = FIXTURES / "llama-k4-mul1", FIXTURES / "integer/v1-4bit-sym-g64"
DEVICE, DTYPE, LIMIT = ("cuda", "bfloat16", 3e-2) if torch.cuda.is_available() else ("cpu", "float32", 5e-3)
IDS = (token_ids(2, 12) % 256).to(DEVICE)


@pytest.fixture
def folder_of(tmp_path_factory):
    return functools.partial(packed_folder, tmp_path_factory.getbasetemp())


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits


def wrapped(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4} | settings))


@pytest.mark.parametrize(
    ("folder", "targets", "checkpointing"), [(EXL3, "all-linear", True), (GPTQ, ["q_proj", "up_proj"], False)]
)
def test_training_lowers_the_loss_and_the_adapter_reloads(tmp_path, folder, targets, checkpointing):
    model = peft.prepare_model_for_kbit_training(quant_core.load(folder, DEVICE, DTYPE), checkpointing)
    assert (model.is_gradient_checkpointing, model.dtype) == (checkpointing, getattr(torch, DTYPE))
    model, before = wrapped(model, target_modules=targets), logits_of(model)
    arguments = TrainingArguments(
        tmp_path / "run", max_steps=8, learning_rate=2e-2, logging_steps=1, report_to=[], use_cpu=DEVICE == "cpu"
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS.cpu()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    expected = logits_of(model)
    again = peft.PeftModel.from_pretrained(quant_core.load(folder, DEVICE, DTYPE), tmp_path / "adapter")
    assert error(logits_of(again), expected) < 1e-4
    assert error(logits_of(quant_core.load(folder, DEVICE, DTYPE, adapter=tmp_path / "adapter")), expected) < LIMIT
    assert error(logits_of(model.unload()), before) < 1e-4


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("exl3", {"target_modules": ["lm_head", "v_proj"], "lora_alpha": 3, "use_rslora": True}),
        ("gptq", {"target_modules": ["lm_head", "k_proj", "o_proj"], "layers_to_transform": [1]}),
        ("gptq", {"target_modules": r".*\.(q|down)_proj", "exclude_modules": ["0.mlp.down_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"], "alpha_pattern": {"mlp.c_proj": 2.5}}),
        (
            "gptq",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"0.self_attn.q_proj": 2, "[qk]_proj": 6, "^model.layers.1.mlp.up_proj": 3},
                "alpha_pattern": {"_proj": 100, r"1\.mlp\..*": 1, "up_proj": 20},
            },
        ),
    ],
)
def test_settings_mean_what_they_do_in_peft(tmp_path, kind, settings):
    folder = {"exl3": EXL3, "gptq": GPTQ}.get(kind) or save(build(kind), tmp_path / "model")
    load = functools.partial(quant_core.load, folder, "cpu", "float32", "torch")
    wrapped(load(), init_lora_weights=False, **settings).save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        models = (
            load(adapter=tmp_path / "adapter"),
            peft.PeftModel.from_pretrained(load(), tmp_path / "adapter"),
            load(),
        )
        found, expected, plain = (model(input_ids=IDS.cpu()).logits for model in models)
    assert error(found, expected) < 1e-4 < 0.01 < error(found, plain)


def test_peft_adapts_exactly_the_modules_of_our_config(tmp_path):
    model = quant_core.load(GPTQ, DEVICE, DTYPE)
    sizes = {name: size for name, size in sizes_of(model).items() if "1.mlp" not in name}
    model = peft.PeftModel.from_pretrained(model, write(tmp_path, sizes))
    assert sorted(model.base_model.targeted_module_names) == sorted(sizes)
    assert error(logits_of(model), logits_of(quant_core.load(GPTQ, DEVICE, DTYPE, adapter=tmp_path))) < LIMIT


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"target_modules": "all-linear", "alpha_pattern": {"gate.weight": 40}}),
        ("qwen3_moe", {"target_modules": ["q_proj", "experts.0.down_proj", "experts.2.down_proj"]}),
    ],
)
def test_experts_and_routers(folder_of, tmp_path, kind, settings):
    pytest.importorskip("peft", "0.22")  # earlier ones look for stacked experts only
    load = functools.partial(quant_core.load, folder_of(kind, "exl3"), DEVICE, "float32", "torch")
    model = wrapped(load(), init_lora_weights=False, **settings)
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert any(own.grad is not None and own.grad.any() for name, own in model.named_parameters() if "experts" in name)
    model.save_pretrained(tmp_path)
    expected = logits_of(model)
    assert error(logits_of(load(adapter=tmp_path)), expected) < 1e-4
    assert error(logits_of(peft.PeftModel.from_pretrained(load(), tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("folder", [EXL3, GPTQ])
def test_merging_fails_and_changes_nothing(folder):
    model = wrapped(quant_core.load(folder, DEVICE, DTYPE), target_modules=["o_proj"], init_lora_weights=False)
    expected = logits_of(model)
    for merge in (model.merge_and_unload, model.merge_adapter, lambda: model.merge_and_unload(safe_merge=True)):
        with pytest.raises(QuantError, match="cannot be read, changed or merged into"):
            merge()
    assert logits_of(model).equal(expected)
    with pytest.raises(QuantError, match="is packed"):
        wrapped(quant_core.load(folder, DEVICE, DTYPE), target_modules=["o_proj"], init_lora_weights="olora")


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        ("llama-k4-mul1", "float32", "torch"),
        ("llama-padded-tied-k3-mcg", "float16", "auto"),
        ("integer/v1-4bit-asym-descact-g32", "float32", "torch"),
        ("integer/v1-4bit-asym-descact-g32", "bfloat16", "auto"),
        ("qqq-paro/qqq-4bit-g128", "float16", "auto"),
        ("qqq-paro/paroquant-4bit-g128", "float16", "auto"),
    ],
)
def test_gradients_keep_no_decoded_weight(name, dtype, backend):
    model, kept = quant_core.load(FIXTURES / name, DEVICE, dtype, backend), []
    layer = model.model.layers[0].mlp.down_proj
    torch.manual_seed(0)
    x = torch.randn(3, layer.in_features).to(DEVICE, model.dtype).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = layer(x).mul_(2)
    y.backward(upstream := torch.randn_like(y))
    assert error(x.grad, 2 * upstream.float() @ layer.matrix().T) < 1e-2
    assert all(own.numel() < layer.in_features * layer.out_features / 2 for own in kept if own.is_floating_point())


def test_the_core_does_not_import_peft():
    sources = [file.read_text() for file in Path(quant_core.__file__).parent.rglob("*.py")]
    assert sources
    assert not any(re.search(r"(import|from) peft", source) for source in sources)
