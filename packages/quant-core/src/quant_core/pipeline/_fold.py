"""Before a block is solved: scales linears' inputs as the method likes, without changing what the block computes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._errors import log
from ..calibration._importance import token_weights
from ..methods._base import Method
from ..models._folds import Fold, divided, find_folds, is_norm
from ..models._linears import matrix_of, set_matrix
from ..models._probe import Structure
from ..models._source import Source
from ..models._streams import Batch, intercepted
from ._parcel import Parcel

SAMPLED_TOKENS = 4096
FACTORS = ("inputs", "outputs")
"""The suffixes of a linear's factors among the changes. All others are parameters, as they will be stored."""
_FEWEST_TOKENS = 32


def apply(model: nn.Module, changes: Mapping[str, torch.Tensor]) -> None:
    """Old tensors are replaced and not overwritten, since they may be mapped from a file."""
    for key in sorted(changes):
        name, _, suffix = key.rpartition(".")
        module: Any = model.get_submodule(name)
        value = changes[key].to(module.weight.device)
        if suffix not in FACTORS:
            setattr(module, suffix, nn.Parameter(value.to(getattr(module, suffix).dtype), requires_grad=False))
            continue
        set_matrix(module, matrix_of(module) * (value[:, None] if suffix == "inputs" else value))
        if suffix == "outputs" and module.bias is not None:
            module.bias = nn.Parameter((module.bias * value).to(module.bias.dtype), requires_grad=False)


def _sample(
    run: Callable[[Batch], torch.Tensor], batches: Sequence[Batch], linears: list[nn.Module]
) -> dict[nn.Module, list[torch.Tensor]]:
    """Inputs from batches that are spread over the data, each token weighted as the solver will weight it."""
    count = max(SAMPLED_TOKENS * len(batches) // sum(batch.ids.numel() for batch in batches), 1)
    seen: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)

    def watch(batch: Batch, linear: nn.Module, forward: Any, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        weights = token_weights(rows, batch.ids.shape[1]) if len(rows) == batch.ids.numel() else rows.new_ones(1)
        kept = max(len(rows) * min(SAMPLED_TOKENS, batch.ids.numel()) // batch.ids.numel(), _FEWEST_TOKENS)
        seen[linear].append(rows[:kept].float() * weights[:kept, None].sqrt())
        return forward(x)

    for batch in batches[:: -(-len(batches) // count)]:
        with intercepted({linear: functools.partial(watch, batch, linear) for linear in linears}):
            run(batch)
    return seen


def _absorbed(
    source: Source, name: str, fold: Fold, factors: torch.Tensor
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The producer's changes, and the factors that they make up for exactly."""
    if fold.offset is None:
        outputs = factors.new_ones(matrix_of(fold.producer).shape[1])
        outputs[fold.sources] = 1 / factors
        return {f"{name}.outputs": outputs}, factors
    norm, stored = fold.producer, source.checkpoint.tensors.headers
    before = norm.get_parameter("weight")

    def as_stored(divisors: torch.Tensor) -> dict[str, torch.Tensor]:
        values = {f"{name}.{suffix}": own for suffix, own in divided(norm, fold.offset or 0, divisors).items()}
        return {key: own.to(stored[source.stored_key(key) or ""].dtype) for key, own in values.items()}

    after = as_stored(factors)[f"{name}.weight"].to(before.dtype)
    exact = (before.float() + fold.offset) / (after.float() + fold.offset)
    exact = torch.where((exact / factors - 1).abs() < 0.5, exact, 1)
    return as_stored(exact), exact


def fold_block(
    source: Source,
    structure: Structure,
    methods: Mapping[nn.Module, Method],
    index: int,
    run: Callable[[Batch], torch.Tensor],
    probe: Batch,
    batches: Sequence[Batch],
) -> Parcel:
    """Changes the block. Gives the changes for `apply`, and as its info each scaled linear's producer."""
    block, names = source.blocks[index], {module: name for name, module in source.model.named_modules()}
    norms = [
        module
        for module in block.modules()
        if is_norm(module) and all(source.stored_key(name) for name, _ in module.named_parameters(names[module]))
    ]
    heads = getattr(source.config, "num_attention_heads", None) or 1
    folds = find_folds(structure, functools.partial(run, probe), methods, norms, heads, probe.is_stateless)
    seen = _sample(run, batches, [fold.consumers[0] for fold in folds])
    changes: dict[str, torch.Tensor] = {}
    producers: dict[str, str] = {}
    for fold in folds:
        parts = seen.pop(fold.consumers[0], [])
        if sum(map(len, parts)) < _FEWEST_TOKENS:
            continue
        weight = torch.cat([matrix_of(linear) for linear in fold.consumers], 1)
        factors = methods[fold.consumers[0]].input_factors(weight, torch.cat(parts), fold.sources)
        own, factors = _absorbed(source, names[fold.producer], fold, factors)
        changes |= own | {f"{names[linear]}.inputs": factors for linear in fold.consumers}
        producers |= {names[linear]: names[fold.producer] for linear in fold.consumers}

    before, parameters = run(probe).float(), {module: dict(module._parameters) for module in block.modules()}
    apply(source.model, changes)
    # The median passes over a token that rounding has sent to another expert.
    miss = ((run(probe) - before).norm(dim=-1) / before.norm(dim=-1).clamp_min(1e-30)).median()
    if miss < (1e-2 if source.dtype == torch.float32 else 5e-2):
        return Parcel(producers, {key: value.cpu() for key, value in changes.items()})
    log.warning(
        "Block %d is quantized without scaled inputs, which would move its output by %.0f%%.", index, 100 * miss
    )
    for module, own_parameters in parameters.items():
        module._parameters.update(own_parameters)
    return Parcel({})
