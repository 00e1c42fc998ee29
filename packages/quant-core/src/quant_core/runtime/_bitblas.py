"""Runs integer weights on quant-bitblas-bridge's operators, each of which is compiled for one shape and dtype."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import _kernels
from .._errors import QuantError, log
from ..formats import _bits
from ..formats._integer import IntegerWeight, require_width
from ._gradient import frozen_product

DTYPES = (torch.float16, torch.bfloat16)
_AT_ONCE = 1 << 24


def _bridge() -> Any:
    return _kernels.find("bitblas").module


def _width(bits: int) -> int:
    return next(width for width in (2, 4, 8) if bits <= width)


def operator(weight: IntegerWeight, dtype: torch.dtype) -> Any:
    """Raises `ValueError` if there can be none. Both dtypes read the same codes and zero points."""
    width = _width(weight.bits)
    return _bridge().Config(
        weight.in_features,
        weight.out_features,
        A_dtype=str(dtype).removeprefix("torch."),
        W_dtype=f"uint{width}",
        group_size=min(weight.group_size, weight.in_features),
        with_scaling=True,
        zeros_mode="quantized",
        bias=weight.bias is not None,
        fast_decoding=width < 8,
    )


def _survives(scales: torch.Tensor, dtype: torch.dtype) -> bool:
    """The operator takes scales in its own dtype."""
    return scales.is_meta or bool((scales.to(dtype).float() - scales).abs().max() <= scales.abs().max() / 128)


def misfit(weight: IntegerWeight, dtype: torch.dtype | None) -> str | None:
    """Why no operator could run it."""
    if dtype not in (None, *DTYPES):
        return "BitBLAS needs the dtype float16 or bfloat16"
    try:
        operator(weight, dtype or DTYPES[0])
    except ValueError as error:
        return f"for BitBLAS, {error}"
    if dtype and not _survives(weight.scales, dtype):
        return f"BitBLAS needs scales that {dtype} can hold"
    if weight.groups is not None and not weight.groups.is_meta:
        plain = dataclasses.replace(weight, groups=None).all_groups()
        if not weight.groups.sort().values.equal(plain):
            return "BitBLAS needs groups of equal size"
    return None


def obstacle(weight: IntegerWeight, device: torch.device, dtype: torch.dtype | None, may_generate: bool) -> str | None:
    if problem := _kernels.find("bitblas").unavailable_reason(device) or misfit(weight, dtype):
        return problem
    if any(_bridge().is_at_hand(operator(weight, own), device) for own in ([dtype] if dtype else DTYPES)):
        return None
    if not may_generate:
        return "BitBLAS's operator is not at hand; make it with: quant operators MODEL"
    return (problem := _bridge().generator_problem()) and f"its operator is not at hand, and {problem}"


def memory_bytes(weight: IntegerWeight) -> int:
    k, n, groups = weight.in_features, weight.out_features, len(weight.scales)
    others = sum(tensor.nbytes for tensor in (weight.scales, weight.groups, weight.bias) if tensor is not None)
    return (k + groups) * n * _width(weight.bits) // 8 + others


def generate(operators: Iterable[Any], **options: Any) -> list[Path]:
    """Those that are not at hand, with a progress bar."""
    bars: list[Any] = []

    def progress(done: int, total: int, operator: Any) -> None:
        if not bars:
            log.warning("Generating %d BitBLAS operators into %s. This is done once.", total, _bridge().cache_folder())
            bars.append(tqdm(total=total, unit="operator", leave=False))
        bars[0].update(done - bars[0].n)
        bars[0].set_description(operator.name)

    try:
        return _bridge().generate(operators, progress=progress, **options)
    except (RuntimeError, ValueError) as error:
        raise QuantError(f"cannot generate BitBLAS's operators: {error}") from error
    finally:
        for bar in bars:
            bar.close()


class Bitblas:
    """Holds the codes once, with the inputs sorted by group. Inputs of a dtype without an operator expand them."""

    def __init__(self, weight: IntegerWeight, dtype: torch.dtype | None, may_generate: bool) -> None:
        self._matmul, self._dequantize, self._may_generate = _bridge().matmul, _bridge().dequantize, may_generate
        self._outline, self._bias = weight.to(torch.device("meta")), weight.bias
        self._layout, self._scales = operator(weight, DTYPES[0]), weight.scales.T.contiguous()
        self._order = None if weight.groups is None else weight.groups.argsort(stable=True).int()
        step = max(_AT_ONCE // weight.in_features, 1)
        codes = torch.cat([weight.codes(slice(n, n + step)).byte().T for n in range(0, weight.out_features, step)])
        self._words = _bridge().pack(codes if self._order is None else codes[:, self._order], self._layout)
        words = _bits.pack(weight.all_zeros().T, self._layout.bits).T.contiguous()
        self._zeros = words.view(-1).view(torch.int8).view(len(words), -1)
        self._operands: dict[torch.dtype, tuple[Any, ...] | None] = {}
        for own in [dtype] if dtype else DTYPES:
            if dtype or _bridge().is_at_hand(operator(weight, own), self._words.device):
                self._prepare(own)

    def _prepare(self, dtype: torch.dtype) -> None:
        self._operands[dtype] = None
        if dtype in DTYPES and _survives(self._scales, dtype):
            config, device = operator(self._outline, dtype), self._words.device
            if not _bridge().is_at_hand(config, device):
                if not self._may_generate:
                    return
                generate([config], device=device, tune=False)
            with torch.inference_mode(False):
                bias = None if self._bias is None else self._bias.to(dtype)
                self._operands[dtype] = config, self._words, self._scales.to(dtype), self._zeros, bias

    def tensors(self) -> dict[str, torch.Tensor]:
        held = {"words": self._words, "scales": self._scales, "zeros": self._zeros, "order": self._order}
        return {name: tensor for name, tensor in (held | {"bias": self._bias}).items() if tensor is not None}

    def weight(self) -> IntegerWeight:
        outline, codes = self._outline, _bridge().unpack(self._words, self._layout).T
        back = None if self._order is None else self._order.argsort()
        zeros = _bits.unpack(self._zeros.view(torch.int32).T, self._layout.bits, outline.out_features).T
        return dataclasses.replace(
            outline,
            words=_bits.pack(codes if back is None else codes[back], outline.bits),
            scales=self._scales.T.contiguous(),
            zeros=None if outline.zeros is None else zeros.byte().contiguous(),
            groups=None if back is None else (back // self._layout.group_size).int(),
            bias=self._bias,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        require_width(x, self._outline.in_features)
        if x.dtype not in self._operands and not torch.compiler.is_compiling():
            self._prepare(x.dtype)
        x = x if self._order is None else x.index_select(-1, self._order)
        if operands := self._operands.get(x.dtype):
            return self._matmul(x, *operands)
        return frozen_product(x, self._expanded, self._matrix)

    def _matrix(self) -> torch.Tensor:
        return self._dequantize(self._layout, self._words, self._scales, self._zeros).T

    def _expanded(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y = x.float() @ self._matrix()
        return (y if self._bias is None else y + self._bias).to(x.dtype)
