"""A run keeps each tensor on the right device. This needs no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import build, save, token_ids

import quant_core
from quant_core.pipeline import _blas


@pytest.mark.parametrize(
    ("kind", "dtype", "method"), [("qwen3", torch.float16, "EXL3"), ("gpt_oss", torch.bfloat16, "GPTQ")]
)
def test_every_pass_runs_on_a_second_device(tmp_path, kind, dtype, method):
    source, out = save(build(kind).to(dtype), tmp_path / "in"), tmp_path / "out"
    script = Path(__file__).with_name("second_device.py")
    result = subprocess.run([sys.executable, script, source, out, method, "4.2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    with torch.no_grad():
        original, found = (
            quant_core.load(x, "cpu", "float32")(token_ids()).logits.log_softmax(-1) for x in (source, out)
        )
    assert (original.exp() * (original - found)).sum(-1).mean() < 0.1


@pytest.mark.parametrize("reported_exact", [True, False])
def test_the_faster_library_keeps_float32_and_the_setting_comes_back(monkeypatch, reported_exact):
    monkeypatch.setattr(_blas, "_mkl_is_slow", lambda: True)
    if not reported_exact:
        monkeypatch.setattr(_blas, "_products_are_exact", lambda: False)
    settings, x = torch.backends.mkldnn.matmul, torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    before = settings.fp32_precision
    with _blas.fastest_float32(torch.device("cpu")):
        torch.testing.assert_close(x @ x.T, (x.double() @ x.T.double()).float(), atol=1e-3, rtol=0)
        assert reported_exact or settings.fp32_precision == before
    assert settings.fp32_precision == before
