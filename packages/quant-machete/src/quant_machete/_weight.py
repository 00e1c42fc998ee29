"""A prepacked weight: checking what it is made from, packing it, and getting that back."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from . import _layout
from ._layout import CHUNK, STRIP, TILE, rounded_up

MOST_FEATURES = 1 << 20
AT_ONCE = 1 << 24
FLOATS = torch.float16, torch.bfloat16, torch.float32


class Portable(NamedTuple):
    """The tensors that `prepack` takes."""

    qweight: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    g_idx: torch.Tensor | None
    bias: torch.Tensor | None


def _width(bits: int) -> int:
    return 4 if bits <= 4 else 8


def _groups_in_chunk(group_size: int) -> int:
    return CHUNK // group_size if 0 < group_size < CHUNK else 1


def _groups_of(inputs: torch.Tensor, group_size: int) -> torch.Tensor:
    return inputs * 0 if group_size == -1 else inputs // group_size


def _item_bytes(bits: int, group_size: int, has_zeros: bool) -> int:
    return TILE * (CHUNK * _width(bits) // 8 + _groups_in_chunk(group_size) * (4 if has_zeros else 2))


def packed_bytes(in_features: int, out_features: int, bits: int, group_size: int, has_zeros: bool) -> int:
    """The memory of a prepacked weight, without its bias and input order."""
    items = rounded_up(in_features, CHUNK) // CHUNK * rounded_up(out_features, STRIP) // TILE
    return items * _item_bytes(bits, group_size, has_zeros)


def complete(tensor: torch.Tensor) -> None:
    """The kernels read weights early, while the kernel before them still runs, so those must be complete."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


