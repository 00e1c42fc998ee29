"""QQQ: 4-bit weights that widen to int8, for int8 activations. docs/qqq-paro.md describes the layout."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from . import _bits
from ._checks import FLOATS, checked, matrix_shape, require_exactly
from ._integer import require_width

NAME = "qqq"
SUFFIXES = ("B", "s_channel", "s_group")
GROUP = 128
INPUT_STEP, OUTPUT_STEP = 16, 64
"""Other sizes are padded, which only we read."""
_DECODED_AT_ONCE = 1 << 24


def padded(inputs: int, outputs: int) -> tuple[int, int]:
    return inputs + -inputs % INPUT_STEP, outputs + -outputs % OUTPUT_STEP


def _nibble_order(grouped: bool) -> list[int]:
    """Which of a word's eight codes each nibble holds."""
    return [0, 2, 4, 6, 1, 3, 5, 7] if grouped else [4, 0, 5, 1, 6, 2, 7, 3]


@dataclass(frozen=True)
class QqqWeight:
    """The stored tensors. What its methods give is in the model's order, with the padding."""

    words: torch.Tensor
    s_channel: torch.Tensor
    s_group: torch.Tensor
    """Empty with one group."""
    bias: torch.Tensor | None
    in_features: int
    out_features: int

    @property
    def is_grouped(self) -> bool:
        return self.s_group.numel() > 0

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = dict(zip(SUFFIXES, (self.words, self.s_channel, self.s_group), strict=True))
        return tensors if self.bias is None else tensors | {"bias": self.bias}

    def codes(self) -> torch.Tensor:
        """uint8 `[in, out]`. 8 stands for zero."""
        order = _nibble_order(self.is_grouped)
        nibbles = _bits.unpack(self.words.reshape(1, -1), 4, 8).to(torch.uint8)[[order.index(i) for i in range(8)]]
        # A word's place is (input / 16, output / 64, output % 8, input / 4 % 4, output / 16 % 4).
        codes = nibbles.view(2, 4, len(self.words), -1, 8, 4, 4).permute(2, 5, 1, 3, 6, 0, 4)
        codes = codes.reshape(INPUT_STEP * len(self.words), -1)
        return codes if self.is_grouped else codes ^ 8

    def group_scales(self) -> torch.Tensor | None:
        """`[in / 128, out]`, in units of the channel scales. With one group, it is 16 throughout."""
        return self.s_group.unflatten(1, (-1, 8, 8)).mT.flatten(1) if self.is_grouped else None

    def channel_scales(self) -> torch.Tensor:
        return self.s_channel.reshape(-1, 4, 4, 2).transpose(1, 2).flatten()

    def integers(self) -> torch.Tensor:
        """The int8 weight, as float32."""
        signed, scales = self.codes().float().sub_(8), self.group_scales()
        if scales is None:
            return signed.mul_(16)
        return signed.unflatten(0, (-1, GROUP)).mul_(scales[:, None]).round_().clamp_(-128, 127).flatten(0, 1)

    def matrix(self) -> torch.Tensor:
        """float32 `[in, out]`, without the padding."""
        return self.integers().mul_(self.channel_scales())[: self.in_features, : self.out_features]

    def _columns(self, start: int, count: int) -> "QqqWeight":
        s_group = self.s_group[:, start : start + count] if self.is_grouped else self.s_group
        words, s_channel = self.words[:, 2 * start : 2 * (start + count)], self.s_channel[:, start : start + count]
        return QqqWeight(words, s_channel, s_group, None, self.in_features, s_channel.shape[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Computed in float32, returned in `x`'s dtype. Gradients pass straight through the rounding."""
        require_width(x, self.in_features)
        step = max(_DECODED_AT_ONCE // self.in_features // OUTPUT_STEP, 1) * OUTPUT_STEP
        with torch.autocast(x.device.type, enabled=False):
            unit = x.detach().float().abs().amax(-1, keepdim=True) / 127
            steps = x.float() / torch.where(unit == 0, 1, unit)
            steps = steps.detach().round() + (steps - steps.detach())
            parts = [self._columns(start, step) for start in range(0, self.out_features, step)]
            y = torch.cat([steps @ part.integers()[: self.in_features] for part in parts], -1)
            y = (y * unit * self.channel_scales())[..., : self.out_features]
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def in_stored_order(channel_scales: torch.Tensor) -> torch.Tensor:
    return pad(channel_scales, (0, -len(channel_scales) % OUTPUT_STEP)).view(-1, 4, 4, 2).transpose(1, 2).reshape(1, -1)


def pack(
    codes: torch.Tensor, group_scales: torch.Tensor | None, channel_scales: torch.Tensor, bias: torch.Tensor | None
) -> QqqWeight:
    """From what a weight's methods give, with or without the padding."""
    (inputs, outputs), (k, n) = codes.shape, padded(*codes.shape)
    codes = pad(codes, (0, n - outputs, 0, k - inputs), value=8)
    if group_scales is None:
        codes, s_group = codes ^ 8, codes.new_empty(0, dtype=torch.float16)
    else:
        s_group = pad(group_scales, (0, n - outputs)).unflatten(1, (-1, 8, 8)).mT.flatten(1)
    nibbles = codes.reshape(-1, 4, 4, n // OUTPUT_STEP, 4, 2, 8).permute(5, 2, 0, 3, 6, 1, 4).reshape(8, -1)
    words = _bits.pack(nibbles[_nibble_order(group_scales is not None)], 4).view(-1, 2 * n)
    return QqqWeight(words, in_stored_order(channel_scales), s_group, bias, inputs, outputs)


def read(
    tensors: Mapping[str, torch.Tensor], in_features: int | None = None, out_features: int | None = None
) -> QqqWeight:
    """The tensors alone say whether there are groups."""
    require_exactly(tensors, SUFFIXES, NAME)
    rows, columns = matrix_shape(tensors, "B")
    inputs, outputs = in_features or INPUT_STEP * rows, out_features or columns // 2
    (k, n), s_group = padded(inputs, outputs), tensors["s_group"]
    groups = (k // GROUP * (k % GROUP == 0), n) if s_group.numel() else tuple(s_group.shape)
    return QqqWeight(
        checked(tensors, "B", (k // INPUT_STEP, 2 * n), torch.int32),
        checked(tensors, "s_channel", (1, n), *reversed(FLOATS)),
        checked(tensors, "s_group", groups, *FLOATS),
        checked(tensors, "bias", (outputs,), *FLOATS) if "bias" in tensors else None,
        inputs,
        outputs,
    )
