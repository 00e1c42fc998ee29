"""The trellis search."""

import torch

from . import _devices, _native
from ._format import Codebook, codebook_code, half_bits_of, require_dtype, require_last_dimension


def search_tiles(
    targets: torch.Tensor, bits: float, codebook: Codebook = "mul1", *, beam: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile, a ring of states whose values are nearest to it in squared error.

    `targets` is float32 `[..., 256]`, in ring order and scaled to about the codebook's RMS. Targets
    beyond +-4 count as +-4. Returns the float32 values and the int16 states, both of that shape.

    With a `beam` from 1 to 4096, a CPU keeps only so many paths, for less time and more error. A GPU ignores it.
    """
    half_bits = half_bits_of(bits)
    code = codebook_code(codebook, half_bits)
    require_dtype("targets", targets, torch.float32)
    require_last_dimension("targets", targets, 256)
    if beam is not None and (type(beam) is not int or not 1 <= beam <= 4096):
        raise ValueError(f"beam is {beam!r}; it must be a whole number from 1 to 4096")
    targets = targets.detach().contiguous()
    values, states = torch.empty_like(targets), torch.empty_like(targets, dtype=torch.int16)
    tiles, device = targets.numel() // 256, targets.device
    job = (targets.data_ptr(), values.data_ptr(), states.data_ptr(), tiles, half_bits, code)
    with _devices.entered(device):
        if tiles and targets.is_cuda:
            blocks = min(tiles, _devices.gpu(device).multiprocessors)
            history = targets.new_empty(blocks * _native.cuda_search_history_bytes(half_bits), dtype=torch.uint8)
            counter = targets.new_zeros((), dtype=torch.int64)
            _native.cuda_search(*job, history.data_ptr(), counter.data_ptr(), blocks, _devices.stream_of(device))
        elif tiles and beam:
            _native.cpu_search_pruned(*job, beam, torch.get_num_threads())
        elif tiles:
            _native.cpu_search(*job, _devices.current_instruction_set(), torch.get_num_threads())
    return values, states
