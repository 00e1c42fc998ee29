"""How GPTQ, AWQ and compressed-tensors store one layer. docs/integer-formats.md describes them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .._errors import QuantError, log
from . import _bits
from ._integer import IntegerWeight, group_count, plain_groups

V1, V2, PLANAR, AWQ, COMPRESSED = "gptq", "gptq_v2", "gptq_p", "awq", "compressed-tensors"
_GPTQ_SUFFIXES = ("qweight", "scales", "qzeros", "g_idx")
_COMPRESSED_SUFFIXES = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
SUFFIXES = (*_GPTQ_SUFFIXES, *_COMPRESSED_SUFFIXES)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word's nibbles
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Layout:
    """What a config says about one layer."""

    name: str
    bits: int
    group_size: int
    sym: bool
    desc_act: bool = False
    word: torch.dtype = torch.int32

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the codes, the scales, the zero points and the groups."""
        return {COMPRESSED: _COMPRESSED_SUFFIXES, AWQ: _GPTQ_SUFFIXES[:3]}.get(self.name, _GPTQ_SUFFIXES)

    def words(self, values: int) -> int:
        return _bits.word_count(values, self.bits, 8 * self.word.itemsize)


class _Stored:
    def __init__(self, tensors: Mapping[str, torch.Tensor], layout: Layout) -> None:
        self._tensors, self._layout = tensors, layout
        for suffix in layout.suffixes[:2]:
            if self._get(suffix).ndim != 2 or not tensors[suffix].numel():
                raise QuantError(f"'{suffix}' has shape {list(tensors[suffix].shape)}; it must be a matrix")
        if unknown := sorted(tensors.keys() - {*layout.suffixes, "bias"}):
            raise QuantError(
                f"'{unknown[0]}' is not a tensor of a {layout.name} layer, which has {', '.join(layout.suffixes)}"
            )

    def _get(self, suffix: str) -> torch.Tensor:
        if suffix not in self._tensors:
            raise QuantError(f"the tensor '{suffix}' is missing")
        return self._tensors[suffix].detach()

    def has(self, suffix: str, dtype: torch.dtype) -> bool:
        return suffix in self._tensors and self._tensors[suffix].dtype == dtype

    def take(self, suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> torch.Tensor:
        tensor, layout = self._get(suffix), self._layout
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise QuantError(
                f"'{suffix}' is {tensor.dtype} {list(tensor.shape)}; for the config's {layout.bits} bits and "
                f"group size {layout.group_size}, it must be {dtypes[0]} {list(shape)}"
            )
        scales = self._get(layout.suffixes[1])
        if tensor.device != scales.device and not tensor.is_meta and suffix != "weight_shape":
            raise QuantError(f"'{suffix}' is on {tensor.device}, but the scales are on {scales.device}")
        if tensor.is_floating_point() and not tensor.is_meta and not tensor.isfinite().all():
            raise QuantError(f"'{suffix}' holds NaN or infinity")
        return tensor


def _sizes(tensors: Mapping[str, torch.Tensor], layout: Layout) -> tuple[int, int]:
    words, scales = (tensors[suffix] for suffix in layout.suffixes[:2])
    if layout.name == AWQ:
        return len(words), scales.shape[1]
    if layout.name == COMPRESSED:
        shape = tensors.get("weight_shape")
        known = shape is not None and shape.shape == (2,) and not shape.is_meta
        return int(shape[1]) if known and shape is not None else words.shape[1] * 32 // layout.bits, len(scales)
    groups = tensors.get("g_idx")
    return len(words) * 8 * words.itemsize // layout.bits if groups is None else groups.numel(), scales.shape[1]


def _v1_offset(words: torch.Tensor, layout: Layout, count: int, sign: int) -> torch.Tensor:
    """v1 stores zero points less 1. That is taken from whole words, so a 0 borrows from its neighbour."""
    if 32 % layout.bits:
        stream = _bits.recut(words, torch.int32, _bits.word_count(count, layout.bits))
        moved = _bits.unpack(stream, layout.bits, count) + sign & 2**layout.bits - 1
        return _bits.recut(_bits.pack(moved, layout.bits), layout.word, len(words))
    return words + sign * sum(1 << shift for shift in range(0, 8 * words.itemsize, layout.bits))


def _read_stream(words: torch.Tensor, layout: Layout, count: int) -> torch.Tensor:
    stream = _bits.recut(words, torch.int32, _bits.word_count(count, layout.bits))
    if layout.name == PLANAR and 32 % layout.bits and count % 32:
        raise QuantError(f"planes need sizes that are multiples of 32, and one is {count}")
    return _bits.from_planes(stream, layout.bits) if layout.name == PLANAR else stream


def _write_stream(stream: torch.Tensor, layout: Layout, count: int) -> torch.Tensor:
    stream = _bits.to_planes(stream, layout.bits) if layout.name == PLANAR else stream
    return _bits.recut(stream, layout.word, layout.words(count))


def _from_awq(words: torch.Tensor, outputs: int) -> torch.Tensor:
    nibbles = _bits.unpack(words.T, 4, 8 * words.shape[1]).to(torch.uint8)
    return nibbles.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)[:outputs].T


