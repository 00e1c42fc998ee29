"""Quantizes one linear or convolution by itself, outside any language model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._errors import QuantError, log
from ..calibration._statistics import Accumulator
from ..methods._base import Layer, Method, Outline, Problem, for_one_module, require_method
from ..methods._exl3 import EXL3
from ..methods._objective import require_finite
from ..models._linears import bias_of, is_linear, matrix_of
from ._layer import linear


class Patches(nn.Module):
    """Rearranges a convolution's input to `[..., positions..., channels * kernel]`, for a plain matrix."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self._windows = list(zip(convolution.kernel_size, convolution.stride, convolution.dilation, strict=True))
        self._mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
        self._channels = convolution.in_channels
        self._padding: list[int] = []
        for axis, (size, _, dilation) in enumerate(self._windows):
            if isinstance(convolution.padding, str):
                total = dilation * (size - 1) if convolution.padding == "same" else 0
            else:
                total = 2 * convolution.padding[axis]
            self._padding[:0] = total // 2, total - total // 2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        axes = len(self._windows)
        if x.ndim not in (axes + 1, axes + 2) or x.shape[-axes - 1] != self._channels:
            raise QuantError(
                f"the input has shape {list(x.shape)}; it needs {self._channels} channels and {axes} more axes"
            )
        x = nn.functional.pad(x, self._padding, self._mode)
        for size, stride, dilation in self._windows:
            x = x.unfold(-axes, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return x.movedim(-2 * axes - 1, -axes - 1).flatten(-axes - 1)


class QuantizedConvolution(nn.Module):
    def __init__(self, patches: Patches, matrix: nn.Module, axes: int) -> None:
        super().__init__()
        self.patches, self.matrix, self._axes = patches, matrix, axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.matrix(self.patches(x))
        return y.movedim(-1, -self._axes - 1).contiguous()


@torch.inference_mode(False)  # ParoQuant learns by gradients
@torch.no_grad()
def quantize_layer(
    module: nn.Module,
    inputs: torch.Tensor | Iterable[torch.Tensor],
    method: Method | None = None,
    *,
    seed: int = 0,
    backend: str = "auto",
) -> nn.Module:
    """A quantized stand-in for a linear layer or a 1-, 2- or 3-D convolution, on the same device.

    `inputs` is one batch, or several, of what the module is given. The module is not changed.
    """
    require_method(method := EXL3() if method is None else method)
    method = for_one_module(method)
    patches = None
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if module.groups != 1:
            raise QuantError(f"the convolution has {module.groups} groups; only one with groups=1 is a single matrix")
        patches, weight = Patches(module), module.weight.flatten(1).T.float()
    elif is_linear(module):
        weight = matrix_of(module).float()
    else:
        raise QuantError(f"{type(module).__name__} is neither a linear layer nor a convolution")

    sums = Accumulator({"": weight})
    for batch in [inputs] if isinstance(inputs, torch.Tensor) else inputs:
        if not isinstance(batch, torch.Tensor):
            raise QuantError(f"an input is a {type(batch).__name__}; each must be a tensor, without labels")
        x = patches(batch) if patches else batch
        if x.shape[-1:] != weight.shape[:1]:
            raise QuantError(f"an input has shape {list(x.shape)}; its last dimension must be {len(weight)}")
        sums.add(x.to(weight.device))
    problem = Problem("the layer", weight, bias_of(module), sums.statistics(""), seed)
    require_finite(problem)
    layers = {"": Layer(method, *weight.shape)}
    method = method.settled(Outline(layers))[""]
    (solution,) = method.solve([problem])
    if solution.fallback:
        log.warning("The layer %s.", solution.fallback)
    config, _ = method.config(Outline({"": Layer(method, *weight.shape)}), {"": solution.tensors}, {})
    layer = linear(solution.tensors, config, backend, in_features=weight.shape[0], out_features=weight.shape[1])
    return QuantizedConvolution(patches, layer, module.get_parameter("weight").ndim - 2) if patches else layer
