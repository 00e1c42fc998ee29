"""A prepacked QQQ weight: 4-bit codes that widen to int8."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch

from . import _layout
from ._layout import CHUNK, STRIP, TILE, rounded_up
from ._weight import AT_ONCE, FLOATS, MOST_FEATURES, complete, require

_MOST_INPUTS = 1 << 17  # int32 holds that many products of 127 and -128
_CODE_BYTES = TILE * CHUNK // 2


def _clamps(codes: torch.Tensor, group_scales: torch.Tensor) -> bool:
    ends = torch.stack(codes.unflatten(0, (-1, CHUNK)).aminmax(dim=1)).float().sub_(8).mul_(group_scales).round_()
    return bool(ends.clamp(-128, 127).ne(ends).any())


@dataclass(frozen=True, eq=False)
class QqqWeight:
    """Made by `QqqWeight.prepack`. Its layout is for this release's kernels alone: to save it, `unpack` it."""

    items: torch.Tensor
    channel_scales: torch.Tensor
    """float32, as the bias is."""
    bias: torch.Tensor | None
    in_features: int
    out_features: int
    form: tuple[int, ...]
    """As the kernels take it: the sizes, whether it has groups, and whether any weight is clamped."""
    dtypes: tuple[torch.dtype, ...]
    """Of the channel scales and the bias that were given."""

    def __post_init__(self) -> None:
        complete(self.items)

    @staticmethod
    def unsupported_reason(in_features: int, out_features: int, group_scales: torch.Tensor | None = None) -> str | None:
        """Why such a layer cannot be prepacked, or None if it can. It reads no values."""
        k, n = in_features, out_features
        if k % TILE or n % TILE or not (0 < k <= _MOST_INPUTS and 0 < n <= MOST_FEATURES):
            return f"the layer is {k} -> {n}; it must be multiples of {TILE}, up to {_MOST_INPUTS} -> {MOST_FEATURES}"
        if group_scales is not None and k % CHUNK:
            return f"its {k} inputs leave a last group shorter than {CHUNK}"
        if group_scales is not None and group_scales.dtype != torch.float16:
            return f"its group scales are {group_scales.dtype}; they must be float16"
        return None

    @staticmethod
    def packed_bytes(in_features: int, out_features: int, has_groups: bool) -> int:
        """Its memory, without a bias."""
        items = rounded_up(in_features, CHUNK) // CHUNK * rounded_up(out_features, STRIP) // TILE
        return items * (_CODE_BYTES + 2 * TILE * has_groups) + 4 * out_features

    @classmethod
    def prepack(
        cls,
        codes: torch.Tensor,
        group_scales: torch.Tensor | None,
        channel_scales: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> Self:
        """Packs uint8 `codes [in, out]`, of which 8 stands for zero, on their device.

        The int8 weight is `(code - 8) * group_scales[k // 128, n]`, rounded to even and clamped. Without
        `group_scales`, each is 16.
        """
        if codes.ndim != 2 or codes.dtype != torch.uint8:
            raise ValueError(f"codes is {codes.dtype} {list(codes.shape)}; it must be uint8 [in, out]")
        (k, n), device = codes.shape, codes.device
        if reason := cls.unsupported_reason(k, n, group_scales):
            raise ValueError(reason)
        require("group_scales", group_scales, (k // CHUNK, n), (torch.float16,), device)
        require("channel_scales", channel_scales, (n,), FLOATS[::-1], device)
        require("bias", bias, (n,), FLOATS, device)
        if int(codes.max()) > 15:
            raise ValueError("codes must be from 0 to 15: one for each input and output, not packed")
        item_bytes, step = _CODE_BYTES + 2 * TILE * (group_scales is not None), max(AT_ONCE // (k * STRIP), 1)
        items = codes.new_empty((rounded_up(n, STRIP) // STRIP, rounded_up(k, CHUNK) // CHUNK, 4, item_bytes))
        for part, columns in zip(items.split(step), codes.split(step * STRIP, 1), strict=True):
            part[..., :_CODE_BYTES] = _layout.arrange_codes(columns, 4, for_int8=True)
        form = k, n, 0, 0
        if group_scales is not None:
            items[..., _CODE_BYTES:] = _layout.arrange_groups(group_scales.detach(), 1)
            form = k, n, 1, int(_clamps(codes, group_scales.detach()))

        def wide(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)

        dtypes = channel_scales.dtype, (channel_scales if bias is None else bias).dtype
        return cls(items, wide(channel_scales), None if bias is None else wide(bias), k, n, form, dtypes)

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
        """Exactly what was prepacked."""
        k, n, has_groups, _ = self.form
        parts = self.items[..., :_CODE_BYTES].split(max(AT_ONCE // (k * STRIP), 1))
        codes = torch.cat([_layout.restore_codes(part, 4, for_int8=True) for part in parts], 1)
        scales = _layout.restore_groups(self.items[..., _CODE_BYTES:]) if has_groups else None
        return (
            codes[:k, :n].contiguous(),
            None if scales is None else scales[:, :n].contiguous().view(torch.float16),
            self.channel_scales.to(self.dtypes[0], copy=True),
            None if self.bias is None else self.bias.to(self.dtypes[1], copy=True),
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device | str) -> Self:
        return dataclasses.replace(self, **{name: t.to(device) for name, t in self.tensors().items()})  # type: ignore[arg-type]
