"""Which GPUs can run operators, and which operator suits one."""

import torch

from . import _native, _store
from ._config import Config
from ._store import Compiled, Kernel


def unavailable_reason(device: torch.device | str = "cuda") -> str | None:
    """Why no operator can run on a device, or None if they can."""
    device = torch.device(device)
    if device.type != "cuda" or torch.version.hip:
        return "its operators are for NVIDIA GPUs only"
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there is no {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "it needs compute capability 8.0, and the GPU has {}.{}".format(*capability)
    return None


def usable(device: torch.device | str) -> torch.device:
    """With its index. Raises if operators cannot run there."""
    if reason := unavailable_reason(device):
        raise RuntimeError(f"quant-bitblas-bridge cannot run on {device}: {reason}")
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def find(config: Config, device: torch.device) -> Compiled | None:
    return _store.find(config, architecture(device), _native.driver_version())


def load(kernel: Kernel, config: Config, device: torch.device) -> _native.Kernel:
    row_bytes = [
        config.in_features * getattr(torch, config.A_dtype).itemsize,
        config.out_features * config.output_type.itemsize,
    ]
    launch = kernel.threads, kernel.blocks, kernel.block_rows, kernel.shared_bytes
    return _native.Kernel(device.index, kernel.image, kernel.name, kernel.arguments, *launch, row_bytes)


def stream(device: torch.device) -> int:
    # The public route builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)
