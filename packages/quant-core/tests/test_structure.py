"""Reading a model block by block, finding its stages, and measuring its two streams."""

import contextlib
import functools
import os
import threading

import pytest
import torch
from tiny_models import ARCHITECTURES, build, error, save, token_ids

from quant_core.calibration._importance import token_weights
from quant_core.calibration._shelf import Shelf
from quant_core.models import _tensor_files
from quant_core.models._checkpoint import Checkpoint
from quant_core.models._linears import linears_in, matrix_of
from quant_core.models._on_disk import OnDisk
from quant_core.models._probe import probe
from quant_core.models._source import Source
from quant_core.models._streams import run_block, run_head, start_batches
from quant_core.models._whole import sample_rows
from quant_core.pipeline import _measure

IDS = token_ids(3, 20)


def opened(model, folder, **options):
    source = Source(Checkpoint(save(model, folder, **options)), torch.device("cpu"), torch.float32)
    source.load_outside_blocks()
    return source


def start_batch(source, ids, shelf=None):
    return start_batches(source, [ids], shelf or Shelf())[0]


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_block_by_block_and_from_disk_equals_the_whole_model(tmp_path, kind):
    model = build(kind)
    source = opened(model, tmp_path, max_shard_size="100KB")
    batch = start_batch(source, IDS, shelf := Shelf(0, tmp_path))
    assert batch.is_stateless == (kind != "gemma4_text")
    for index in range(2):
        with source.loaded_block(index):
            assert all(parameter.is_meta for parameter in source.blocks[1 - index].parameters())
            batch.hidden = run_block(source, index, batch)
    assert error(run_head(source, batch), model(IDS).logits) < 1e-5
    shelf.close()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_the_next_block_is_read_ahead(tmp_path, monkeypatch):
    source, asked = opened(build(), tmp_path), []
    monkeypatch.setattr(_tensor_files, "_ADVICE_BYTES", 5000)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, length, __: asked.extend(range(start, start + length)))
    for index in range(2):
        with source.loaded_block(index):
            for thread in threading.enumerate():
                if thread.name == "read-ahead":
                    thread.join()
    places = [place for key, place in source.checkpoint.tensors.places.items() if ".layers.1." in key]
    assert asked == sorted(byte for place in places for byte in range(place.start, place.start + place.nbytes))


def test_equal_masks_and_tables_are_kept_once_and_room_is_used_again(tmp_path):
    source = opened(build("gemma3_text"), tmp_path)
    sizes = []
    for count in (1, 5):
        with contextlib.closing(Shelf(0, tmp_path)) as shelf:
            for batch in start_batches(source, [IDS] * count, shelf):
                batch.hidden = batch.hidden + 1
        sizes.append(shelf.spilled_bytes)
    assert sizes[1] - sizes[0] == 4 * IDS.numel() * 96 * 4


def test_a_weight_on_disk_reads_only_the_rows_in_use():
    weight, counts = torch.randn(50, 4), []
    lazy = OnDisk(weight, torch.device("cpu"), lambda rows: counts.append(len(rows)) or weight[rows])
    ids = torch.tensor([[7, 3, 7], [49, 3, 3]])
    uses = [
        lambda w: torch.nn.functional.embedding(ids, w),
        lambda w: w.T[:, 10:20],
        lambda w: w[::10],
        lambda w: w[-1],
    ]
    for use in [*uses, lambda w: w[:, 1:] * 2]:
        assert torch.equal(use(torch.nn.Parameter(lazy, requires_grad=False)), use(weight))
    assert counts == [3, 10, 5, 1, 50]


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("llama", {}, "q_proj k_proj v_proj | o_proj+ | gate_proj up_proj | down_proj+"),
        ("gemma3_text", {}, "q_proj k_proj v_proj | o_proj | gate_proj up_proj | down_proj"),
        ("granite", {"residual_multiplier": 0.5}, "q_proj k_proj v_proj | o_proj | gate_proj up_proj | down_proj"),
        ("gpt2", {}, "c_attn | c_proj+ | c_fc | c_proj+"),
        ("gpt_neox", {}, "query_key_value | dense+ | dense_h_to_4h | dense_4h_to_h+"),
        ("mixtral", {}, "q_proj k_proj v_proj | o_proj+ | w1 w3 w1 w3 w1 w3 | w2 w2 w2"),
    ],
)
@torch.no_grad()
def test_the_probe_finds_stages_and_residual_additions(tmp_path, kind, changes, expected):
    source = opened(build(kind, **changes), tmp_path)
    batch = start_batch(source, IDS)
    with source.loaded_block(0) as block:
        structure, _ = probe(block, lambda: run_block(source, 0, batch))
        names = {module: name.rpartition(".")[2] for name, module in linears_in(block).items()}
    stages = [" ".join(names[m] + "+" * (m is stage.residual) for m in stage.linears) for stage in structure.stages]
    assert " | ".join(stages) == expected


