import exl3_reference as reference
import pytest
import torch
from exl3_reference import FORMS, noise

import quant_exl3_kernels as kernels


def searched(targets, bits, codebook, device, beam=None):
    """Searches, checks that the result survives packing, and returns the values."""
    values, states = kernels.search_tiles(targets.to(device), bits, codebook, beam=beam)
    stored = reference.states(kernels.pack_trellis(states, bits))
    assert torch.equal(stored, states.cpu().long() & 0xFFFF)
    assert torch.equal(values.cpu(), reference.values(codebook)[stored].float())
    return values.cpu()


@pytest.mark.parametrize(("bits", "codebook"), FORMS)
def test_error_is_near_the_rate_distortion_bound(device, bits, codebook):
    targets = noise(6, 256).clamp(-3, 3) * reference.values(codebook).float().std() * (1.0 if bits < 3 else 0.85)
    relative = (searched(targets, bits, codebook, device) - targets).square().mean() / targets.var()
    assert 0.9 < relative * 4**bits < (1.3 if bits <= 5 else 1.7)


@pytest.mark.parametrize("bits", [2.5, 4, 6])
def test_it_is_as_good_as_two_exact_passes(device, bits):
    targets = noise(4, 256, seed=1) * 0.85
    found = (searched(targets, bits, "mul1", device) - targets).square().sum()
    assert found < 1.02 * sum(reference.viterbi_error(tile, bits, "mul1") for tile in targets)


@pytest.mark.parametrize("bits", kernels.RATES)
def test_a_tile_that_the_format_holds_is_found_again(device, bits):
    trellis = reference.random_weight(128, 128, bits).trellis[0, :3]
    targets = reference.values("mul1")[reference.states(trellis)].float()
    assert (searched(targets, bits, "mul1", device) - targets).square().mean() < 0.01 / 4**bits + 2e-5


@pytest.mark.parametrize("bits", [1, 3.5, 4, 8])
def test_extreme_targets_give_valid_rings(device, bits):
    targets = noise(7, 256) * 0.85
    targets[0], targets[1], targets[2], targets[3] = 0, 1e30, targets[2] * 100, torch.nan
    targets[4, 0], targets[5, 255], targets[6, 100] = torch.inf, -50, 50
    misses = (searched(targets, bits, "mul1", device) - targets).square()
    assert misses[4:].median() < 2 / 4**bits  # one outlier does not spoil its tile


@pytest.mark.parametrize(("bits", "codebook"), FORMS)
def test_a_wider_beam_comes_nearer_the_full_search(bits, codebook):
    targets = noise(8, 256).clamp(-3, 3) * reference.values(codebook).float().std() * 0.85
    narrow, wide, full = (
        (searched(targets, bits, codebook, "cpu", beam) - targets).square().sum() for beam in (24, 192, None)
    )
    assert full < wide < min(narrow, 1.35 * full)


@pytest.mark.parametrize("beam", [1, 2, 63, 4096])
@pytest.mark.parametrize("bits", [1, 3.5, 6])
def test_any_beam_gives_valid_rings_for_extreme_targets(bits, beam):
    targets = noise(4, 256)
    targets[0], targets[1], targets[2], targets[3, ::9] = 0, 1e30, torch.nan, -50
    assert searched(targets, bits, "mul1", "cpu", beam)[0].square().mean() < (1 if beam < 63 else 0.3)
    with pytest.raises(ValueError, match="from 1 to 4096"):
        kernels.search_tiles(targets, bits, beam=0)


def test_results_do_not_depend_on_the_batch(device):
    targets = noise(300 if device == "cuda" else 9, 256).to(device)
    together = kernels.search_tiles(targets, 4)[1]
    assert torch.equal(kernels.search_tiles(targets[-2:], 4)[1], together[-2:])
    assert kernels.search_tiles(targets[:0], 4)[1].shape == (0, 256)


@pytest.mark.parametrize(
    ("targets", "bits", "codebook", "message"),
    [
        (torch.zeros(2, 255), 4, "mul1", "must be 256"),
        (torch.zeros(2, 256).half(), 4, "mul1", "float32"),
        (torch.zeros(2, 256), 4.5, "mul1", "has the rates"),
        (torch.zeros(2, 256), 2.5, "mcg", "needs the mul1"),
        (torch.zeros(2, 256), 4, "lattice", "use one of"),
    ],
)
def test_bad_arguments_are_named(targets, bits, codebook, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.search_tiles(targets, bits, codebook)
