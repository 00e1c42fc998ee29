from pathlib import Path

import exl3_reference as reference
import pytest
import torch
from exl3_reference import FORMS, error, noise, random_weight
from safetensors.torch import load_file

import quant_exl3_kernels as kernels

VECTORS = load_file(Path(__file__).parent / "fixtures" / "vectors.safetensors")


@pytest.mark.parametrize(("bits", "codebook"), FORMS)
def test_tiles_decode_as_exllamav3_does(device, bits, codebook):
    trellis, expected = (VECTORS[f"{codebook}.k{bits}.{part}"] for part in ("trellis", "decoded"))
    found = kernels.reconstruct(trellis.to(device), codebook).cpu()
    assert torch.equal(found.view(torch.int16), expected.view(torch.int16))
    assert torch.equal(reference.decode(trellis, codebook), expected)


@pytest.mark.parametrize("codebook", kernels.CODEBOOKS)
def test_every_state_decodes_exactly(device, codebook):
    every = torch.arange(65536).to(torch.int16).view(32, 16, 128)
    assert torch.equal(kernels.reconstruct(every.to(device), codebook).cpu(), reference.decode(every, codebook))


@pytest.mark.parametrize("codebook", kernels.CODEBOOKS)
def test_a_layer_matches_exllamav3(device, codebook):
    parts = ("trellis", "suh", "svh", "bias", "x", "y", "weight")
    *stored, x, y, matrix = (VECTORS[f"{codebook}.linear.{part}"].to(device) for part in parts)
    weight = kernels.Weight(*stored, codebook=codebook)
    assert error(kernels.linear(x, weight), y) < 1.5e-3
    assert error(kernels.dequantize(weight), matrix) < 1e-3


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 6e-4), (torch.bfloat16, 3e-3), (torch.float32, 5e-4)])
@pytest.mark.parametrize("bits", [1.5, 4, 7])
def test_dequantize_crops_padding(device, bits, dtype, limit):
    weight = random_weight(300, 200, bits, device=device)
    found = kernels.dequantize(weight, dtype)
    assert found.dtype == dtype
    assert error(found, reference.matrix(weight)) < limit


@pytest.mark.parametrize("bits", kernels.RATES)
def test_packing_inverts_unpacking(device, bits):
    trellis = random_weight(128, 256, bits, device=device).trellis
    states = kernels.unpack_trellis(trellis)
    assert torch.equal(states.cpu().long() & 0xFFFF, reference.states(trellis))
    assert torch.equal(kernels.pack_trellis(states, bits), trellis)
    assert torch.equal(kernels.pack_trellis(states ^ 0x5500, bits), trellis)  # only new bits count


def test_signs_pack_lowest_bit_first():
    values = torch.ones(32, dtype=torch.float16)
    values[[0, 15, 17]] = torch.tensor([-2.0, -0.0, -1.0]).half()
    assert kernels.pack_signs(values).tolist() == [1 - 2**15, 2]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 5e-4), (torch.bfloat16, 3e-3), (torch.float32, 1e-6)])
def test_hadamard_applies_its_scales(device, dtype, limit):
    x, pre, post = noise(3, 5, 384).to(dtype), noise(384, seed=1).half(), noise(384, seed=2).half()
    found = kernels.hadamard(x.to(device), pre.to(device), post.to(device), 0.5)
    assert found.dtype == dtype
    assert error(found, reference.rotate(x.double() * pre) * 0.5 * post) < limit
    assert error(kernels.hadamard(kernels.hadamard(x.to(device))), x) < 2 * limit


@pytest.mark.parametrize(("size", "construction"), [(4, 1), (12, 1), (44, 1), (140, 1), (12, 2), (28, 2), (76, 2)])
def test_paley_matrices_are_hadamard(size, construction):
    matrix = kernels.paley_matrix(size, construction).float()
    assert torch.equal(matrix.abs(), torch.ones(size, size))
    assert torch.equal(matrix @ matrix.T, size * torch.eye(size))


def test_paley_matrices_have_the_documented_signs():
    assert kernels.paley_matrix(4).tolist() == [[1, 1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1]]
    assert kernels.paley_matrix(12, 2)[:2, :4].tolist() == [[1, -1, 1, 1], [-1, -1, 1, -1]]


@pytest.mark.parametrize(("size", "construction"), [(16, 1), (6, 1), (0, 1), (20, 2), (16, 2)])
def test_impossible_paley_sizes_are_refused(size, construction):
    with pytest.raises(ValueError, match="prime"):
        kernels.paley_matrix(size, construction)
