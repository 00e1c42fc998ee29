import json
import shutil
import subprocess
import sys

import adapter_folders
import pytest
import torch
from tiny_models import FIXTURES, build, save, tokenizer

import quant_core
from quant_core.cli._main import main
from quant_core.cli._output import printable

TEXT = "Light of short wavelength scatters most, and so the sky is blue. " * 40


@pytest.fixture
def quant(monkeypatch, capsys):
    """Runs the command in this process. Returns its exit code or message, and what it printed."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["quant", *map(str, arguments)])
        monkeypatch.setattr("quant_core.cli._main.log.handlers", [])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return call


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    save(build(num_hidden_layers=1), folder / "in")
    (folder / "text.txt").write_text(TEXT)
    options = [
        "--bits",
        "3",
        "--head-bits",
        "16",
        "--codebook",
        "mcg",
        "--override",
        "down_proj:bits=5",
        "--seq-len",
        "64",
    ]
    command = [sys.executable, "-m", "quant_core", "quantize", "in", "out", "--calibration", "text.txt", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert "Quantizing: 100%" in done.stderr
    assert "7 layers at" in done.stdout
    return folder


def test_inspect(quant, home):
    code, printed = quant("inspect", home / "out", "--json", "--device", "cpu")
    layers = {layer["name"].rpartition(".")[2]: layer for layer in json.loads(printed)["layers"]}
    assert code == 0
    assert [(layers[name]["format"], layers[name]["bits"]) for name in ("q_proj", "down_proj", "lm_head")] == [
        ("exl3", 3),
        ("exl3", 5),
        ("float32", 32),
    ]
    assert layers["q_proj"]["bits_per_weight"] == (128 * 128 * 3 + 256 * 16 + 32) / 96**2
    assert "exl3 5 mcg" in quant("inspect", home / "out")[1]


def test_generate_applies_the_chat_template(quant, home):
    ids = torch.tensor([[1, *tokenizer()("[user]Why?")["input_ids"]]])
    expected = quant_core.load(home / "out", "cpu").generate(ids, max_new_tokens=9, do_sample=False)[0, ids.shape[1] :]
    text = printable(tokenizer().decode(expected, skip_special_tokens=True))
    assert quant("generate", home / "out", "Why?", "--max-new-tokens", 9, "--device", "cpu") == (0, text + "\n")


def test_generate_keeps_the_model_s_own_settings(quant, home, tmp_path):
    folder = shutil.copytree(home / "in", tmp_path / "own")
    ids, model = torch.tensor([tokenizer()("Why?")["input_ids"]]), quant_core.load(folder, "cpu")
    model.generation_config.update(repetition_penalty=3.0, do_sample=True, top_k=5, temperature=0.7)
    torch.manual_seed(4)
    expected = model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :].tolist()
    model.generation_config.eos_token_id = expected[5]
    model.generation_config.save_pretrained(folder)
    text = printable(tokenizer().decode(expected[: expected.index(expected[5]) + 1], skip_special_tokens=True))
    assert quant("generate", folder, "Why?", "--raw", "--temperature", 0.7, "--seed", 4, "--device", "cpu") == (
        0,
        text + "\n",
    )


def test_bench(quant, home):
    sizes = ["--prompt-tokens", 8, "--new-tokens", 4]
    packed, plain = (json.loads(quant("bench", home / name, *sizes, "--json")[1]) for name in ("out", "in"))
    assert (packed["backends"], plain["backends"]) == (["exl3"], [])
    assert min(packed["prefill_tokens_per_second"], packed["decode_tokens_per_second"]) > 0
    assert (
        packed["model_bytes"]
        < plain["model_bytes"]
        == pytest.approx((home / "in/model.safetensors").stat().st_size, rel=0.02)
    )
    assert "tokens/s, for 4 tokens" in quant("bench", home / "out", *sizes)[1]


def test_eval(quant, home):
    arguments = [
        "--reference",
        home / "in",
        "--text",
        home / "text.txt",
        "--rows",
        3,
        "--seq-len",
        50,
        "--device",
        "cpu",
    ]
    quantized, same = json.loads(quant("eval", home / "out", home / "in", *arguments, "--json")[1])
    ids = torch.tensor(tokenizer()(TEXT)["input_ids"][:150]).view(3, 50)
    ours, theirs = (quant_core.load(home / name, "cpu")(ids, labels=ids) for name in ("out", "in"))
    kl = torch.nn.functional.kl_div(ours.logits.log_softmax(-1), theirs.logits.softmax(-1), reduction="sum") / 150
    assert quantized["kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert quantized["perplexity"] == pytest.approx(ours.loss.exp().item(), rel=1e-3)
    assert (same["kl"], same["top1_agreement"], same["tokens"]) == (0, 1, 150)
    assert f"{quantized['kl']:.5f}" in quant("eval", home / "out", *arguments)[1]


def test_a_dry_run_writes_nothing(quant, home):
    before = sorted(home.iterdir())
    code, printed = quant("quantize", home / "in", home / "new/out", "--override", "o_proj:bits=6", "--dry-run")
    assert (code, sorted(home.iterdir())) == (0, before)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert "model.layers.*.self_attn.o_proj 1 96 -> 96 exl3 6 12.9 kB" in lines
    assert all(any(line.startswith(name) for line in lines) for name in ("output size", "peak memory", "peak disk"))


def test_integer_methods_and_export(quant, home, tmp_path):
    options = ["--method", "GPTQ", "--group-size", 32, "--asym", "--rows", 8, "--override", "o_proj:bits=8,sym=true"]
    assert quant("quantize", home / "in", tmp_path / "gptq", *options)[0] == 0
    assert "gptq_v2 8, group 32" in quant("inspect", tmp_path / "gptq")[1]
    assert "awq needs whole groups" in quant("export", tmp_path / "gptq", tmp_path / "new", "--format", "awq")[0]
    assert quant("export", tmp_path / "gptq", tmp_path / "new", "--format", "float", "--dtype", "float32")[0] == 0
    asked = ["Why?", "--max-new-tokens", 9]
    assert len({quant("generate", tmp_path / name, *asked, "--dtype", "float32") for name in ("gptq", "new")}) == 1
    assert quant("generate", tmp_path / "gptq", *asked)[0] == 0


def test_doctor(quant):
    code, printed = quant("doctor")
    assert code == 0
    assert "native kernels, checked against the reference" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "./nowhere", "new"], "there is no folder"),
        (["quantize", "in", "new", "--bits", "0"], "from 1 to 8"),
        (["quantize", "in", "new", "--method", "magic"], "this release has exl3"),
        (["quantize", "in", "new", "--group-size", "64"], "exl3 has no setting 'group_size'"),
        (["quantize", "in", "new", "--method", "rtn", "--group-size", "48"], "use one of 128, 64, 32, -1"),
        (["export", "out", "new", "--format", "gptq"], "use the format float"),
        (["export", "in", "new", "--format", "float"], "is not quantized"),
        (["quantize", "in", "new", "--calibration", "absent.txt"], "there is no file absent.txt"),
        (["quantize", "in", "new", "--seq-len", "999"], "context is 128"),
        (["quantize", "in", "out"], "made with other bits"),
        (["generate", "out", "x" * 200], "context is 128"),
        (["generate", "out", "caf\udce9"], "not valid UTF-8"),
        (["quantize", "in", "new", "--calibration", "~nobody-here/a.txt"], "there is no file"),
        (["quantize", "in", "new", "--override", "q{99999999999}:skip"], "not a regular expression"),
        (["quantize", "in", "new", "--rows", "9" * 13], "of memory"),
        (["quantize", "in", "new", "--max-memory", "lots"], "a size such as 8GB"),
        (["quantize", "in", "new", "--max-memory", "20MB", "--dry-run"], "max memory is 20.0 MB"),
        (["bench", "out"], "lower --prompt-tokens"),
        (["generate", "out", " "], "prompt is empty"),
        (["generate", FIXTURES / "llama-k4-mul1", "Hi"], "no tokenizer files"),
        (["eval", FIXTURES / "llama-k4-mul1", "--reference", "in", "--text", "text.txt"], "vocabulary has 256"),
        (["inspect", "text.txt"], "is a file"),
    ],
)
def test_mistakes_give_one_message(quant, home, monkeypatch, arguments, message):
    monkeypatch.chdir(home)
    code, _ = quant(*arguments)
    assert code.startswith("Error: ")
    assert message in code
    assert not (home / "new").exists()


def test_control_characters_are_shown_as_text():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


def test_the_commands_apply_an_adapter(quant, home, tmp_path):
    adapter = adapter_folders.write(tmp_path / "adapter", {"lm_head": (96, 260)}, lora_alpha=40)
    evaluate = ["eval", home / "in", "--reference", home / "in", "--text", home / "text.txt", "--rows", 1]
    (scores,) = json.loads(quant(*evaluate, "--adapter", adapter, "--json")[1])
    assert (scores["kl"] > 0.1, scores["adapter"]) == (True, str(adapter))
    assert "applied to each model, and not to the reference" in quant(*evaluate, "--adapter", adapter)[1]
    generate = ["generate", home / "out", "Why?", "--max-new-tokens", 6]
    assert quant(*generate)[1] != quant(*generate, "--adapter", adapter)[1]
    bench = ["bench", home / "out", "--prompt-tokens", 2, "--new-tokens", 1, "--dtype", "float32", "--json"]
    plain, adapted = (json.loads(quant(*bench, *more)[1]) for more in ([], ["--adapter", adapter]))
    assert adapted["model_bytes"] - plain["model_bytes"] == 4 * 4 * (96 + 260)
    assert "is not a PEFT adapter" in quant(*generate, "--adapter", home / "in")[0]
