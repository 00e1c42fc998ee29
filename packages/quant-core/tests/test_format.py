import hashlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import FIXTURES

from quant_core.formats import _trellis

VECTORS = load_file(FIXTURES / "vectors.safetensors")


@pytest.mark.parametrize("name", [key.removesuffix(".decoded") for key in VECTORS if key.endswith(".decoded")])
def test_tiles_decode_bit_for_bit(name):
    found = _trellis.decode(VECTORS[f"{name}.trellis"], name.partition(".")[0])
    assert torch.equal(found, VECTORS[f"{name}.decoded"].float())


@pytest.mark.parametrize(
    ("codebook", "digest"), [("3inst", "ad88de2dcff5bb05"), ("mcg", "95383563929baa9d"), ("mul1", "bc48d02cb1c14939")]
)
def test_whole_codebooks_match_exllamav3(codebook, digest):
    table = _trellis.codebook_values(codebook, torch.device("cpu")).half()
    assert hashlib.sha256(table.numpy().tobytes()).hexdigest().startswith(digest)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(_trellis.RATES), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2**32))
def test_any_bits_survive_unpacking_and_packing(bits, bands, across, seed):
    shape = (bands, across, int(16 * bits))
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, generator=torch.Generator().manual_seed(seed))
    states = _trellis.unpack(trellis)
    assert torch.equal(_trellis.pack(states.to(torch.int16), bits), trellis)
    assert torch.equal(_trellis.to_tiles(_trellis.from_tiles(states)), states)
