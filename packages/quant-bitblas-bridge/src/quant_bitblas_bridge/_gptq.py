"""Reads the tensors of a GPTQ layer, as AutoGPTQ and GPTQModel hold them."""

import warnings
from typing import Any, NamedTuple

import torch


class Unpacked(NamedTuple):
    codes: torch.Tensor
    """uint8 `[out, in]`, with the inputs sorted by group."""
    scales: torch.Tensor
    zeros: torch.Tensor
    """uint8. Both are `[out, groups]`."""
    order: torch.Tensor | None
    """With act-order, the input that each column of `codes` is for."""


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(len(words), -1)


def _fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Each row is a stream of bits, lowest first. Eight values fill `bits` bytes."""
    runs = _bytes(words)[:, : count * bits // 8].unflatten(1, (-1, bits))
    fields = []
    for start in range(0, 8 * bits, bits):
        byte, shift = divmod(start, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << 8 - shift
        fields.append(field.bitwise_and_(2**bits - 1))
    return torch.stack(fields, -1).flatten(1)


def _zeros(qzeros: torch.Tensor, bits: int, count: int, version: int) -> torch.Tensor:
    stored, middle = _fields(qzeros, bits, count), 2 ** (bits - 1)
    if bits > 1 and (stored == middle - (version == 2)).all():
        other = "repack_from_gptq" if version == 2 else "repack_from_gptq_v2"
        message = f"these zero points are those of a symmetric layer in GPTQ's format v{3 - version}; use {other}"
        warnings.warn(message, stacklevel=5)
    if version == 2:
        return stored
    if 8 % bits:
        return (stored + 1) & 2**bits - 1
    # v1 subtracted from whole words, so a zero point of 0 has borrowed from its neighbour.
    ones = int.from_bytes(bytes([255 // (2**bits - 1)] * qzeros.itemsize), "little", signed=True)
    return _fields(qzeros + ones, bits, count)


def _tensor(module: Any, name: str, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor := getattr(module, name, None), torch.Tensor):
        raise ValueError(f"the GPTQ module has no tensor {name!r}")
    if name != "scales" and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise ValueError(f"the GPTQ module's {name} is {tensor.dtype}; it must hold integers")
    return tensor.detach().to(device)


def _order(g_idx: torch.Tensor, inputs: int, group_size: int) -> torch.Tensor | None:
    plain = torch.arange(inputs, device=g_idx.device) // group_size
    groups, order = g_idx.long().sort(stable=True)
    if not groups.equal(plain):
        raise ValueError(f"g_idx must give each of {inputs // group_size} groups {group_size} inputs")
    return None if g_idx.long().equal(plain) else order.int()


def read(
    module: Any, version: int, bits: int, inputs: int, outputs: int, group_size: int, device: torch.device
) -> Unpacked:
    """A module that says which version its zero points are in, as GPTQModel's do, is believed."""
    qweight, scales, qzeros = (_tensor(module, name, device) for name in ("qweight", "scales", "qzeros"))
    groups = inputs // group_size
    for name, tensor, shape in (
        ("qweight", qweight, (-(-inputs * bits // (8 * qweight.itemsize)), outputs)),
        ("scales", scales, (groups, outputs)),
        ("qzeros", qzeros, (groups, -(-outputs * bits // (8 * qzeros.itemsize)))),
    ):
        if tensor.shape != shape:
            raise ValueError(
                f"the GPTQ module's {name} has shape {list(tensor.shape)}; "
                f"{inputs} -> {outputs} at {bits} bits in groups of {group_size} needs {list(shape)}"
            )
    if version == 1 and callable(declared := getattr(module, "qzero_format", None)):
        version = 2 if declared() == 2 else 1
    has_groups = isinstance(g_idx := getattr(module, "g_idx", None), torch.Tensor) and g_idx.numel()
    order = _order(_tensor(module, "g_idx", device), inputs, group_size) if has_groups else None
    codes = _fields(qweight.T, bits, inputs)
    codes = codes if order is None else codes.index_select(1, order)
    return Unpacked(codes, scales.T, _zeros(qzeros, bits, outputs, version).T, order)
