"""Memory: what spills, what is refused, and that neither changes the result."""

import gc

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import build, save, token_ids
from workers import least_memory

import quant_core
from quant_core import EXL3, QuantError
from quant_core.calibration._shelf import Shelf
from quant_core.models._tensor_files import Tensors
from quant_core.pipeline import _budget, _job, _machine, _shares
from quant_core.pipeline._journal import Journal
from quant_core.pipeline._ranks import Ranks


def budget_of(source, rows=8, max_memory=None, calibration=True):
    options = _job.Options(
        method=EXL3(),
        calibration=token_ids(rows, 128) if calibration else None,
        rows=None,
        seq_len=None,
        head_bits=None,
        overrides=(),
        seed=0,
        max_memory=max_memory,
    )
    return _job.Job(source, source.parent / "out", options, Ranks(torch.device("cpu"))).budget(not calibration)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(_budget, "memory_of", lambda _: _machine.Memory(16e9, 12e9, 400_000_000))


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8e9), (" 1.5 GiB", 1.5 * 2**30), ("512m", 512e6), (".5tb", 5e11), (123, 123)]
)
def test_sizes(text, size):
    assert _machine.parse_size("it", text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "0", "8 gigs", "1,5GB", "nan", True])
def test_what_is_not_a_size(text):
    with pytest.raises(QuantError, match="such as 8GB"):
        _machine.parse_size("it", text)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma4_text"])
def test_the_least_memory_gives_the_same_bytes(tmp_path, monkeypatch, kind):
    source, spills = save(build(kind), tmp_path / "in"), []
    rows = [row[: 64 - 16 * (number % 2)] for number, row in enumerate(token_ids(12))]
    quant_core.quantize(source, tmp_path / "roomy", calibration=rows, progress=False)
    make, close = _job.make_budget, Shelf.close
    monkeypatch.setattr(_job, "make_budget", lambda *args: least_memory(make(*args)))
    monkeypatch.setattr(Shelf, "close", lambda shelf: spills.append(shelf.spilled_bytes) or close(shelf))
    quant_core.quantize(source, tmp_path / "tight", calibration=rows, progress=False)
    assert spills[0] >= 2 * sum(map(len, rows)) * 96 * 4
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("roomy", "tight")}) == 1


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
def test_the_embedding_and_the_head_are_never_read_whole(tmp_path, monkeypatch, kind):
    source, sizes = save(build(kind, vocab_size=2100), tmp_path / "in"), []
    read, read_rows = Tensors.read, Tensors.read_rows
    monkeypatch.setattr(_shares, "LEAST_HEAD_RANGE", 96 * 700)
    monkeypatch.setattr(Tensors, "read_rows", lambda *args: sizes.append(len(args[2])) or read_rows(*args))
    monkeypatch.setattr(
        Tensors, "read", lambda own, keys: sizes.extend(len(own.headers[k]) for k in keys) or read(own, keys)
    )
    options = {"head_bits": 4, "overrides": r"\.\d\.:skip", "progress": False}
    (head,) = quant_core.quantize(source, tmp_path / "out", calibration=token_ids(), **options).modules
    assert max(sizes) < 1000
    assert 0.0003 < head.error < 0.005


def test_no_block_s_tensors_outlive_it(tmp_path, monkeypatch):
    held, read = [], Journal.read

    def count(*_):
        live = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
        held.append(sum(tensor.nbytes for tensor in live if not (tensor.is_meta or tensor.is_sparse)))

    source, commit = save(build(num_hidden_layers=5), tmp_path / "in"), Journal.commit
    monkeypatch.setattr(Journal, "commit", lambda *args: count() or commit(*args))
    monkeypatch.setattr(Journal, "read", lambda *args: count() or read(*args))
    gc.collect()
    gc.disable()  # a cycle would be freed only now and then
    try:
        quant_core.quantize(source, tmp_path / "out", quant_core.GPTQ(), token_ids(), progress=False)
    finally:
        gc.enable()
    assert len(set(held[:5])) == 1
    assert max(held[5:]) < max(held[5:7]) + 1000  # a block is 37,000 bytes


def test_the_planned_size_is_the_output_s(tmp_path):
    source = save(build("gpt2", num_hidden_layers=1), tmp_path / "in")
    budget = budget_of(source)
    report = quant_core.quantize(source, tmp_path / "out", calibration=token_ids(), progress=False)
    assert budget.packed == sum(module.bytes for module in report.modules)
    tensors = sum(tensor.nbytes for tensor in load_file(tmp_path / "out/model.safetensors").values())
    assert tensors < budget.output < tensors + 20_000


def test_more_tokens_spill_and_keep_to_the_cap(tmp_path, machine):
    source = save(build(), tmp_path / "in")
    few, many = (budget_of(source, rows, "650MB") for rows in (200, 2000))
    assert few.spilled == 0
    assert many.spilled > 100e6
    assert many.disk == few.disk + many.spilled
    assert few.peak <= many.peak <= 650e6


def test_a_model_too_large_to_sample_from_says_what_to_pass(tmp_path, machine):
    source = save(build(num_hidden_layers=200), tmp_path / "in")
    assert budget_of(source, max_memory="590MB").peak <= 590e6
    with pytest.raises(QuantError, match="Pass --calibration FILE"):
        budget_of(source, max_memory="590MB", calibration=False)
