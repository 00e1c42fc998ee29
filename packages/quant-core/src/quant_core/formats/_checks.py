"""Checks on a layer's stored tensors. Those on the meta device get every check but their values'."""

from collections.abc import Mapping, Sequence

import torch

from .._errors import QuantError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def require_exactly(tensors: Mapping[str, torch.Tensor], suffixes: Sequence[str], kind: str) -> None:
    """A bias may be there as well."""
    if missing := [suffix for suffix in suffixes if suffix not in tensors]:
        raise QuantError(f"the tensor '{missing[0]}' is missing")
    if unknown := sorted(tensors.keys() - {*suffixes, "bias"}):
        raise QuantError(f"'{unknown[0]}' is not a tensor of a {kind} layer, which has {', '.join(suffixes)}")
    if len(devices := {str(tensor.device) for tensor in tensors.values() if not tensor.is_meta}) > 1:
        raise QuantError(f"its tensors are on several devices: {', '.join(sorted(devices))}")


def matrix_shape(tensors: Mapping[str, torch.Tensor], suffix: str) -> tuple[int, int]:
    if (tensor := tensors[suffix]).ndim != 2 or not tensor.numel():
        raise QuantError(f"'{suffix}' has shape {list(tensor.shape)}; it must be a matrix")
    return len(tensor), tensor.shape[1]


def checked(
    tensors: Mapping[str, torch.Tensor], suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype
) -> torch.Tensor:
    tensor = tensors[suffix].detach()
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise QuantError(f"'{suffix}' is {tensor.dtype} {list(tensor.shape)}; it must be {dtypes[0]} {list(shape)}")
    if tensor.is_floating_point() and not tensor.is_meta and not tensor.isfinite().all():
        raise QuantError(f"'{suffix}' holds NaN or infinity")
    return tensor
