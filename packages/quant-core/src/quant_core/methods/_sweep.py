"""Rounds one input's weights at a time, and passes each error on to the inputs that are still to come.

This is GPTQ (Frantar et al., 2022), in the equivalent LDLQ form of QuIP (Chee et al., 2023), which
needs no inverse. All outputs, and a batch of matrices, move together. On a GPU, the steps of one
block of inputs are recorded once as a CUDA graph, so neither Python nor launches set the pace.
"""

import functools
from collections.abc import Callable

import torch

BLOCK = 128
_PANEL = 16


def feedback_matrix(hessian: torch.Tensor, order: torch.Tensor) -> torch.Tensor | None:
    """For inputs in `order`, how much of each earlier error each one takes. None if it does not factor."""
    backwards = order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards])
    if failed or not factor.div_(factor.diagonal().clone()).sum().isfinite():
        return None
    factor.diagonal().zero_()
    return factor.T.flip(0, 1)


class _Block:
    """Buffers that stay in place, as a graph needs. Each is `[batch, input, output]`."""

    def __init__(self, like: torch.Tensor) -> None:
        batch, _, outputs = like.shape
        self.values, self.errors, self.scales, self.lows, self.highs = like.new_empty((5, batch, BLOCK, outputs))
        self.feedback = like.new_empty((batch, BLOCK, BLOCK))

    def round(self) -> None:
        """`values` go from targets to codes less their zero points, and `errors` from weights to errors."""
        rows = zip(
            *(t.split(1, 1) for t in (self.values, self.errors, self.scales, self.lows, self.highs)), strict=True
        )
        for i, (value, error, scale, low, high) in enumerate(rows):
            value.div_(scale).round_().clamp_(low, high)
            error.addcmul_(value, scale, value=-1)
            end = (i // _PANEL + 1) * _PANEL
            if i + 1 < end:
                self.values[:, i + 1 : end].addcmul_(self.feedback[:, i + 1 : end, i, None], error)
            elif end < BLOCK:
                self.values[:, end : end + _PANEL].baddbmm_(
                    self.feedback[:, end : end + _PANEL, :end], self.errors[:, :end]
                )


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _recorded(block: _Block) -> Callable[[], None]:
    device = block.values.device
    stream, graph = _recording_stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        block.values[:, :_PANEL].baddbmm_(block.feedback[:, :_PANEL], block.errors)  # cuBLAS sets itself up
        graph.capture_begin(capture_error_mode="thread_local")
        block.round()
        graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay


def sweep(
    weights: torch.Tensor,
    feedback: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    groups: torch.Tensor,
    bits: int,
) -> torch.Tensor:
    """uint8 codes for `weights` `[batch, in, out]`, whose inputs are in order and a multiple of `BLOCK`.

    `groups` `[batch, in]` index `scales` and `zeros` `[batch, groups, out]`. `weights` become the errors.
    """
    block = _Block(weights)
    round_block = _recorded(block) if weights.is_cuda else block.round
    codes = torch.empty_like(weights, dtype=torch.uint8)
    members = torch.arange(len(weights), device=weights.device)[:, None]
    for start in range(0, weights.shape[1], BLOCK):
        rows = slice(start, start + BLOCK)
        torch.baddbmm(weights[:, rows], feedback[:, rows, :start], weights[:, :start], out=block.values)
        block.errors.copy_(weights[:, rows])
        block.feedback.copy_(feedback[:, rows, rows])
        block.scales.copy_(scales[members, groups[:, rows]])
        torch.neg(zeros[members, groups[:, rows]], out=block.lows)
        torch.add(block.lows, 2**bits - 1, out=block.highs)
        round_block()
        weights[:, rows] = block.errors
        codes[:, rows] = block.values.sub_(block.lows)
    return codes
