"""From ParoQuant's pairs and angles to the table that native/rotate.cu reads. These are torch operations.

A chunk's 64 pairs sit in slots, two to a lane. After each round a pair keeps one channel and sends the other to the
slot of its next partner. The last round sends them to their neighbours in x, so the lanes end in order.
"""

import torch
from torch.nn.functional import pad

from ._layout import CHUNK

RECORD_WORDS = 160


def _sides(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Of two ways to pair places off along the last axis: True at one end of every pair of both.

    Their pairs alternate around even cycles. Two steps keep the side, so the side with the least place wins.
    """
    step = second.gather(-1, first)
    least = torch.arange(first.shape[-1], device=first.device).expand_as(first)
    for _ in range(6):
        least, step = least.minimum(least.gather(-1, step)), step.gather(-1, step)
    return least < least.gather(-1, first)


def _inverse(places: torch.Tensor) -> torch.Tensor:
    numbers = torch.arange(places.shape[-1], device=places.device)
    return torch.empty_like(places).scatter_(-1, places, numbers.expand_as(places))


def _by_channel(pairs: torch.Tensor, theta: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's partner, and the angle by which it turns towards it: `[rounds, chunks, 128]`."""
    inputs = pairs.shape[1]
    numbers = torch.arange(inputs + -inputs % CHUNK, device=pairs.device)
    places = torch.cat([pairs + numbers[:inputs] // group_size * group_size, numbers[inputs:].repeat(len(pairs), 1)], 1)
    angles = pad(torch.stack([theta, -theta], -1).flatten(1).float(), (0, -inputs % CHUNK))
    positions = _inverse(places)
    partners, angles = places.gather(1, positions ^ 1) % CHUNK, angles.gather(1, positions)
    return partners.unflatten(1, (-1, CHUNK)), angles.unflatten(1, (-1, CHUNK))


def _routes(targets: torch.Tensor) -> torch.Tensor:
    """The lanes' routes, from the slot that each slot sends to. A lane must use each shuffle once, either way."""
    sources = _inverse(targets)
    neighbours = (torch.arange(CHUNK // 2, device=targets.device) ^ 1).expand_as(targets)
    by_second = _sides(neighbours, sources.gather(-1, targets ^ 1))
    crosses_out, crosses_in = by_second[..., ::2], by_second.gather(-1, sources)[..., ::2]

    def lanes(slots: torch.Tensor, crosses: torch.Tensor) -> torch.Tensor:
        own, other = slots[..., ::2] // 2, slots[..., 1::2] // 2
        return other.where(crosses, own) | own.where(crosses, other) << 5

    flags = crosses_out.long() | crosses_in.long() << 1
    return lanes(sources, crosses_in) | lanes(targets, crosses_out) << 10 | flags << 20


def table_of(scales: torch.Tensor, pairs: torch.Tensor, theta: torch.Tensor, group_size: int) -> torch.Tensor:
    """int32 `[chunks, 1 + rounds, 160]`. Channels beyond the `scales` get zero."""
    partners, angles = _by_channel(pairs, theta, group_size)
    channels = torch.arange(CHUNK, device=pairs.device).expand_as(partners[0])
    kept = _sides(partners, torch.cat([partners[1:], channels[None] ^ 1]))
    slots = [channels // 2]
    for number in reversed(range(len(partners))):
        slots.insert(0, slots[0].where(kept[number], slots[0].gather(-1, partners[number])))
    before, after = torch.stack(slots[:-1]), torch.stack(slots[1:])
    routes = _routes(after.gather(-1, _inverse(2 * before + kept)[..., ::2]))
    routes[-1] |= kept[-1, :, 1::4].long() << 22 | kept[-1, :, 3::4].long() << 23

    # A pair's first register has the channel that it kept last. To keep the other, it turns a quarter further,
    # which leaves a minus on the one that it sends. The scales start each channel with the sign that ends as plus.
    is_first = torch.cat([kept[:1], kept[:-1]])
    order, swaps = _inverse(2 * before + ~is_first), is_first & ~kept
    signs = 1 - 2 * (swaps.flip(0).cumsum(0).flip(0) % 2)
    cos, sin = angles.cos(), angles.sin() * signs * signs.gather(-1, partners)
    turns = torch.stack(
        [own.gather(-1, order[..., ::2]) for own in (cos.where(~swaps, -sin), sin.where(~swaps, cos))], -1
    )
    starts = (pad(scales.float(), (0, channels.numel() - len(scales))).view(-1, CHUNK) * signs[0]).gather(-1, order[0])

    factors = torch.cat([starts[None], turns.flatten(2)]).view(torch.int32)
    words = torch.cat([order[:1].to(torch.uint8).view(torch.int32), routes.int()])
    return torch.cat([factors, words], -1).transpose(0, 1).contiguous()
