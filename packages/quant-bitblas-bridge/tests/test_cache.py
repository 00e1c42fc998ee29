"""Operators on disk."""

import dataclasses
import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest

import quant_bitblas_bridge as bridge
from quant_bitblas_bridge import Config, _store
from quant_bitblas_bridge._store import Compiled, Kernel

CONFIG = Config(64, 32, group_size=32, with_scaling=True)
KERNEL = Kernel("4 8", "kernel", ["A", "B", "C", "Scale", "m"], [8, 4, 1], 8, 1, 0, b"code" * 20)
OPERATOR = Compiled(CONFIG, [80], [13, 1], "0.1.0.post1", None, {1: KERNEL, 16: KERNEL})


def test_a_cache_of_the_first_format_opens_wherever_it_is_copied(cache):
    shutil.copytree(Path(__file__).parent / "fixtures" / "cache-1", cache)
    assert _store.find(CONFIG, 80, 13010) == OPERATOR


def test_the_folder_is_read_at_each_lookup_and_is_never_the_current_one(tmp_path, monkeypatch):
    _store.write(OPERATOR, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, value in {"QUANT_BITBLAS_CACHE": "", "XDG_CACHE_HOME": ".", "HOME": str(tmp_path / "home")}.items():
        monkeypatch.setenv(name, value)
    assert bridge.cache_folder() == Path.home() / ".cache/quant/bitblas"
    for folder, expected in ((tmp_path, OPERATOR), (None, None)):
        bridge.set_cache_folder(folder)
        assert _store.find(CONFIG, 80, 13010) == expected


@pytest.mark.parametrize(
    ("gpu", "driver", "expected"),
    [(80, 13000, 1), (86, 13000, 2), (89, 13000, 1), (80, 12080, 3), (90, 13010, 1), (90, 13000, 3), (90, 12000, None)],
)
def test_the_operator_that_suits_the_gpu_and_its_driver_is_found(cache, gpu, driver, expected):
    changes = [{}, {"tuned_on": "A100"}, {"architectures": [86], "cuda": [13, 2]}, {"cuda": [12, 8]}]
    operators = [dataclasses.replace(OPERATOR, **change) for change in changes]
    for operator in operators:
        _store.write(operator, cache)
    assert _store.find(CONFIG, gpu, driver) == (expected and operators[expected])
    assert _store.find(dataclasses.replace(CONFIG, bias=True), gpu, driver) is None


def test_damage_is_never_loaded(cache):
    path, generator = _store.write(OPERATOR, cache), random.Random(0)
    whole, refused = path.read_bytes(), 0
    for _ in range(400):
        place = generator.randrange(len(whole))
        rest = (
            b""
            if generator.random() < 0.2
            else bytes([whole[place] ^ 1 << generator.randrange(8)]) + whole[place + 1 :]
        )
        path.write_bytes(whole[:place] + rest)
        try:
            assert _store.read(path) == OPERATOR
        except ValueError:
            refused += 1
    assert refused > 250


@pytest.mark.parametrize("header", ["[]", "{}", "[" * 60000, " " * 70000, '{"kernels": {}, "config": 1}'], ids=len)
def test_a_bad_file_is_reported_once_and_the_wheel_s_is_used(cache, caplog, header):
    with zipfile.ZipFile(path := _store.write(OPERATOR, cache), "w") as archive:
        archive.writestr("operator.json", header)
    _store.write(OPERATOR, _store.SHIPPED)
    assert [_store.find(CONFIG, 80, 13010) for _ in range(2)] == [OPERATOR] * 2
    assert caplog.text.count(f"{path} is not used") == 1


def test_a_file_in_another_operator_s_folder_is_refused(cache):
    path, other = _store.write(OPERATOR, cache), dataclasses.replace(CONFIG, out_features=16)
    path.parent.rename(path.parent.with_name(other.name))
    assert _store.find(other, 80, 13010) is None


def test_a_failed_write_keeps_the_old_file(cache, monkeypatch):
    path = _store.write(OPERATOR, cache)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        _store.write(dataclasses.replace(OPERATOR, kernels={1: KERNEL}), cache)
    assert (list(path.parent.iterdir()), _store.read(path)) == ([path], OPERATOR)
