"""What an operator computes. Everything here is compiled into it."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

import torch

ACTIVATIONS = ("float16", "bfloat16", "int8")
WEIGHTS = {
    **{f"{kind}{bits}": (kind, bits) for kind in ("uint", "int") for bits in (1, 2, 4, 8)},
    "nf4": ("table", 4),
    "fp4_e2m1": ("table", 4),
    "e4m3_float8": ("float", 8),
    "e5m2_float8": ("float", 8),
}
ZEROS_MODES = ("original", "rescale", "quantized")
MOST_WEIGHTS = 2**31 - 1  # the kernels index with 32 bits
MOST_FEATURES = 1 << 20
_NAME = re.compile(rf"(\d+)x(\d+)-(\w+)-(\w+)(?:-g(\d+))?(?:-({'|'.join(ZEROS_MODES)}))?(-bias)?(-fast)?-to-(\w+)")


def require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(str, allowed))}")


def require_size(name: str, value: object) -> None:
    if type(value) is not int or not 0 < value <= MOST_FEATURES or value % 16:
        raise ValueError(f"{name} is {value!r}; it must be a multiple of 16, up to {MOST_FEATURES}")


@dataclass(frozen=True)
class Config:
    """One operator, for any number of rows. The names are BitBLAS's. What it cannot build raises `ValueError`."""

    in_features: int
    out_features: int
    _: dataclasses.KW_ONLY
    A_dtype: str = "float16"
    W_dtype: str = "uint4"
    out_dtype: str | None = None
    """By default `A_dtype`, or int32 for int8."""
    group_size: int = -1
    with_scaling: bool = False
    zeros_mode: str | None = None
    """None for no zero points."""
    bias: bool = False
    fast_decoding: bool | None = None
    """Whether codes are interleaved. By default as in BitBLAS, wherever its layout loses nothing."""
    name: str = dataclasses.field(init=False, repr=False)
    """Tells all configurations apart. It is a folder's name in the cache."""

    def __post_init__(self) -> None:
        self._check_types()
        self._check_sizes()
        is_integer = self.A_dtype == "int8"
        can_interleave = self.kind in ("uint", "int") and self.bits in ((1, 2, 4) if is_integer else (2, 4))
        if self.fast_decoding and not can_interleave:
            raise ValueError(f"BitBLAS has no working fast_decoding for {self.A_dtype} x {self.W_dtype}; leave it out")
        usual = can_interleave and (self.bits < 4 if is_integer else self.A_dtype == "float16")
        # Equal operators get equal fields.
        settled = {
            "out_dtype": self.out_dtype or ("int32" if is_integer else self.A_dtype),
            "group_size": self.group_size if self.with_scaling and self.group_size != -1 else self.in_features,
            "with_scaling": bool(self.with_scaling),
            "bias": bool(self.bias),
            "fast_decoding": usual if self.fast_decoding is None else bool(self.fast_decoding),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "name", self._name())

    def _check_types(self) -> None:
        require_one_of("A_dtype", self.A_dtype, ACTIVATIONS)
        require_one_of("W_dtype", self.W_dtype, tuple(WEIGHTS))
        require_one_of("zeros_mode", self.zeros_mode, (None, *ZEROS_MODES))
        outputs = ("int32", "float32", "float16") if self.A_dtype == "int8" else (self.A_dtype, "float32")
        require_one_of(f"with {self.A_dtype} activations, out_dtype", self.out_dtype or outputs[0], outputs)
        if self.A_dtype == "int8" and (self.kind not in ("uint", "int") or self.W_dtype == "uint8"):
            raise ValueError(f"BitBLAS cannot build int8 x {self.W_dtype}: the weights must fit in int8")
        if self.A_dtype == "int8" and self.with_scaling:
            raise ValueError("BitBLAS cannot build int8 activations with_scaling; scale the output instead")
        if self.zeros_mode and self.kind != "uint":
            raise ValueError(f"BitBLAS cannot build {self.W_dtype} with zero points; only uint weights have them")
        if self.zeros_mode and not self.with_scaling:
            raise ValueError("BitBLAS cannot build zero points without scales; set with_scaling")

    def _check_sizes(self) -> None:
        require_size("in_features", self.in_features)
        require_size("out_features", self.out_features)
        if self.in_features * self.out_features > MOST_WEIGHTS:
            raise ValueError(f"the layer is {self.in_features} -> {self.out_features}; the limit is 2^31 - 1 weights")
        size = self.group_size
        if type(size) is not int or (size != -1 and (size <= 0 or size % 8 or self.in_features % size)):
            raise ValueError(
                f"group_size is {size!r}; it must be -1, or a multiple of 8 that divides {self.in_features} inputs"
            )

    @property
    def kind(self) -> str:
        return WEIGHTS[self.W_dtype][0]

    @property
    def bits(self) -> int:
        return WEIGHTS[self.W_dtype][1]

    @property
    def output_type(self) -> torch.dtype:
        return getattr(torch, self.out_dtype or self.A_dtype)

    def _name(self) -> str:
        parts = [
            f"{self.in_features}x{self.out_features}",
            self.A_dtype,
            self.W_dtype,
            self.with_scaling and f"g{self.group_size}",
            self.zeros_mode,
            self.bias and "bias",
            self.fast_decoding and "fast",
            f"to-{self.out_dtype}",
        ]
        return "-".join(part for part in parts if isinstance(part, str))

    @classmethod
    def from_name(cls, name: str) -> Self:
        if not (match := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r} is not an operator's name, such as {cls(4096, 1024).name}")
        inputs, outputs, activations, weights, group, zeros, bias, fast, out = match.groups()
        return cls(
            int(inputs),
            int(outputs),
            A_dtype=activations,
            W_dtype=weights,
            out_dtype=out,
            group_size=int(group or -1),
            with_scaling=bool(group),
            zeros_mode=zeros,
            bias=bool(bias),
            fast_decoding=bool(fast),
        )

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor that the operator reads, besides its input."""
        k, n, dtype = self.in_features, self.out_features, getattr(torch, self.A_dtype)
        groups = k // self.group_size
        found: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"qweight": ((n, k * self.bits // 8), torch.int8)}
        if self.with_scaling:
            found["scales"] = (n, groups), dtype
        if self.zeros_mode:
            packed = (groups, n * self.bits // 8), torch.int8
            found["zeros"] = packed if self.zeros_mode == "quantized" else ((n, groups), dtype)
        if self.bias:
            found["bias"] = (n,), dtype
        return found
