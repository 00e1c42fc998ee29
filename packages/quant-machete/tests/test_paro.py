"""ParoQuant's table, and its kernel against float64."""

import itertools

import pytest
import torch
from machete_cases import ParoLayer, needs_gpu, poisoned  # noqa: F401

from quant_machete import ParoWeight, _rotate

FORMS = [(512, 128, 8), (576, 128, 3), (224, 32, 1), (187, 64, 16)]


def as_the_lanes_do(x, table):
    """Follows native/rotate.cu, for one row."""
    factors, words = table[..., :128].view(torch.float32).unflatten(-1, (32, 4)), table[..., 128:]
    channels = torch.nn.functional.pad(x, (0, -len(x) % 128), value=5).view(-1, 128)
    v = channels.gather(1, words[:, 0].contiguous().view(torch.uint8).long()).view(-1, 32, 4) * factors[:, 0]
    kept, sent = v[..., ::2], v[..., 1::2]
    for number in range(1, table.shape[1]):
        cos, sin, route = factors[:, number, :, ::2], factors[:, number, :, 1::2], words[:, number, :, None].long()
        kept, sent = cos * kept + sin * sent, cos * sent - sin * kept
        sent = sent.flip(-1).where(route >> 20 & 1 == 1, sent).gather(1, torch.cat([route, route >> 5], -1) & 31)
        sent = sent.flip(-1).where(route >> 21 & 1 == 1, sent)
    both, is_reversed = torch.stack([kept, sent], -1), torch.cat([route >> 22, route >> 23], -1) & 1 == 1
    return both.flip(-1).where(is_reversed[..., None], both).flatten()


@pytest.mark.parametrize(("k", "group_size", "rounds"), FORMS)
def test_the_table_routes_every_channel(k, group_size, rounds):
    layer = ParoLayer(k, 16, group_size, rounds, device="cpu")
    x, width = torch.randn(k), layer.weight.inner.in_features
    assert torch.allclose(as_the_lanes_do(x, layer.weight.table)[:width], x @ layer.turned.float(), atol=1e-5)
    assert layer.weight.table.nbytes == ParoWeight.packed_bytes(width, rounds)


def test_what_cannot_run_is_named():
    layer = ParoLayer(192, 16, 64, device="cpu")
    scales, pairs, theta = layer.rotation
    for given, options, message in [
        ((scales, pairs, theta), {"group_size": 128}, "last group shorter than 128"),
        ((scales, pairs, theta), {"group_size": 16}, "32, 64 or 128"),
        ((scales, pairs, theta), {"in_features": 128}, "from 129 to 192"),
        ((scales, pairs[:0], theta[:0]), {}, "0 rounds"),
        ((scales, pairs // 2, theta), {}, "once in every round"),
        ((scales, pairs, theta[1:]), {}, "theta is"),
        ((scales / 0, pairs, theta), {}, "NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            ParoWeight.prepack(layer.weight.inner, *given, **{"group_size": 64} | options)


@needs_gpu
@pytest.mark.parametrize(("k", "group_size", "rounds"), [*FORMS, (4096, 128, 64)])
def test_the_rotation_rounds_once_either_way(k, group_size, rounds):
    layer = ParoLayer(k, 16, group_size, rounds)
    rows, dtypes = (1, 3, 4, 5, 16, 17, 70, 2049), (torch.float16, torch.bfloat16, torch.float32)
    for count, dtype, is_back in itertools.product(rows, dtypes, (False, True)):
        matrix = layer.turned.T if is_back else layer.turned
        x = torch.randn(count, len(matrix), device="cuda").to(dtype)
        y, expected = _rotate.rotate(x, layer.weight.table, *matrix.shape, None, is_back), x.double() @ matrix
        assert ((y - expected).abs() <= torch.finfo(dtype).eps / 2 * expected.abs() + 1e-5).all(), (count, dtype)
        layer.check(x) if not is_back else None
