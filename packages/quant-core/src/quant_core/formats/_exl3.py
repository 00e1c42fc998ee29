"""The tensors of one EXL3 linear: checking them, and the reference forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .._errors import QuantError
from ._trellis import BLOCK, MULTIPLIERS, RATES, TILE, Codebook, decode, padded, rotate, rotate_both

SUFFIXES = ("trellis", "suh", "svh", "su", "sv", "bias", "mcg", "mul1")
MARKED: tuple[Codebook, ...] = ("mcg", "mul1")


@dataclass(frozen=True)
class Exl3Weight:
    """`W = diag(suh) H Q H diag(svh)`, as `[in, out]` and padded to multiples of 128."""

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    bias: torch.Tensor | None
    codebook: Codebook
    in_features: int
    out_features: int

    @property
    def bits(self) -> float:
        return self.trellis.shape[2] / TILE

    def tensors(self) -> dict[str, torch.Tensor]:
        """What is stored, by suffix."""
        stored = {"trellis": self.trellis, "suh": self.suh, "svh": self.svh}
        if self.bias is not None:
            stored["bias"] = self.bias
        if self.codebook in MARKED:
            stored[self.codebook] = torch.tensor(_marker(self.codebook), dtype=torch.int32, device=self.trellis.device)
        return stored

    def matrix(self) -> torch.Tensor:
        """float32 `[in_features, out_features]`."""
        whole = rotate_both(decode(self.trellis, self.codebook)) * self.suh[:, None] * self.svh
        return whole[: self.in_features, : self.out_features]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Computed in float32, returned in `x`'s dtype."""
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise QuantError(f"the input has shape {list(x.shape)}; its last dimension must be {self.in_features}")
        with torch.autocast(x.device.type, enabled=False):
            extended = torch.nn.functional.pad(x.float(), (0, len(self.suh) - self.in_features))
            y = rotate(rotate(extended * self.suh) @ decode(self.trellis, self.codebook)) * self.svh
        return (y if self.bias is None else y + self.bias)[..., : self.out_features].to(x.dtype).contiguous()


def _marker(codebook: Codebook) -> int:
    return MULTIPLIERS[codebook] - (1 << 32)


def _take(
    tensors: Mapping[str, torch.Tensor], suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype
) -> torch.Tensor:
    if suffix not in tensors:
        raise QuantError(f"the tensor '{suffix}' is missing")
    tensor = tensors[suffix]
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise QuantError(f"'{suffix}' is {tensor.dtype} {list(tensor.shape)}; it must be {dtypes[0]} {list(shape)}")
    if tensor.device != tensors["trellis"].device:
        raise QuantError(f"'{suffix}' is on {tensor.device}, but the trellis is on {tensors['trellis'].device}")
    return tensor


def _floats(tensors: Mapping[str, torch.Tensor], suffix: str, length: int, *dtypes: torch.dtype) -> torch.Tensor:
    vector = _take(tensors, suffix, (length,), *dtypes).detach().half()
    if not vector.is_meta and not vector.isfinite().all():
        raise QuantError(f"'{suffix}' holds values that are not finite in float16")
    return vector


def _scales(tensors: Mapping[str, torch.Tensor], suffix: str, length: int) -> torch.Tensor:
    legacy = suffix.removesuffix("h")
    if suffix in tensors or legacy not in tensors:
        return _floats(tensors, suffix, length, torch.float16)
    words = _take(tensors, legacy, (length // 16,), torch.int16)
    return (1 - 2 * (words[:, None] >> torch.arange(16, device=words.device) & 1)).flatten().half()


def _codebook(tensors: Mapping[str, torch.Tensor]) -> Codebook:
    marked = [codebook for codebook in MARKED if codebook in tensors]
    if len(marked) > 1:
        raise QuantError("it has both the 'mcg' and the 'mul1' marker, and can have one codebook only")
    for codebook in marked:
        marker = _take(tensors, codebook, (), torch.int32)
        if not marker.is_meta and int(marker) != _marker(codebook):
            raise QuantError(f"the marker '{codebook}' holds {int(marker)}; it must hold {_marker(codebook)}")
    return marked[0] if marked else "3inst"


def read(tensors: Mapping[str, torch.Tensor], in_features: int | None, out_features: int | None) -> Exl3Weight:
    """Checks a layer's stored tensors. Tensors on the meta device get every check but their values'."""
    if "trellis" not in tensors:
        raise QuantError("the tensor 'trellis' is missing")
    if unknown := sorted(set(tensors) - set(SUFFIXES)):
        raise QuantError(f"'{unknown[0]}' is not a tensor of an EXL3 layer, which has {', '.join(SUFFIXES)}")
    shape = tensors["trellis"].shape
    if len(shape) != 3 or shape[2] / TILE not in RATES or any(not size or size * TILE % BLOCK for size in shape[:2]):
        raise QuantError(
            f"'trellis' has shape {list(shape)}; it must be [in / 16, out / 16, 16 * bits], "
            "with sizes padded to 128 and 1 to 8, 1.5, 2.5 or 3.5 bits"
        )
    inputs = shape[0] * TILE if in_features is None else in_features
    outputs = shape[1] * TILE if out_features is None else out_features
    k, n = padded(inputs), padded(outputs)
    trellis = _take(tensors, "trellis", (k // TILE, n // TILE, shape[2]), torch.int16)
    codebook = _codebook(tensors)
    if shape[2] % TILE and codebook != "mul1":
        raise QuantError(f"a rate of {shape[2] / TILE} bits exists only with the 'mul1' marker, which is missing")
    bias = _floats(tensors, "bias", n, torch.float16, torch.bfloat16, torch.float32) if "bias" in tensors else None
    return Exl3Weight(trellis, _scales(tensors, "suh", k), _scales(tensors, "svh", n), bias, codebook, inputs, outputs)
