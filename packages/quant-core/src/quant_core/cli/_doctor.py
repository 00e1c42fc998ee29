"""What is installed, and what runs here."""

import platform
from importlib import metadata

import torch

from .. import _kernels
from .._errors import first_line
from ..formats._exl3 import Exl3Weight
from ..pipeline._journal import library
from ..runtime._exl3_layer import Exl3Linear


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _self_test(device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    trellis = torch.randint(-(2**15), 2**15, (8, 8, 64), dtype=torch.int16, generator=generator)
    scales, x = torch.ones(128, dtype=torch.float16), torch.randn(2, 128, generator=generator)
    weight = Exl3Weight(trellis, scales, scales.clone(), None, "mul1", 128, 128)
    expected = weight.forward(x)
    try:
        found = Exl3Linear(weight, "exl3").to(device)(x.to(device)).cpu()
    except RuntimeError as error:
        return f"the native kernels FAIL: {first_line(error)}"
    if not (found - expected).norm() < 2e-3 * expected.norm():
        return "the native kernels give WRONG results; use --backend torch"
    return "native kernels, checked against the reference"


def findings() -> list[tuple[str, str]]:
    kernels = _kernels.find("exl3")
    rows = [("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    rows += [(package, _version(package)) for package in ("torch", "transformers", "quant-core")]
    build = f" ({kernels.module.describe()})" if kernels.module else ""
    rows.append(("quant-exl3-kernels", _version("quant-exl3-kernels") + build))
    advice = "" if library() else "; runs cannot resume. In a clone, run: pip install '.[checkpoint]'"
    rows.append(("quant-checkpoint", _version("quant-checkpoint") + advice))
    devices = {torch.device("cpu"): f"{torch.get_num_threads()} threads"}
    devices |= {torch.device("cuda", i): torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}
    for device, name in devices.items():
        reason = kernels.unavailable_reason(device)
        rows.append(
            (str(device), f"{name}: " + (f"slow torch reference, because {reason}" if reason else _self_test(device)))
        )
    if len(devices) == 1:
        cause = "no GPU, or a driver too old for it" if torch.version.cuda else "this torch is built without CUDA"
        rows.append(("cuda", f"not available: {cause}"))
    return rows
