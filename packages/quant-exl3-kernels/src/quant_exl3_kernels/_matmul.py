"""The fused linear layer, and the dense product."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from . import _devices, _native, _schedule
from ._format import DTYPE_CODES, Codebook, require_dtype, require_last_dimension
from ._weight import Weight, dequantize

_MAX_ROWS = 2**31 - 1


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
    require_dtype("x", x, torch.float16, torch.bfloat16, torch.float32)
    for weight in weights:
        require_last_dimension("x", x, weight.in_features)
        if weight.trellis.device != x.device:
            raise ValueError(f"x is on {x.device}, but the weight is on {weight.trellis.device}")
        if weight._k != weights[0]._k:
            raise ValueError(f"the weights are padded to different depths, {weights[0]._k} and {weight._k}")
    if not weights:
        return []
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        outputs: list[torch.Tensor] = _linear_op(
            x,
            [w.trellis for w in weights],
            [w.suh for w in weights],
            [w.svh for w in weights],
            [w.bias for w in weights],
            ",".join([w.codebook for w in weights]),
            [w.out_features for w in weights],
        )
        return outputs
    return _run(x, weights)  # the dispatcher would double the time that a call takes on the host


def _run(x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
    rows = x.numel() // x.shape[-1]
    if rows > _MAX_ROWS:
        raise ValueError(f"x has {rows} rows; the limit is {_MAX_ROWS}")
    with _devices.entered(x.device):
        if x.is_cuda:
            if 0 < rows <= _schedule.GPU_FUSED_ROWS:
                return _fused_cuda(x.contiguous(), rows, weights)
        elif rows and (rows <= _schedule.PORTABLE_FUSED_ROWS or _devices.current_instruction_set() != "portable"):
            return [y.to(x.dtype) for y in _fused_cpu(x.float().contiguous(), rows, weights)]
        return [_dense(x, weight) for weight in weights]


def _outputs(x: torch.Tensor, weights: Sequence[Weight]) -> list[torch.Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.out_features)) for weight in weights]


def _fused_cpu(x: torch.Tensor, rows: int, weights: Sequence[Weight]) -> list[torch.Tensor]:
    outputs = _outputs(x, weights)
    segments = [weight._segment(y) for weight, y in zip(weights, outputs, strict=True)]
    isa, threads = _devices.current_instruction_set(), torch.get_num_threads()
    _native.cpu_matmul(x.data_ptr(), rows, weights[0]._k, x.shape[-1], segments, isa, threads)
    return outputs


def _fused_cuda(x: torch.Tensor, rows: int, weights: Sequence[Weight]) -> list[torch.Tensor]:
    if len(weights) > (limit := _native.cuda_max_segments):
        return _fused_cuda(x, rows, weights[:limit]) + _fused_cuda(x, rows, weights[limit:])
    outputs, device = _outputs(x, weights), x.device
    segments = [weight._segment(y) for weight, y in zip(weights, outputs, strict=True)]
    k, n = weights[0]._k, sum([weight._n for weight in weights])
    splits = _schedule.depth_splits(rows, k, n, _devices.multiprocessors(device))
    workspace = x.new_empty(_native.cuda_matmul_workspace_bytes(rows, k, n, len(weights), splits), dtype=torch.uint8)
    source = (x.data_ptr(), rows, k, x.shape[-1], DTYPE_CODES[x.dtype])
    _native.cuda_matmul(*source, segments, splits, workspace.data_ptr(), _devices.stream_of(device))
    return outputs


def _dense(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    dtype = x.dtype if x.is_cuda else torch.float32
    bias = None if weight.bias is None else weight.bias[: weight.out_features].to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.linear(x.to(dtype), dequantize(weight, dtype).T, bias).to(x.dtype)


def _weights(
    in_features: int,
    trellis: Sequence[torch.Tensor],
    suh: Sequence[torch.Tensor],
    svh: Sequence[torch.Tensor],
    bias: Sequence[torch.Tensor | None],
    codebooks: str,
    out_features: Sequence[int],
) -> list[Weight]:
    names = cast(list[Codebook], codebooks.split(","))
    return [
        Weight(t, u, v, b, codebook=codebook, in_features=in_features, out_features=n)
        for t, u, v, b, codebook, n in zip(trellis, suh, svh, bias, names, out_features, strict=True)
    ]


_WEIGHTS = "Tensor[] trellis, Tensor[] suh, Tensor[] svh, Tensor?[] bias, str codebooks, SymInt[] out_features"


@torch.library.custom_op("quant_exl3::linear", mutates_args=(), schema=f"(Tensor x, {_WEIGHTS}) -> Tensor[]")
def _linear_op(x: torch.Tensor, *fields: Any) -> list[torch.Tensor]:
    return _run(x, _weights(x.shape[-1], *fields))


@torch.library.custom_op(
    "quant_exl3::linear_backward", mutates_args=(), schema=f"(Tensor[] grads, SymInt size, {_WEIGHTS}) -> Tensor"
)
def _backward_op(grads: list[torch.Tensor], size: int, *fields: Any) -> torch.Tensor:
    terms = [grad @ dequantize(w, grad.dtype).T for grad, w in zip(grads, _weights(size, *fields), strict=True)]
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