def _to_awq(values: torch.Tensor) -> torch.Tensor:
    nibbles = pad(values.to(torch.uint8), (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return _bits.pack(nibbles[..., _AWQ_ORDER].flatten(1).T, 4).T


def _read_parts(
    stored: _Stored, layout: Layout, k: int, n: int, has_zeros: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    g = group_count(k, layout.group_size)
    if layout.name == COMPRESSED:
        words = stored.take("weight_packed", (n, layout.words(k)), layout.word).T
        scales = stored.take("weight_scale", (n, g), *_FLOATS).T
        if layout.sym and not has_zeros:
            return words, scales, None
        if stored.has("weight_zero_point", torch.int8):  # early files keep them signed and unpacked
            return words, scales, stored.take("weight_zero_point", (n, g), torch.int8).T.int() + 2 ** (layout.bits - 1)
        return (
            words,
            scales,
            _bits.unpack(stored.take("weight_zero_point", (layout.words(n), g), layout.word), layout.bits, n).T,
        )
    words = stored.take("qweight", (k, layout.words(n)) if layout.name == AWQ else (layout.words(k), n), layout.word)
    scales, zeros = stored.take("scales", (g, n), *_FLOATS), stored.take("qzeros", (g, layout.words(n)), layout.word)
    if words.is_meta and scales.is_meta:  # only headers are checked, so the scales stand in for the zero points
        return words.new_empty((_bits.word_count(k, layout.bits), n), dtype=torch.int32), scales, scales
    if layout.name == AWQ:
        return _bits.pack(_from_awq(words, n), 4), scales, _from_awq(zeros, n)
    zeros = _v1_offset(zeros.T, layout, n, 1) if layout.name == V1 else zeros.T
    return _read_stream(words, layout, k), scales, _bits.unpack(_read_stream(zeros, layout, n), layout.bits, n).T


@functools.cache
def _warn_of_false_symmetry() -> None:
    log.warning("The config says that the weights are symmetric, but the stored zero points vary. They are used.")


def _checked_zeros(zeros: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
    if zeros is None or zeros.is_meta:
        return None if zeros is None or layout.sym else zeros.to(torch.uint8)
    low, high = (int(extreme) - 2 ** (layout.bits - 1) for extreme in zeros.aminmax())
    if not -(2 ** (layout.bits - 1)) <= low <= high < 2 ** (layout.bits - 1):
        raise QuantError(f"its zero points do not fit {layout.bits} bits")
    if low == high == 0:
        return None
    if layout.sym and low == high and (other := {(V1, 1): V2, (V2, -1): V1}.get((layout.name, low))):
        raise QuantError(
            f"the config says symmetric {layout.name}, but the zero points are those of {other}. "
            f'Set "format" and "checkpoint_format" to "{other}" in config.json and quantize_config.json'
        )
    if layout.sym and layout.name != AWQ:
        _warn_of_false_symmetry()
    return zeros.to(torch.uint8).contiguous()


def _checked_groups(groups: torch.Tensor, layout: Layout) -> torch.Tensor | None:
    if groups.is_meta:
        return groups.int() if layout.desc_act else None
    count = group_count(len(groups), layout.group_size)
    if groups.min() < 0 or groups.max() >= count:
        raise QuantError(f"'{layout.suffixes[3]}' names groups outside 0 to {count - 1}")
    return None if groups.int().equal(plain_groups(len(groups), layout.group_size, groups.device)) else groups.int()


def read(
    tensors: Mapping[str, torch.Tensor], layout: Layout, in_features: int | None = None, out_features: int | None = None
) -> IntegerWeight:
    """Checks a layer's stored tensors. Tensors on the meta device get every check but their values'."""
    stored = _Stored(tensors, layout)
    k, n = (given or found for given, found in zip((in_features, out_features), _sizes(tensors, layout), strict=True))
    words, scales, zeros = _read_parts(stored, layout, k, n, layout.suffixes[2] in tensors)
    if "weight_shape" in tensors:
        shape = stored.take("weight_shape", (2,), torch.int64, torch.int32)
        if not shape.is_meta and shape.tolist() != [n, k]:
            raise QuantError(f"'weight_shape' holds {shape.tolist()}; it must hold {[n, k]}")
    groups = None
    if layout.name != AWQ and (layout.suffixes[3] in tensors or (layout.desc_act and len(scales) > 1)):
        groups = _checked_groups(stored.take(layout.suffixes[3], (k,), torch.int32, torch.int64), layout)
    bias = stored.take("bias", (n,), *_FLOATS) if "bias" in tensors else None
    zeros = _checked_zeros(zeros, layout)
    return IntegerWeight(
        words.contiguous(), scales.contiguous(), zeros, groups, bias, layout.bits, layout.group_size, k
    )


def write(weight: IntegerWeight, layout: Layout) -> dict[str, torch.Tensor]:
    """The inverse of `read`, with every tensor that the layout can have. `obstacle` says whether that is wise."""
    k, n, zeros = weight.in_features, weight.out_features, weight.all_zeros()
    if layout.name == AWQ:
        parts = [_to_awq(weight.codes()), weight.scales, _to_awq(zeros)]
    elif layout.name == COMPRESSED:
        shape = torch.tensor([n, k], device=zeros.device)
        parts = [weight.words.T, weight.scales.T, _bits.pack(zeros.T, layout.bits), weight.all_groups(), shape]
    else:
        zeros = _write_stream(_bits.pack(zeros.T, layout.bits), layout, n)
        zeros = _v1_offset(zeros, layout, n, -1) if layout.name == V1 else zeros
        parts = [_write_stream(weight.words, layout, k), weight.scales, zeros.T, weight.all_groups()]
    tensors = {suffix: part.contiguous() for suffix, part in zip(layout.suffixes, parts, strict=True)}
    return tensors if weight.bias is None else tensors | {"bias": weight.bias}


def obstacle(weight: IntegerWeight, name: str) -> str | None:
    """Why a new file in that layout could not hold the weight exactly, or other programs would misread it."""
    if weight.bits not in {AWQ: (4,), COMPRESSED: range(2, 9)}.get(name, (2, 3, 4, 8)):
        return f"{name} has no {weight.bits}-bit layers; use {COMPRESSED}"
    if name in (AWQ, COMPRESSED) and weight.groups is not None:
        return f"{name} cannot hold groups in activation order (g_idx); use {V1 if weight.zeros is None else V2}"
    if name in (AWQ, COMPRESSED) and weight.in_features % max(weight.group_size, 1):
        return f"{name} needs whole groups, and {weight.group_size} does not divide {weight.in_features} inputs"
    if name == AWQ and weight.out_features % 8:
        return f"{name} needs a multiple of 8 outputs, and there are {weight.out_features}"
    if name == V1 and weight.zeros is not None:
        return f"readers disagree on asymmetric zero points in {V1}, and misread one of 0; use {V2}"
    if name != COMPRESSED and not weight.scales.half().to(weight.scales.dtype).equal(weight.scales):
        return f"{name} has float16 scales, which cannot hold these {weight.scales.dtype} ones exactly"
    return None
