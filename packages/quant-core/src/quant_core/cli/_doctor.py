"""What is installed, and what runs here."""

import platform
from importlib import metadata

import torch

from .. import _kernels
from .._errors import first_line
from ..pipeline._journal import library
from ..runtime._layer import linear


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _random_layer(backend: str, device: torch.device, generator: torch.Generator) -> dict[str, torch.Tensor]:
    if backend == "exl3":
        trellis = torch.randint(-(2**15), 2**15, (8, 8, 64), dtype=torch.int16, generator=generator)
        tensors = {"trellis": trellis, "suh": torch.ones(128).half(), "svh": torch.ones(128).half()}
    else:
        words = torch.randint(-(2**31), 2**31, (16, 128), dtype=torch.int32, generator=generator)
        tensors = {
            "qweight": words,
            "scales": torch.ones(1, 128).half(),
            "qzeros": torch.full((1, 16), 0x77777777).int(),
        }
    return {suffix: tensor.to(device) for suffix, tensor in tensors.items()}


def _self_test(backend: str, device: torch.device) -> str:
    if reason := _kernels.find(backend).unavailable_reason(device):
        return f"slow torch fallback, because {reason}"
    generator, config = torch.Generator().manual_seed(0), {"quant_method": "exl3" if backend == "exl3" else "gptq"}
    tensors = _random_layer(backend, device, generator)
    for rows in (2, 40):
        x = torch.randn(rows, 128, generator=generator).to(device, torch.float16)
        try:
            found, expected = (linear(tensors, config, each)(x).float().cpu() for each in (backend, "torch"))
        except RuntimeError as error:
            return f"the native kernels FAIL: {first_line(error)}"
        if not (found - expected).norm() < 2e-3 * expected.norm():
            return "the native kernels give WRONG results; use --backend torch"
    return "native kernels, checked against the reference"


def findings() -> list[tuple[str, str]]:
    rows = [("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    rows += [(package, _version(package)) for package in ("torch", "transformers", "quant-core")]
    for backend, package in _kernels.PACKAGES.items():
        module = _kernels.find(backend).module
        rows.append((package, _version(package) + (f" ({module.describe()})" if module else "")))
    advice = "" if library() else "; runs cannot resume. In a clone, run: pip install '.[checkpoint]'"
    rows.append(("quant-checkpoint", _version("quant-checkpoint") + advice))
    rows.append(("cpu", f"{torch.get_num_threads()} threads: {_self_test('exl3', torch.device('cpu'))}"))
    for device in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        rows.append((str(device), f"{torch.cuda.get_device_name(device)}, EXL3: {_self_test('exl3', device)}"))
        rows.append(("", f"integer formats: {_self_test('machete', device)}"))
    if not torch.cuda.device_count():
        cause = "no GPU, or a driver too old for it" if torch.version.cuda else "this torch is built without CUDA"
        rows.append(("cuda", f"not available: {cause}"))
    return rows
