"""What can be stored, and that it comes back the same."""

import random
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_checkpoint import CheckpointError, Run, _codec

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    KEYS | st.floats() | st.integers(2**62, 2**200),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)


def through_disk(folder, value):
    with Run(folder, {}) as run:
        run.commit(value)
    with Run(folder, {}) as run:
        return run.restore()


def through_codec(value):
    return _codec.decode(_codec.encode(value, lambda _: None), lambda _: None)


@given(VALUES)
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
def test_nested_values_keep_their_types(value):
    assert repr(through_codec(value)) == repr(value)


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(1, 3), st.booleans()), min_size=1, max_size=4))
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
def test_views_of_one_storage_stay_views(cuts):
    base = torch.arange(72.0).view(12, 6)
    views = [base[start::step].T if turned else base[start::step, 1:] for start, step, turned in cuts]
    copies = through_codec(views)
    for tensors in (views, copies):
        for number, tensor in enumerate(tensors):
            tensor += 100**number
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(views, copies, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_arrays_and_odd_values(tmp_path, device):
    weight = torch.nn.Parameter(torch.randn(4, 4, device=device))
    value = {
        "tied": [weight, weight, weight.detach().view(torch.int16)[1]],
        "tensors": [
            torch.tensor(3, device=device),
            torch.empty(0, 3),
            torch.tensor([True, False]),
            torch.randn(3).bfloat16().expand(2, 3),
            torch.randn(3, dtype=torch.complex64).conj(),
        ],
        "other": [{1, 2}, frozenset("a"), OrderedDict(b=1), torch.Size([2]), torch.float16, torch.device("cpu")],
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(1.5), np.zeros((0, 2)), np.array(2.0), "\udce9"],
    }
    found = through_disk(tmp_path, value)
    assert repr(found) == repr(value)
    first, second, bits = found["tied"]
    assert first is second
    bits.zero_()
    assert first[1].tolist() == [0] * 4


def test_a_small_view_does_not_store_its_whole_storage(tmp_path):
    assert through_disk(tmp_path, torch.arange(1 << 20)[5000:5003]).tolist() == [5000, 5001, 5002]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 50_000


def test_training_goes_on_exactly(tmp_path):
    def train(until, folder):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        with Run(folder, {}) as run:
            if state := run.restore():
                model.load_state_dict(state["model"])
                optimizer.load_state_dict(state["optimizer"])
            for step in range(state["step"] if state else 0, until):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().sum().backward()
                optimizer.step()
                run.commit({"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
        return model[0].weight

    train(2, tmp_path / "cut")
    assert torch.equal(train(5, tmp_path / "cut"), train(5, tmp_path / "whole"))


def draws(device="cpu"):
    return random.gauss(), np.random.standard_normal(), torch.rand(1).item(), torch.rand(1, device=device).item()


@pytest.mark.parametrize("device", DEVICES)
def test_generators_go_on_where_they_were(tmp_path, device):
    own = random.Random(1), np.random.default_rng(2), np.random.RandomState(3), torch.Generator(device).manual_seed(4)

    def own_draws(a, b, c, d):
        return a.random(), b.random(), c.rand(), torch.rand(1, generator=d, device=device).item()

    draws(device), own_draws(*own)
    with Run(tmp_path, {}) as run:
        run.commit(own)
        expected = draws(device), own_draws(*own)
        restored = run.restore()
    assert (draws(device), own_draws(*restored)) == expected
    with Run(tmp_path, {}, generators=False) as run:
        run.restore()
    assert draws(device) != expected[0]


def test_no_generator_is_applied_if_one_is_invalid(tmp_path, monkeypatch):
    from quant_checkpoint import _generators

    state_of = _generators.state_of
    short = "torch", ("cpu", torch.zeros(3, dtype=torch.uint8))
    monkeypatch.setattr(_generators, "state_of", lambda g: short if isinstance(g, torch.Generator) else state_of(g))
    with Run(tmp_path, {}) as run:
        run.commit(1)
        random.random()
        before = random.getstate()
        with pytest.raises(CheckpointError, match="cannot rebuild"):
            run.restore()
    assert random.getstate() == before


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, object()]}, r"state\['a'\]\[1\], a object"),
        (defaultdict(list), "a defaultdict"),
        (np.array([None]), "a ndarray"),
        (torch.eye(2).to_sparse(), "sparse_coo"),
        (torch.empty(2, device="meta"), "on meta"),
        (LOOP, "contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named_and_costs_nothing(tmp_path, value, message):
    with Run(tmp_path, {}) as run:
        run.commit("good")
        with pytest.raises(CheckpointError, match=message):
            run.commit(value)
        assert run.restore() == "good"
