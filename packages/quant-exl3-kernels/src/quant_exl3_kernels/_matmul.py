"""The fused linear layer, and the dense product."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from . import _devices, _launch, _native, _schedule
from ._format import require_dtype, require_last_dimension
from ._weight import Weight, dequantize

_MAX_ROWS = 2**31 - 1
_Held = TypeVar("_Held")


def linear(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """`x W + bias` for float16, bfloat16 or float32 `x [..., in_features]`, in `x`'s dtype.

    It runs on the current stream, can be captured in a CUDA graph and compiled, and passes
    gradients to `x`.
    """
    return linear_many(x, (weight,))[0]


def linear_many(x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
    """`linear` for several matrices with the same input, such as q, k and v, in one launch.

    Each may have its own scales, width, rate and codebook.
    """
    require_input(x, weights)
    if not weights:
        return []
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        return cast(list[torch.Tensor], _linear_op(x, *fields_of(weights)))
    return _run(x, weights)  # the dispatcher would double the time that a call takes on the host


def require_input(x: torch.Tensor, weights: Sequence[Weight]) -> None:
    require_dtype("x", x, torch.float16, torch.bfloat16, torch.float32)
    for weight in weights:
        require_last_dimension("x", x, weight.in_features)
        if weight.trellis.device != x.device:
            raise ValueError(f"x is on {x.device}, but the weight is on {weight.trellis.device}")
        if weight._k != weights[0]._k:
            raise ValueError(f"the weights are padded to different depths, {weights[0]._k} and {weight._k}")


def _run(x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
    rows = x.numel() // x.shape[-1]
    if rows > _MAX_ROWS:
        raise ValueError(f"x has {rows} rows; the limit is {_MAX_ROWS}")
    with _devices.entered(x.device):
        if x.is_cuda:
            if rows and (outputs := _launch.product(x.contiguous(), rows, weights)):
                return outputs
        elif rows and (rows <= _schedule.PORTABLE_FUSED_ROWS or _devices.current_instruction_set() != "portable"):
            return [y.to(x.dtype) for y in _fused_cpu(x.float().contiguous(), rows, weights)]
        return [_dense(x, weight) for weight in weights]


def _fused_cpu(x: torch.Tensor, rows: int, weights: Sequence[Weight]) -> list[torch.Tensor]:
    outputs = [x.new_empty((*x.shape[:-1], weight.out_features)) for weight in weights]
    segments = [weight._segment(y) for weight, y in zip(weights, outputs, strict=True)]
    isa, threads = _devices.current_instruction_set(), torch.get_num_threads()
    _native.cpu_matmul(x.data_ptr(), rows, weights[0]._k, x.shape[-1], segments, isa, threads)
    return outputs


def _dense(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    dtype = x.dtype if x.is_cuda else torch.float32
    bias = None if weight.bias is None else weight.bias[: weight.out_features].to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.linear(x.to(dtype), dequantize(weight, dtype).T, bias).to(x.dtype)


SCHEMA = "Tensor[] trellis, Tensor[] suh, Tensor[] svh, Tensor?[] bias, str codebooks, SymInt[] out_features"


def fields_of(weights: Sequence[Any]) -> tuple[Any, ...]:
    """Weights or stacks, as an operator takes them."""
    tensors = [[getattr(weight, name) for weight in weights] for name in ("trellis", "suh", "svh", "bias")]
    return *tensors, ",".join([weight.codebook for weight in weights]), [weight.out_features for weight in weights]


def from_fields(kind: Callable[..., _Held], in_features: int, *fields: Any) -> list[_Held]:
    *tensors, codebooks, widths = fields
    return [
        kind(*own, codebook=codebook, in_features=in_features, out_features=width)
        for *own, codebook, width in zip(*tensors, codebooks.split(","), widths, strict=True)
    ]


@torch.library.custom_op("quant_exl3::linear", mutates_args=(), schema=f"(Tensor x, {SCHEMA}) -> Tensor[]")
def _linear_op(x: torch.Tensor, *fields: Any) -> list[torch.Tensor]:
    return _run(x, from_fields(Weight, x.shape[-1], *fields))


@torch.library.custom_op(
    "quant_exl3::linear_backward", mutates_args=(), schema=f"(Tensor[] grads, SymInt size, {SCHEMA}) -> Tensor"
)
def _backward_op(grads: list[torch.Tensor], size: int, *fields: Any) -> torch.Tensor:
    terms = [
        grad @ dequantize(w, grad.dtype).T for grad, w in zip(grads, from_fields(Weight, size, *fields), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.size, ctx.fields = inputs[0].shape[-1], inputs[1:]


def _backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
    # Autograd wants the structure of the inputs back, with None for all that has no gradient.
    frozen = [[None] * len(needed) if isinstance(needed, list) else None for needed in ctx.needs_input_grad[1:]]
    return _backward_op(list(grads), ctx.size, *ctx.fields), *frozen


_linear_op.register_fake(lambda x, *fields: [x.new_empty((*x.shape[:-1], n)) for n in fields[-1]])
_backward_op.register_fake(lambda grads, size, *fields: grads[0].new_empty((*grads[0].shape[:-1], size)))
_linear_op.register_autograd(_backward, setup_context=_remember)


def half_gemm(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """float16 `a [..., k]` times float16 `b [k, n]`, summed in float32, as float16 or float32."""
    require_dtype("a", a, torch.float16)
    require_dtype("b", b, torch.float16)
    if b.ndim != 2:
        raise ValueError(f"b has shape {list(b.shape)}; it must be a matrix")
    require_last_dimension("a", a, b.shape[0])
    if dtype not in (torch.float16, torch.float32):
        raise TypeError(f"dtype is {dtype}; it must be float16 or float32")
    if not a.is_cuda:
        return (a.float() @ b.float()).to(dtype)
    return torch.mm(a.reshape(-1, b.shape[0]), b, out_dtype=dtype).view(*a.shape[:-1], b.shape[1])
