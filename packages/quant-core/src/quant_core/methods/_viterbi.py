"""The tile search: the kernel package's where there is one, and otherwise plain torch."""

import functools

import torch

from .. import _kernels
from .._errors import log
from ..formats._trellis import Codebook, codebook_values, position_ends

_WARM_UP = 48
_CPU = torch.device("cpu")


def search(
    targets: torch.Tensor, bits: float, codebook: Codebook, beam: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 tiles `[T, 256]` in ring order -> the values and int16 states of their nearest rings."""
    kernels = _kernels.find("exl3")
    if reason := kernels.unavailable_reason(targets.device):
        _announce(reason, on_cpu=kernels.module is not None)
        if kernels.module is None:
            return reference_search(targets, bits, codebook)
    values, states = kernels.module.search_tiles(targets.to(_CPU) if reason else targets, bits, codebook, beam=beam)
    return values.to(targets.device), states.to(targets.device)


@functools.cache
def _announce(reason: str, on_cpu: bool) -> None:
    log.warning(
        "The tile search runs %s, which is many times slower: %s", "on the CPU" if on_cpu else "in torch", reason
    )


def reference_search(targets: torch.Tensor, bits: float, codebook: Codebook) -> tuple[torch.Tensor, torch.Tensor]:
    values = codebook_values(codebook, targets.device)
    new_bits = position_ends(bits, _CPU)[:2].diff(prepend=torch.zeros(1, dtype=torch.int32, device=_CPU)).tolist()
    found = []
    for tiles in targets.split(4 if targets.is_cpu else 64):  # 257 sets of costs are kept for each
        costs = tiles.new_zeros((len(tiles), 1 << 16 - new_bits[0]))
        seam = _best_path(tiles, range(-_WARM_UP, _WARM_UP), costs, None, values, new_bits)[:, _WARM_UP] >> new_bits[0]
        only_seam = torch.full_like(costs, torch.inf).scatter_(1, seam[:, None], 0)
        found.append(_best_path(tiles, range(256), only_seam, seam, values, new_bits))
    states = torch.cat(found)
    return values[states], states.to(torch.int16)


def _best_path(
    tiles: torch.Tensor,
    positions: range,
    costs: torch.Tensor,
    end: torch.Tensor | None,
    values: torch.Tensor,
    new_bits: list[int],
) -> torch.Tensor:
    """Viterbi's algorithm. A state leaves the node of its high bits and enters that of its low bits."""
    history = []
    for i in positions:
        history.append(costs)
        miss = values.view(-1, 1 << new_bits[i % 2]) - tiles[:, i, None, None]
        costs = torch.addcmul(costs[:, :, None], miss, miss).view(len(tiles), 1 << new_bits[1 - i % 2], -1).amin(1)
    node = costs.argmin(1) if end is None else end
    path = []
    for i in reversed(positions):
        entering = node[:, None] + torch.arange(0, 1 << 16, 1 << 16 - new_bits[1 - i % 2], device=node.device)
        total = history.pop().gather(1, entering >> new_bits[i % 2]) + (values[entering] - tiles[:, i, None]) ** 2
        path.append(entering.gather(1, total.argmin(1, keepdim=True))[:, 0])
        node = path[-1] >> new_bits[i % 2]
    return torch.stack(path[::-1], 1)