def measured(source, noisy, memo_bytes=1 << 30):
    """The statistics of each linear, when every earlier one of the block has been replaced by `noisy`."""
    batches, originals = ([start_batch(source, ids[None]) for ids in IDS] for _ in range(2))
    found, run = {}, functools.partial(run_block, source, 0)
    with source.loaded_block(0) as block:
        structure, _ = probe(block, functools.partial(run, start_batch(source, IDS)))
        streams = _measure.TwoStreams(structure, run, batches, originals, memo_bytes)
        names = {module: name for name, module in linears_in(block).items()}
        for number, stage in enumerate(structure.stages):
            sums = streams.measure(number, names)
            for linear in stage.linears:
                found[names[linear]] = sums[linear].statistics(names[linear])
                streams.set_solved(linear, noisy(matrix_of(linear)))
        streams.advance(original=False)
        streams.advance(original=True)
    return found, *(torch.cat([batch.hidden for batch in stream]) for stream in (batches, originals))


def coarse(matrix):
    return (matrix * 20).round() / 20


def watch(model, *names):
    """The inputs of some modules of the first block, and the block's output."""
    block, seen = model.model.layers[0], []
    hooks = [
        block.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten(0, 1)))
        for name in names
    ]
    output = model(IDS, output_hidden_states=True).hidden_states[1]
    for hook in hooks:
        hook.remove()
    return *seen, output


@pytest.mark.parametrize("memo_bytes", [0, 50_000, 1 << 30])
@torch.no_grad()
def test_both_streams_match_two_whole_models(tmp_path, memo_bytes):
    model = build()
    found, hidden, original_hidden = measured(opened(model, tmp_path), coarse, memo_bytes)
    weight = model.model.layers[0].mlp.down_proj.weight.T.clone()
    r0, x0, original_output = watch(model, "post_attention_layernorm", "mlp.down_proj")
    for linear in linears_in(model.model.layers[0]).values():
        linear.weight.copy_(coarse(linear.weight))
    r, x, output = watch(model, "post_attention_layernorm", "mlp.down_proj")
    weighted = x.T * torch.cat([token_weights(row, len(row)) for row in x.split(IDS.shape[1])])
    assert error(found["mlp.down_proj"].hessian, weighted @ x / len(x)) < 1e-4
    assert error(found["mlp.down_proj"].drift, weighted @ ((x0 - x) @ weight + r0 - r) / len(x)) < 1e-4
    assert max(error(hidden, output), error(original_hidden, original_output)) < 1e-5


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_what_is_remembered_saves_attention_and_changes_no_bit(tmp_path, monkeypatch, kind):
    attention, calls, runs = torch.nn.functional.scaled_dot_product_attention, [], []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(len(a[0])) or attention(*a, **k),
    )
    for memo_bytes in (0, 1 << 30):
        calls.clear()
        found, *streams = measured(opened(build(kind), tmp_path), coarse, memo_bytes)
        runs.append([*streams, *(each.hessian for each in found.values())])
    assert all(map(torch.equal, *runs))
    assert calls.count(1) <= 2 * len(IDS)  # the probe's batch has more rows


@torch.no_grad()
def test_an_expert_compares_the_same_tokens_in_both_streams(tmp_path):
    model = build("qwen3_moe")
    found, _, original_hidden = measured(opened(model, tmp_path), coarse)
    layer = model.model.layers[0]
    x0, original_output = watch(model, "mlp")
    for linear in linears_in(layer.self_attn).values():
        linear.weight.copy_(coarse(linear.weight))
    x, _ = watch(model, "mlp")
    routed, routed_before = ((layer.mlp.gate(each)[2] == 1).any(1) for each in (x, x0))
    assert not torch.equal(routed, routed_before)
    x, x0, weight = x[routed], x0[routed], layer.mlp.experts.gate_up_proj[1, :48].T
    assert found["mlp.experts.1.gate_proj"].tokens == len(x)
    assert error(found["mlp.experts.1.gate_proj"].drift, x.T @ (x0 - x) @ weight / len(x)) < 1e-4
    assert error(original_hidden, original_output) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
@torch.no_grad()
def test_sampled_rows_follow_the_model(kind):
    model = build(kind)
    draws = torch.rand((3, 20), generator=torch.Generator().manual_seed(7))
    rows = sample_rows(model, draws, 1 << 30, lambda _: None)
    cumulative = model(rows).logits[:, :-1].softmax(-1).cumsum(-1)
    assert (rows[:, 0] == 1).all()
    assert (
        torch.searchsorted(cumulative, draws[:, 1:, None].contiguous())[..., 0] == rows[:, 1:]
    ).float().mean() > 0.95
