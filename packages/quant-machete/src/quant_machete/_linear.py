"""A module around a prepacked weight."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from ._products import matmul
from ._weight import Portable, Weight, prepack


class Linear(nn.Module):
    """Moving it moves the weight, and casting it changes nothing. Its state dict holds the portable tensors."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        if not isinstance(weight, Weight):
            raise ValueError(f"Linear takes a Weight, not a {type(weight).__name__}; call matmul with that")
        self.packed = weight
        self.in_features, self.out_features = weight.in_features, weight.out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return matmul(x, self.packed)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.packed = self.packed.to(fn(self.packed.items.new_empty(0)).device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: t for name, t in self.packed.unpack()._asdict().items() if t is not None})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        old = self.packed
        given = {key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in given if name not in Portable._fields]
        needed = [
            "qweight",
            "scales",
            *["zeros"] * (old.form[4] < 0),
            *["g_idx"] * (old.order is not None),
            *["bias"] * (old.bias is not None),
        ]
        if absent := [prefix + name for name in needed if name not in given]:
            missing_keys += absent
            return
        tensors = {name: given[name].to(old.items.device) for name in Portable._fields if name in given}
        try:
            new = prepack(**tensors, bits=old.bits, group_size=old.group_size, in_features=old.in_features)
            if new.out_features != old.out_features:
                raise ValueError(f"qweight has {new.out_features} outputs; it must have {old.out_features}")
            self.packed = new
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")

    def extra_repr(self) -> str:
        return (
            f"{self.in_features} -> {self.out_features}, bits={self.packed.bits}, group_size={self.packed.group_size}"
        )
