"""Tensors as views of byte buffers, so that those which share memory do so again when read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._errors import CheckpointError

_ALIGNMENT = 16  # the widest element


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that it reaches."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def split(tensors: Sequence[torch.Tensor]) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """A description of each tensor, and the buffers that hold the used part of each storage once."""
    views = [
        {
            "dtype": dtype_name(tensor.dtype),
            "shape": list(tensor.shape),
            "device": str(tensor.device),
            "parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }
        for tensor in tensors
    ]
    sharing = defaultdict(list)
    for view, tensor in zip(views, tensors, strict=True):
        if tensor.numel():
            tensor = tensor.detach().resolve_conj().resolve_neg()
            sharing[tensor.device, tensor.untyped_storage().data_ptr()].append((view, tensor))
    buffers: dict[str, torch.Tensor] = {}
    for members in sharing.values():
        starts, ends = zip(*(_span(tensor) for _, tensor in members), strict=True)
        start, name = min(starts) // _ALIGNMENT * _ALIGNMENT, str(len(buffers))
        storage = max((tensor.untyped_storage() for _, tensor in members), key=len)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        buffers[name] = whole[start : max(ends)].cpu()
        for (view, tensor), first in zip(members, starts, strict=True):
            view |= {"buffer": name, "offset": (first - start) // tensor.itemsize, "strides": list(tensor.stride())}
    return views, buffers


def join(views: Sequence[Mapping[str, Any]], buffers: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """The inverse of `split`. The tensors own their memory."""
    copies: dict[str, torch.Tensor] = {}
    tensors = []
    for view in views:
        device, dtype = usable_device(view["device"]), dtype_named(view["dtype"])
        if (name := view.get("buffer")) is None:
            tensor = torch.empty(0, dtype=dtype, device=device).view(view["shape"])
        else:
            if name not in copies:
                copies[name] = buffers[name].to(device, copy=True)
            elements = copies[name][: len(copies[name]) // dtype.itemsize * dtype.itemsize].view(dtype)
            tensor = elements.as_strided(view["shape"], view["strides"], view["offset"]).detach()
        tensor = torch.nn.Parameter(tensor, requires_grad=False) if view["parameter"] else tensor
        tensors.append(tensor.requires_grad_(view["requires_grad"]))
    return tensors


def usable_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise CheckpointError(f"the state belongs on {name}, which this machine does not have")
    return device
