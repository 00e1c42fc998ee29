"""Relates the names in a checkpoint to a model's modules, and notices what is missing."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from .._errors import QuantError, first_line, some
from . import _internals
from ._checkpoint import Checkpoint
from ._experts import default_projections, is_stacked_experts


def skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The model without weights."""
    config = checkpoint.config()
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except KeyError as error:
        raise QuantError(f"{checkpoint.folder / 'config.json'}: transformers does not know {error}") from error
    except (ValueError, TypeError, ArithmeticError, ImportError, RuntimeError) as error:
        raise QuantError(
            f"{checkpoint.folder} is not a causal language model that can be built: {first_line(error)}"
        ) from error


class Names:
    """Made from a model as transformers builds it, before any module is replaced."""

    def __init__(self, model: Any) -> None:
        self.conversions = _internals.Conversions(model)
        self._prefix = f"{model.base_model_prefix}."
        self._modules = dict(model.named_modules())
        self._expected = dict(model.state_dict())
        self._optional = _internals.may_be_missing(model)
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)
        self.experts = {name: module for name, module in self._modules.items() if is_stacked_experts(module)}

    def module_of(self, key: str) -> str | None:
        """The module that a stored tensor belongs to. An expert's projection counts as one."""
        for spelling in (self.conversions.renamed(key), key):
            for name in (spelling, self._prefix + spelling, spelling.removeprefix(self._prefix)):
                module = name.rpartition(".")[0]
                if (module and module in self._modules) or module.rsplit(".", 2)[0] in self.experts:
                    return module
        return None

    def is_packed(self, module: str, suffixes: Collection[str], packed: Collection[str]) -> bool:
        """Whether one of its stored tensors has a `packed` suffix that the model does not use itself."""
        return any(suffix in packed and f"{module}.{suffix}" not in self._expected for suffix in suffixes)

    def has_bias(self, linear: str) -> bool:
        return f"{linear}.bias" in self._expected

    def stores_inputs_first(self, linear: str) -> bool:
        return isinstance(self._modules.get(linear), Conv1D)

    def _own_projections(self, experts: str) -> list[str]:
        """The names under which transformers reads experts one by one, if it does."""
        first = "gate_up_proj" if self.experts[experts].has_gate else "up_proj"
        own = self.conversions.expert_names(first) + self.conversions.expert_names("down_proj")
        return own if len(own) == len(default_projections(self.experts[experts])) else []

    def reads_experts_apart(self, experts: str, stored: Collection[str]) -> bool:
        return any(f"{experts}.0.{name}" in stored for name in self._own_projections(experts))

    def projections(self, experts: str, stored: Collection[str]) -> list[str]:
        """The names of gate, up and down, given the modules that the checkpoint has tensors for."""
        apart = self.reads_experts_apart(experts, stored)
        return self._own_projections(experts) if apart else default_projections(self.experts[experts])

    def require_complete(self, headers: Mapping[str, torch.Tensor], replaced: Collection[str] = ()) -> None:
        """Raises unless every tensor outside the `replaced` modules is stored, in the right shape."""
        found = set()
        for key, header in headers.items():
            targets, converted = self.conversions.targets(key)
            found.update(targets)
            if not targets or targets[0].rpartition(".")[0] in replaced:
                continue
            if self._expected[targets[0]].is_floating_point() and not header.is_floating_point():
                raise QuantError(f"{key} is stored as integers or 8-bit floats; the model needs plain floats")
            if not converted and header.shape != self._expected[targets[0]].shape:
                raise QuantError(
                    f"{key} has shape {list(header.shape)}; the config needs {list(self._expected[targets[0]].shape)}"
                )
        for one, other in self.tied.items():
            if one in found or other in found:
                found.update((one, other))
        missing = [
            name
            for name in self._expected
            if name not in found
            and name.rpartition(".")[0] not in replaced
            and not any(re.search(pattern, name) for pattern in self._optional)
        ]
        if missing:
            raise QuantError(f"the checkpoint lacks {some(missing)}")