@dataclass(frozen=True, eq=False)
class Weight:
    """Made by `prepack`. Its layout is for this release's kernels alone: to save it, `unpack` it."""

    items: torch.Tensor
    order: torch.Tensor | None
    """With `g_idx`, the inputs sorted by group."""
    bias: torch.Tensor | None
    """float32."""
    in_features: int
    out_features: int
    bits: int
    group_size: int
    form: tuple[int, ...]
    """As the kernels take it."""
    dtypes: tuple[torch.dtype, ...]
    """Of the scales and the bias that were given."""

    def __post_init__(self) -> None:
        complete(self.items)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device | str) -> Self:
        items, order, bias = (None if t is None else t.to(device) for t in (self.items, self.order, self.bias))
        return dataclasses.replace(self, items=items, order=order, bias=bias)  # type: ignore[arg-type]

    def unpack(self) -> Portable:
        """Exactly what was prepacked. `zeros` come back as uint8, and `g_idx` as int32, or None if it was in order."""
        k, n, width, groups, zero, bfloat = self.form
        code_bytes, numbers = TILE * CHUNK * width // 8, torch.arange(k, device=self.items.device)
        back = numbers if self.order is None else self.order.argsort()
        parts = self.items[..., :code_bytes].split(max(AT_ONCE // (k * STRIP), 1))
        qweight = torch.cat(
            [_layout.qweight_of(_layout.restore_codes(part, width)[back], self.bits) for part in parts], 1
        )
        firsts = numbers[:: k if self.group_size == -1 else self.group_size] // (CHUNK // groups)
        scales, *zeros = (
            _layout.restore_groups(t)[firsts, :n] for t in self.items[..., code_bytes:].split(32 * groups, -1)
        )
        return Portable(
            qweight[:, :n].contiguous(),
            scales.view(torch.bfloat16 if bfloat else torch.float16).to(self.dtypes[0]).contiguous(),
            zeros[0].to(torch.uint8).contiguous() if zero < 0 else None,
            None if self.order is None else _groups_of(back, self.group_size).int(),
            None if self.bias is None else self.bias.to(self.dtypes[1]),
        )


def _narrowed(scales: torch.Tensor) -> torch.Tensor | None:
    if scales.dtype in (torch.float16, torch.bfloat16) or scales.is_meta:
        return scales
    return next((own for own in (scales.half(), scales.bfloat16()) if own.to(scales.dtype).equal(scales)), None)


def unsupported_reason(
    bits: int, group_size: int, *, scales: torch.Tensor | None = None, g_idx: torch.Tensor | None = None
) -> str | None:
    """Why such a layer cannot be prepacked, or None if it can."""
    if type(bits) is not int or not 2 <= bits <= 8:
        return f"bits is {bits!r}; it must be a whole number from 2 to 8"
    if type(group_size) is not int or not (group_size in (-1, 32, 64) or (group_size > 0 and group_size % CHUNK == 0)):
        return f"group_size is {group_size!r}; it must be 32, 64, a multiple of 128, or -1 for one group"
    if scales is not None and _narrowed(scales) is None:
        return f"its {scales.dtype} scales fit neither float16 nor bfloat16 exactly"
    if g_idx is not None and not g_idx.is_meta:
        in_order = _groups_of(torch.arange(len(g_idx), device=g_idx.device), group_size)
        if not g_idx.long().sort().values.equal(in_order):
            return f"g_idx must give each group {group_size} inputs, and the last one the rest"
    return None


def require(
    name: str,
    tensor: torch.Tensor | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes):
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be {dtypes[0]} {list(shape)}")
    if tensor is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but qweight is on {device}")
    if tensor is not None and tensor.is_floating_point() and not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")


def _checked_size(given: Portable, bits: int, group_size: int, in_features: int | None) -> tuple[int, int]:
    qweight, scales, zeros, g_idx, bias = given
    if reason := unsupported_reason(bits, group_size):
        raise ValueError(reason)
    if qweight.ndim != 2:
        raise ValueError(f"qweight has shape {list(qweight.shape)}; it must be [in * bits / 32, out]")
    k = in_features if in_features is not None else len(qweight) * 32 // bits if g_idx is None else g_idx.numel()
    n, device = qweight.shape[1], qweight.device
    if not (0 < k <= MOST_FEATURES and 0 < n <= MOST_FEATURES):
        raise ValueError(f"the layer is {k} -> {n}; each size must be from 1 to {MOST_FEATURES}")
    grid = 1 if group_size == -1 else -(-k // group_size), n
    require("qweight", qweight, (-(-k * bits // 32), n), (torch.int32,), device)
    require("scales", scales, grid, FLOATS, device)
    require("zeros", zeros, grid, (torch.uint8, torch.int16, torch.int32, torch.int64), device)
    require("g_idx", g_idx, (k,), (torch.int32, torch.int64), device)
    require("bias", bias, (n,), FLOATS, device)
    if zeros is not None and not 0 <= int(zeros.min()) <= int(zeros.max()) < 2**bits:
        raise ValueError(f"zeros must be from 0 to {2**bits - 1}: one for each group and output, not packed")
    if reason := unsupported_reason(bits, group_size, scales=scales, g_idx=g_idx):
        raise ValueError(reason)
    return k, n


@torch.no_grad()
def prepack(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    g_idx: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    bits: int,
    group_size: int,
    in_features: int | None = None,
) -> Weight:
    """Packs `W[k, n] = scales[j, n] * (code[k, n] - zeros[j, n])`, with `j = g_idx[k]`, on the tensors' device.

    `qweight` is GPTQ's: int32 `[in * bits / 32, out]`. `scales` and `zeros` are `[groups, out]`.
    Without `zeros`, each is `2 ** (bits - 1)`. `in_features` is needed only if the last word is not full.
    """
    k, n = _checked_size(Portable(qweight, scales, zeros, g_idx, bias), bits, group_size, in_features)
    width, groups, device = _width(bits), _groups_in_chunk(group_size), qweight.device
    order = None if g_idx is None or (g_idx.diff() >= 0).all() else g_idx.argsort(stable=True).int()
    narrow = _narrowed(scales)
    assert narrow is not None
    shape = (
        rounded_up(n, STRIP) // STRIP,
        rounded_up(k, CHUNK) // CHUNK,
        4,
        _item_bytes(bits, group_size, zeros is not None),
    )
    items, code_bytes = torch.empty(shape, dtype=torch.uint8, device=device), TILE * CHUNK * width // 8
    step = max(AT_ONCE // (k * STRIP), 1)
    for part, columns in zip(items.split(step), qweight.split(step * STRIP, 1), strict=True):
        codes = _layout.codes_of(columns, bits, k)
        part[..., :code_bytes] = _layout.arrange_codes(codes if order is None else codes[order], width)
    # Groups larger than a chunk are repeated in each. Padding meets only zeros of x, so any scale serves it.
    sources = _groups_of(torch.arange(0, shape[1] * CHUNK, CHUNK // groups, device=device).clamp_max(k - 1), group_size)
    grids = [narrow] if zeros is None else [narrow, zeros.to(torch.int16)]
    items[..., code_bytes:] = torch.cat([_layout.arrange_groups(grid[sources], groups) for grid in grids], -1)
    form = k, n, width, groups, 2 ** (bits - 1) if zeros is None else -1, int(narrow.dtype == torch.bfloat16)
    wide_bias = None if bias is None else bias.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return Weight(
        items, order, wide_bias, k, n, bits, group_size, form, (scales.dtype, (scales if bias is None else bias).dtype)
    )
