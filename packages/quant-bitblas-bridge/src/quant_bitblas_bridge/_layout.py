"""BitBLAS's weight layout, and the slow, obvious decoder that operators are checked against."""

import torch

from ._config import Config

TABLES = {
    # NormalFloat's quantiles, from QLoRA (Dettmers et al., 2023).
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    # BitBLAS's own type of this name: a sign and three bits of exponent.
    "fp4_e2m1": tuple(sign * 2.0 ** (e - 7) * (e > 0) for sign in (1, -1) for e in range(8)),
}
FLOAT8 = {"e4m3_float8": torch.float8_e4m3fn, "e5m2_float8": torch.float8_e5m2}


def stored_order(config: Config) -> list[int]:
    """A thread decodes 16 bytes of activations' worth of codes at once. This is the order in which it finds them."""
    if config.A_dtype != "int8":
        return [0, 2, 4, 6, 1, 3, 5, 7] if config.fast_decoding else list(range(8))
    if not config.fast_decoding:
        return list(range(16))
    if config.bits == 1:
        return [4 * field + lane for lane in (0, 2, 1, 3) for field in range(4)]
    fields = 8 // config.bits
    return [
        word + 4 * field + lane for word in range(0, 16, 4 * fields) for lane in range(4) for field in range(fields)
    ]


def to_bytes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 codes to int8, along the last axis and lowest bits first."""
    fields = codes.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    packed = fields[0].clone(memory_format=torch.contiguous_format)
    for index, field in enumerate(fields[1:], 1):
        packed |= field << index * bits
    return packed.view(torch.int8)


def from_bytes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    raw = packed.view(torch.uint8)
    return torch.stack([raw >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def _reordered(codes: torch.Tensor, order: list[int]) -> torch.Tensor:
    if order == sorted(order):
        return codes
    runs = codes.unflatten(-1, (-1, len(order)))
    return torch.stack([runs[..., index] for index in order], -1).flatten(-2)


def pack(codes: torch.Tensor, config: Config) -> torch.Tensor:
    """`qweight` from uint8 codes `[out, in]`, on their device."""
    shape = config.out_features, config.in_features
    if codes.shape != shape or codes.dtype != torch.uint8:
        raise ValueError(f"the codes are {codes.dtype} {list(codes.shape)}; they must be uint8 {list(shape)}")
    if not codes.is_meta and (largest := int(codes.max())) >= 2**config.bits:
        raise ValueError(f"a code is {largest}, which does not fit in {config.bits} bits")
    return to_bytes(_reordered(codes, stored_order(config)), config.bits)


def unpack(qweight: torch.Tensor, config: Config) -> torch.Tensor:
    """The codes that `pack` was given."""
    order = stored_order(config)
    return _reordered(from_bytes(qweight, config.bits), [order.index(place) for place in range(len(order))])


def _values(codes: torch.Tensor, config: Config) -> torch.Tensor:
    if config.kind == "table":
        return torch.tensor(TABLES[config.W_dtype], dtype=torch.float32, device=codes.device)[codes.int()]
    if config.kind == "float":
        return codes.view(FLOAT8[config.W_dtype]).float()
    if config.kind == "uint":
        return codes.float()
    if config.bits == 8:
        return codes.view(torch.int8).float()
    return 2 * codes.float() - 1 if config.bits == 1 else codes.float() - 2 ** (config.bits - 1)


def dequantize(
    config: Config, qweight: torch.Tensor, scales: torch.Tensor | None = None, zeros: torch.Tensor | None = None
) -> torch.Tensor:
    """The weight as float32 `[out, in]`, on any device."""
    values = _values(unpack(qweight, config), config).unflatten(1, (-1, config.group_size))
    if zeros is not None and config.zeros_mode == "quantized":
        zeros = from_bytes(zeros, config.bits).T
    if zeros is not None and config.zeros_mode in ("original", "quantized"):
        values -= zeros[..., None].float()
    if scales is not None and config.with_scaling:
        values *= scales[..., None].float()
    if zeros is not None and config.zeros_mode == "rescale":
        values -= zeros[..., None].float()
    return values.flatten(1)
