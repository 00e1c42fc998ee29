"""Runs 4-bit weights on torch's own kernels, which need no other package."""

import dataclasses
import functools

import torch
from torch.nn.functional import pad

from ..formats import _bits
from ..formats._integer import IntegerWeight, require_width

_SLAB = 64
"""Every layout of these kernels repeats after so many outputs."""
_GROUPS = (256, 128, 64, 32)
_AT_ONCE = 1 << 24
# The kernels decode each weight anew for every few rows, so with more rows one decoding and a BLAS product win.
_MOST_ROWS = {"cpu": 64, "cuda": 256}


def _run_length(weight: IntegerWeight) -> int | None:
    size = weight.in_features if weight.group_size == -1 else weight.group_size
    return next((run for run in _GROUPS if size % run == 0 == weight.in_features % run), None)


def obstacle(weight: IntegerWeight, device: torch.device, dtype: torch.dtype | None) -> str | None:
    if weight.bits != 4:
        return "torch's int4 kernel takes 4 bits only"
    if not _run_length(weight):
        return "torch's int4 kernel needs groups and widths that are multiples of 32"
    if weight.groups is not None and not weight.groups.is_meta:
        plain = dataclasses.replace(weight, groups=None).all_groups()
        if not weight.groups.sort().values.equal(plain):
            return "torch's int4 kernel needs groups of equal size"
    if dtype not in (None, torch.bfloat16):  # a CPU's takes other types, but more slowly than the reference
        return "torch's int4 kernel needs the dtype bfloat16"
    on_gpu = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return None if on_gpu or device.type == "cpu" else f"torch has no int4 kernel for {device}"


def _packed(codes: torch.Tensor) -> torch.Tensor:
    """From int32 `[out, in]`."""
    if codes.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(codes.contiguous(), 2)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8).contiguous()
    return torch._convert_weight_to_int4pack(pairs, next(n for n in (8, 4, 2) if codes.shape[1] % (16 * n) == 0))


def _nibbles(packed: torch.Tensor, slabs: int) -> torch.Tensor:
    raw = packed.view(torch.uint8).view(slabs, -1)
    return torch.cat([raw & 15, raw >> 4], 1)


@functools.cache
def _places(inputs: int, device: torch.device) -> torch.Tensor:
    """Where each code of a slab `[in, 64]` lands. The layouts are not documented, so packing digits finds out."""
    with torch.inference_mode(False):
        numbers = torch.arange(inputs * _SLAB, dtype=torch.int32, device=device)
        found = torch.zeros_like(numbers)
        for shift in range(0, len(numbers).bit_length(), 4):
            found |= _nibbles(_packed(numbers.view(inputs, _SLAB).T >> shift & 15), 1)[0].int() << shift
        return found.argsort().int()


class TorchInt4:
    """Holds the codes once, in the kernel's layout, with the inputs sorted by group."""

    def __init__(self, weight: IntegerWeight) -> None:
        self._rest = dataclasses.replace(weight, words=weight.words.new_empty(0))
        self._order = None if weight.groups is None else weight.groups.argsort(stable=True)
        self._places, self._run = _places(weight.in_features, weight.words.device), _run_length(weight) or 0
        self._step = max(_AT_ONCE // weight.in_features // _SLAB, 1) * _SLAB
        parts = []
        for start in range(0, weight.out_features, self._step):
            codes = weight.codes(slice(start, start + self._step))
            codes = codes if self._order is None else codes[self._order]
            parts.append(_packed(pad(codes, (0, -codes.shape[1] % _SLAB)).T))
        self._codes = torch.cat(parts)
        # The kernel computes `scale * (code - 8) + offset`.
        runs = weight.regrouped(self._run)
        grid = torch.stack([runs.scales.float(), runs.scales.float() * (8 - runs.all_zeros().float())], -1)
        self._grid = pad(grid, (0, 0, 0, -weight.out_features % _SLAB)).bfloat16()

    def tensors(self) -> dict[str, torch.Tensor]:
        return self._rest.tensors() | {"words": self._codes}

    def _sorted_codes(self, start: int) -> torch.Tensor:
        """uint8 `[in, out]`, of one step's outputs."""
        inputs, outputs = self._rest.in_features, self._rest.out_features
        slabs = self._codes.view(-(-outputs // _SLAB), -1)[start // _SLAB : (start + self._step) // _SLAB]
        codes = _nibbles(slabs, len(slabs))[:, self._places].view(len(slabs), inputs, _SLAB)
        return codes.transpose(0, 1).flatten(1)[:, : outputs - start]

    def weight(self) -> IntegerWeight:
        parts = (self._sorted_codes(start) for start in range(0, self._rest.out_features, self._step))
        back = slice(None) if self._order is None else self._order.argsort()
        return dataclasses.replace(self._rest, words=torch.cat([_bits.pack(codes[back], 4) for codes in parts], 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rest = self._rest
        require_width(x, rest.in_features)
        rows = x.reshape(-1, rest.in_features)
        rows = rows if self._order is None else rows[:, self._order]
        learns = x.requires_grad and torch.is_grad_enabled()
        fits = x.dtype == torch.bfloat16 and x.device == self._codes.device and not learns
        with torch.autocast(x.device.type, enabled=False):
            if fits and 0 < len(rows) <= _MOST_ROWS[x.device.type]:
                product = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
                # A copy, since the GPU kernel reads its input in aligned words.
                y = product(
                    rows.detach().clone(memory_format=torch.contiguous_format),
                    self._codes,
                    self._run,
                    self._grid,
                )
                y = y[:, : rest.out_features]
            else:
                y = torch.cat(
                    [rows.float() @ self._matrix(start) for start in range(0, rest.out_features, self._step)], 1
                )
        return (
            (y if rest.bias is None else y + rest.bias)
            .to(x.dtype)
            .reshape(*x.shape[:-1], rest.out_features)
            .contiguous()
        )

    def _matrix(self, start: int) -> torch.Tensor:
        runs, columns = self._rest.regrouped(self._run), slice(start, start + self._step)
        codes = self._sorted_codes(start).float().unflatten(0, (-1, self._run))
        return (
            codes.sub_(runs.all_zeros()[:, None, columns].float())
            .mul_(runs.scales[:, None, columns].float())
            .flatten(0, 1)
        )
