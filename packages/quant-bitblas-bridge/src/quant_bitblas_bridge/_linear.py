"""A stand-in for `bitblas.Linear`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from . import _gptq, _layout, _operators
from ._config import ZEROS_MODES, Config, require_one_of, require_size
from ._generation.run import buckets
from ._generation.schedules import ROWS
from ._matmul import check_output, product

_WIDENED = {"uint3": "uint4", "uint5": "uint8", "uint6": "uint8", "uint7": "uint8"}
_FLOATS = ("float16", "bfloat16", "float32")


def _converted(name: str, tensor: torch.Tensor, like: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Its values, in the buffer's type."""
    if like is None:
        raise ValueError(f"{name} was given, but the layer was made without one")
    if tensor.shape != like.shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(like.shape)}")
    result = tensor.detach().to(device, like.dtype, copy=True, memory_format=torch.contiguous_format)
    if not (result.isfinite().all() if like.is_floating_point() else (result == tensor.to(device)).all()):
        raise ValueError(f"{name} holds values that {like.dtype} cannot")
    return result


class Linear(nn.Module):
    """Takes the arguments of `bitblas.Linear`, and has its buffers. The operator is found or made at the first call.

    Sums are float32 or int32 whatever `accum_dtype` says, and `propagate_b` has no effect.
    """

    opt_M: int | Sequence[int] = ROWS
    weight: torch.Tensor
    qweight: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    bias: torch.Tensor | None
    input_order: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        A_dtype: str = "float16",
        W_dtype: str = "float16",
        accum_dtype: str = "float32",
        out_dtype: str | None = None,
        group_size: int | None = -1,
        with_scaling: bool | None = None,
        with_zeros: bool = False,
        zeros_mode: str | None = None,
        opt_M: int | Sequence[int] = ROWS,
        enable_tuning: bool = True,
        fast_decoding: bool | None = None,
        propagate_b: bool = False,
    ) -> None:
        super().__init__()
        require_one_of("accum_dtype", accum_dtype, (*_FLOATS, "int32"))
        require_one_of("zeros_mode", zeros_mode, (None, *ZEROS_MODES))
        self.in_features, self.out_features, self.zeros_mode = in_features, out_features, zeros_mode
        self.group_size = in_features if group_size is None or group_size == -1 else group_size
        self.opt_M, self._buckets, self._tunes = opt_M, buckets(opt_M), bool(enable_tuning)
        self.consistent = A_dtype == W_dtype
        self.config: Config | None = None
        if self.consistent and A_dtype in _FLOATS:  # cuBLAS runs these
            require_size("in_features", in_features)
            require_size("out_features", out_features)
            require_one_of("out_dtype", out_dtype or A_dtype, _FLOATS)
            if with_scaling or with_zeros:
                raise ValueError(f"{W_dtype} weights take neither scales nor zero points")
            self.bits = 8 * getattr(torch, W_dtype).itemsize
        else:
            self.config = Config(
                in_features,
                out_features,
                A_dtype=A_dtype,
                W_dtype=_WIDENED.get(W_dtype, W_dtype),
                out_dtype=out_dtype,
                group_size=self.group_size,
                with_scaling=bool(with_scaling),
                zeros_mode=(zeros_mode or "original") if with_zeros else None,
                bias=bias,
                fast_decoding=fast_decoding,
            )
            self.bits = int(W_dtype[4:]) if W_dtype in _WIDENED else self.config.bits
        self.torch_dtype: torch.dtype = getattr(torch, A_dtype)
        self._output_type: torch.dtype = (
            self.config.output_type if self.config else getattr(torch, out_dtype or A_dtype)
        )
        self._add_buffers(bias)

    def _add_buffers(self, bias: bool) -> None:
        """As in BitBLAS, `scales` and `zeros` exist even where the operator does not read them."""
        k, n, dtype = self.in_features, self.out_features, self.torch_dtype
        forms = {"weight": ((n, k), dtype)}
        if self.config and not self.consistent:
            groups, bits = k // self.group_size, self.config.bits
            forms = {"qweight": ((n, k * bits // 8), torch.int8), "scales": ((n, groups), dtype)}
            forms["zeros"] = (
                ((groups, n * bits // 8), torch.int8) if self.zeros_mode == "quantized" else forms["scales"]
            )
        for name, (shape, own) in forms.items():
            self.register_buffer(name, torch.zeros(shape, dtype=own))
        self.register_buffer("bias", torch.zeros(n, dtype=dtype) if bias else None)
        self.register_buffer("input_order", None)

    def forward(self, A: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        config, own = self.config, self._buffers
        if config is None:
            return self._dense(A, output)
        if (order := own["input_order"]) is not None and A.shape[-1:] == order.shape and A.device == order.device:
            A = A.index_select(-1, order)
        tensors = (
            own["weight" if self.consistent else "qweight"],
            self.scales if config.with_scaling else None,
            self.zeros if config.zeros_mode else None,
            self.bias,
        )
        return product(A, config, tensors, output, self._buckets, self._tunes)

    def _dense(self, A: torch.Tensor, output: torch.Tensor | None) -> torch.Tensor:
        if (A.dtype, A.shape[-1:], A.device) != (self.torch_dtype, (self.in_features,), self.weight.device):
            raise ValueError(
                f"the input is {A.dtype} {list(A.shape)} on {A.device}; "
                f"it must be {self.torch_dtype} [..., {self.in_features}] on {self.weight.device}"
            )
        if output is not None:
            check_output(output, A, self.out_features, self._output_type)
        y = nn.functional.linear(A, self.weight, self.bias).to(self._output_type)
        return y if output is None else output.copy_(y)

    def warmup(self, topk: int = 20) -> None:
        """Times `topk` schedules for one row and for each of `opt_M`, and keeps the best in the cache."""
        if self.config:
            device = next(self.buffers()).device
            gpu = device if device.type == "cuda" else "cuda"
            _operators.generate(self.config, device=gpu, rows=self.opt_M, candidates=topk, force=True)

    def _codes(self, weight: torch.Tensor, config: Config) -> torch.Tensor:
        if config.kind == "float":
            dtype = _layout.FLOAT8[config.W_dtype]
            numbers = weight.view(dtype) if weight.dtype in (torch.int8, torch.uint8) else weight
            if not (numbers.float().abs() <= torch.finfo(dtype).max).all():
                raise ValueError(f"weight holds values that {dtype} cannot")
            return numbers.to(dtype).view(torch.uint8)
        if config.W_dtype == "uint8" and weight.dtype == torch.int8:  # as BitBLAS's callers pass them
            return weight.view(torch.uint8)
        if config.W_dtype == "int1":
            if not (weight.abs() == 1).all():
                raise ValueError("int1 weights must be -1 or 1")
            return (weight > 0).to(torch.uint8)
        least = -(2 ** (self.bits - 1)) if config.kind == "int" else 0
        most, low, high = least + 2**self.bits - 1, weight.min().item(), weight.max().item()
        if not least <= low <= high <= most or (weight.is_floating_point() and weight.frac().any()):
            raise ValueError(f"weight holds {low} to {high}; it must hold whole numbers from {least} to {most}")
        return (weight.short() - (0 if self.bits == 8 else least)).to(torch.uint8)

    def load_and_transform_weight(
        self,
        weight: torch.Tensor,
        scales: torch.Tensor | None = None,
        zeros: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> None:
        """`weight` is `[out, in]`, one code to an element. The layer moves to its device, unless that is the CPU."""
        device = next(self.buffers()).device
        device = device if weight.is_cpu and device.type != "meta" else weight.device
        if weight.shape != (shape := (self.out_features, self.in_features)):
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be {list(shape)}")
        if self.zeros_mode == "quantized" and zeros is not None and zeros.dtype == torch.uint8:
            zeros = zeros.view(torch.int8)
        given = {"weight": weight if self.consistent else None, "scales": scales, "zeros": zeros, "bias": bias}
        new = {
            name: _converted(name, t, getattr(self, name, None), device) for name, t in given.items() if t is not None
        }
        if self.config and not self.consistent:
            new["qweight"] = _layout.pack(self._codes(weight.detach().to(device), self.config), self.config)
        self._take(new | {"input_order": None}, device)

    def repack_from_gptq(self, gptq_module: Any, device: torch.device | str = "cuda") -> None:
        """Takes `qweight`, `scales`, `qzeros`, `g_idx` and `bias` of a layer in GPTQ's first format, on `device`."""
        self._repack(gptq_module, 1, device)

    def repack_from_gptq_v2(self, gptq_module: Any, device: torch.device | str = "cuda") -> None:
        """The same for zero points that are stored without an offset."""
        self._repack(gptq_module, 2, device)

    def _repack(self, module: Any, version: int, device: torch.device | str) -> None:
        config, device = self.config, torch.device(device)
        if not (config and config.with_scaling and config.kind in ("uint", "int")):
            raise ValueError("GPTQ needs a layer with integer weights and with_scaling")
        if device.type == "cuda" and not torch.cuda.is_available():
            device = torch.device("cpu")
        sizes = self.in_features, self.out_features, self.group_size
        codes, scales, zeros, order = _gptq.read(module, version, self.bits, *sizes, device)
        new = {"scales": _converted("scales", scales, self.scales, device), "input_order": order}
        if config.zeros_mode == "quantized":
            new["zeros"] = _layout.to_bytes(zeros.T, config.bits)
        elif config.zeros_mode:
            points = zeros.float() * scales.float() if config.zeros_mode == "rescale" else zeros
            new["zeros"] = _converted("zeros", points, self.zeros, device)
        elif config.W_dtype == "int1" or (zeros != (2 ** (self.bits - 1) if config.kind == "int" else 0)).any():
            raise ValueError(f"these zero points need uint weights and with_zeros; the layer has {config.W_dtype}")
        if (bias := getattr(module, "bias", None)) is not None:
            new["bias"] = _converted("bias", bias, self.bias, device)
        elif self.bias is not None:
            new["bias"] = torch.zeros_like(self.bias, device=device)
        new["qweight"] = _layout.pack(codes ^ 128 if config.W_dtype == "int8" else codes, config)
        self._take(new, device)

    def _take(self, new: Mapping[str, torch.Tensor | None], device: torch.device) -> None:
        """Only after every check, so that a refusal leaves the layer as it was."""
        for name, tensor in (self._buffers | dict(new)).items():
            if tensor is not None:
                tensor = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            setattr(self, name, tensor)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The operator's types are fixed, so a cast changes nothing."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}qweight" in state_dict and not self.consistent:
            order, device = state_dict.get(f"{prefix}input_order"), self.qweight.device
            numbers = torch.arange(self.in_features, dtype=torch.int32, device=device)
            if order is not None and not order.is_meta and order.sort().values.tolist() != list(range(len(numbers))):
                rest[-1].append(f"{prefix}input_order must hold each of {self.in_features} inputs once")
                return
            self.input_order = None if order is None else numbers
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return self.config.name if self.config else f"{self.in_features}x{self.out_features}, {self.torch_dtype}"
