import dataclasses
import datetime
import enum
import fractions
import functools
import re
import threading

import numpy as np
import pytest
import torch

from quant_checkpoint import CheckpointError, Mismatch, Run, environment
from quant_checkpoint._identity import flatten


class Mode(enum.IntEnum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass
class Inner:
    mode: Mode = Mode.FAST


@dataclasses.dataclass
class Settings:
    rate: float = 4
    inner: Inner = dataclasses.field(default_factory=Inner)
    verbose: bool = dataclasses.field(default=False, compare=False)


class Scale:
    def __init__(self, by):
        self.by, self.me = by, self

    def __call__(self, x):
        return x * self.by


def adder(amount):
    return lambda x: x + amount


def test_a_mismatch_names_the_fields_and_keeps_the_run(tmp_path):
    with Run(tmp_path, {"settings": Settings(), "seed": 0}) as run:
        run.commit("work")
    with pytest.raises(Mismatch) as refusal, Run(tmp_path, {"settings": Settings(3, Inner(Mode.SLOW)), "new": 1}):
        pass
    assert set(refusal.value.fields) == {"settings.rate", "settings.inner.mode", "seed", "new"}
    for words in ("settings.rate was 4 and is 3", "seed was 0 and is absent", "remove that folder to start afresh"):
        assert words in str(refusal.value)
    with Run(tmp_path, {"seed": 0, "settings": Settings(4.0, verbose=True)}) as run:
        assert run.restore() == "work"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([0, n]).bfloat16()[1:],
        lambda n: torch.zeros(2, 0, n),
        lambda n: np.full(3, n),
        lambda n: {"a", n, (n, "b")},
        lambda n: {(1, n): None},
        lambda n: [float("nan"), [[]] * n],
        lambda n: re.compile("a" * n),
        lambda n: (lambda x: x + 1) if n == 1 else (lambda x: x - 1),
        lambda n: lambda x, y=n: x + y,
        adder,
        lambda n: fractions.Fraction(1, n),
        lambda n: datetime.timedelta(n),
        lambda n: functools.partial(round, ndigits=n),
        lambda n: Scale(n),
        lambda n: Scale(n).__call__,
        lambda n: torch.nn.LeakyReLU(n),
        lambda n: [torch.relu, torch.tanh][n - 1],
        lambda n: [np.sin, np.cos][n - 1],
        lambda n: torch.Generator().manual_seed(n),
    ],
)
def test_equal_values_match_and_others_do_not(make):
    assert flatten(make(1)) == flatten(make(1)) != flatten(make(2))


def test_a_path_stands_for_its_content(tmp_path):
    for name, content in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights.bin").write_text(content)
    (tmp_path / "link").symlink_to(tmp_path / "a/weights.bin")
    assert flatten(tmp_path / "a") == flatten(tmp_path / "b") != flatten(tmp_path / "c")
    assert flatten(tmp_path / "link") == flatten(tmp_path / "b/weights.bin")
    with pytest.raises(CheckpointError, match=r"data stands for the content of .*absent"):
        flatten({"data": tmp_path / "absent"})


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(CheckpointError, match=r"rows\[0\], a generator"):
        flatten({"rows": [(x for x in "ab")]})
    with pytest.raises(CheckpointError, match="a lock"):
        flatten(threading.Lock())
    with pytest.raises(CheckpointError, match="over 100 deep"):
        flatten(functools.reduce(lambda inner, _: [inner], range(200), 0))


def test_the_environment():
    found = environment(["torch", "no-such-package"], ["cpu"])
    assert torch.__version__.startswith(found["torch"])
    assert found["no-such-package"] is None
    assert found["devices"] == [f"cpu {torch.backends.cpu.get_cpu_capability()}"]
