"""The model being quantized: its linears, and its weights one block at a time."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from .._errors import QuantError, about, some
from . import _internals
from ._checkpoint import Checkpoint
from ._experts import SplitExperts
from ._linears import is_linear, matrix_of
from ._names import Names, skeleton
from ._on_disk import OnDisk

UNKNOWN_LAYER = "large, but of a kind that cannot be quantized"
TINY = 16
"""A projection with fewer inputs or outputs is left alone: padding would outweigh it."""


@dataclass(frozen=True, eq=False)
class Linear:
    """A module that can be quantized."""

    name: str
    stored_name: str
    in_features: int
    out_features: int
    has_bias: bool
    block: int | None
    """None for the head."""
    experts: str | None
    """The experts module that it is part of."""
    keys: tuple[str, ...]
    """The stored tensors that its packed ones replace."""

    @property
    def weights(self) -> int:
        return self.in_features * self.out_features


def _find_blocks(model: nn.Module, count: int | None) -> str:
    sizes: dict[str, int] = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and count in (None, len(module))
    }
    if not sizes:
        raise QuantError(f"{type(model).__name__} has no list of {count} decoder blocks")
    return max(sizes, key=sizes.__getitem__)


def _require_finite(name: str, weight: torch.Tensor) -> None:
    if weight.numel() and not all(extreme.isfinite() for extreme in weight.detach().aminmax()):
        raise QuantError(f"{name} holds NaN or infinity")


class Source:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        if checkpoint.quantization:
            raise QuantError(f"{checkpoint.folder} is already quantized; start from the original model")
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype
        self.model = skeleton(checkpoint, dtype)
        self.config = self.model.config.get_text_config()
        self.vocabulary: int = self.model.get_input_embeddings().num_embeddings
        self._names = Names(self.model)
        with about(checkpoint.folder):
            self._names.require_complete(checkpoint.tensors.headers)
        self._blocks_name = _find_blocks(self.model, getattr(self.config, "num_hidden_layers", None))
        self.blocks: list[nn.Module] = list(self.model.get_submodule(self._blocks_name))
        head = self.model.get_output_embeddings()
        self.head_name = next((name for name, module in self.model.named_modules() if module is head), None)
        self.head_tied_to = self._names.tied.get(f"{self.head_name}.weight")

        self._keys_of: dict[str, list[str]] = defaultdict(list)  # by the module that they fill
        self._stored_names: dict[str, str] = {}  # of the modules whose tensors are stored as they are
        for key in checkpoint.tensors.headers:
            targets, converted = self._names.conversions.targets(key)
            for target in targets:
                self._keys_of[target.rpartition(".")[0]].append(key)
            module = self._names.module_of(key)
            if targets and module and (not converted or targets[0].rpartition(".")[0] in self._names.experts):
                self._stored_names[module] = key.rpartition(".")[0]
        self._keys_of_block: dict[int | None, list[str]] = defaultdict(list)
        for name, keys in self._keys_of.items():
            self._keys_of_block[self._block_of(name)] += keys

    def _block_of(self, name: str) -> int | None:
        inside = name.startswith(f"{self._blocks_name}.")
        return int(name[len(self._blocks_name) + 1 :].partition(".")[0]) if inside else None

    def _split_experts(self, model: nn.Module, block: int) -> dict[str, nn.Module]:
        """Returns the modules that it has replaced."""
        stacked = {name: model.get_submodule(name) for name in self._names.experts if self._block_of(name) == block}
        for name, module in stacked.items():
            model.set_submodule(name, SplitExperts(module, self._names.projections(name, self._stored_names)))
        return stacked

    def survey(self) -> tuple[list[Linear], dict[str, str]]:
        """The linears that can be quantized, and why each other module with weights is left alone."""
        model = skeleton(self.checkpoint, self.dtype)
        for block in range(len(self.blocks)):
            self._split_experts(model, block)
        linears, kept = [], {}
        for name, module in model.named_modules():
            if next(module.parameters(recurse=False), None) is None:
                continue
            experts = owner if (owner := name.rsplit(".", 2)[0]) in self._names.experts else None
            if reason := self._reason_to_keep(model, name, experts):
                kept[name] = reason
                continue
            stored = self._stored_names.get(name, name)
            if experts in self._stored_names:  # stacked on disk too
                stored = self._stored_names[experts] + name.removeprefix(experts)
            keys = [
                key
                for key in self._keys_of[experts or name]
                if experts in self._stored_names or key.startswith(f"{stored}.")
            ]
            inputs, outputs = matrix_of(module).shape
            has_bias = module.bias is not None
            linears.append(Linear(name, stored, inputs, outputs, has_bias, self._block_of(name), experts, tuple(keys)))
        return linears, kept

    def _reason_to_keep(self, model: nn.Module, name: str, experts: str | None) -> str | None:
        module = model.get_submodule(name)
        if self._block_of(name) is None and name != self.head_name:
            return "outside the decoder blocks"
        siblings = model.get_submodule(name.rpartition(".")[0]).children()
        widths = {len(sibling) for sibling in siblings if isinstance(sibling, nn.ModuleList)}
        if not is_linear(module):
            matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
            if any(len(weight) in widths for weight in matrices):
                return "router"
            large = any(weight.numel() >= self.config.hidden_size**2 for weight in matrices)
            return UNKNOWN_LAYER if large else "not a linear layer"
        if experts:
            return None
        if matrix_of(module).shape[1] in widths:
            return "router"
        if min(matrix_of(module).shape) < TINY:
            return "tiny projection"
        if name != self.head_name and name not in self._stored_names:
            return "shares its stored tensor with another module"
        return None

    def stored_linears(self, names: Collection[str]) -> list[str]:
        """What the checkpoint calls those of these modules that are linears."""
        modules = self.model.named_modules()
        return [self._stored_names.get(name, name) for name, module in modules if name in names and is_linear(module)]

    def stored_key(self, parameter: str) -> str | None:
        """What the checkpoint calls a parameter, if it holds that as it is."""
        module, _, suffix = parameter.rpartition(".")
        key = f"{self._stored_names.get(module)}.{suffix}"
        return key if key in self.checkpoint.tensors.headers else None

    def carried_keys(self, packed: list[Linear]) -> dict[str, str]:
        """The stored tensors that go into the output unchanged: new name -> old name."""
        replaced = {key for linear in packed for key in linear.keys}
        carried = {key: key for key in self.checkpoint.tensors.headers if key not in replaced}
        if self.head_tied_to and not self._keys_of[self.head_tied_to.rpartition(".")[0]]:
            # Only the head was stored. If that is packed, the embedding still needs its values.
            for key in replaced.intersection(self._keys_of[self.head_name or ""]):
                if key.endswith(".weight"):
                    carried[self.head_tied_to] = key
        return carried

    def block_bytes(self, index: int) -> int:
        return sum(weight.numel() for weight in self.blocks[index].parameters()) * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        """What a stream holds for each token: the hidden state, and inputs that some models make for each block."""
        own_inputs = len(self.blocks) * (getattr(self.config, "hidden_size_per_layer_input", None) or 0)
        return int(self.config.hidden_size + own_inputs) * self.dtype.itemsize

    def argument_bytes(self, length: int) -> int:
        """The rotary tables, and any mask, for rows of this length."""
        window = getattr(self.config, "sliding_window", None) or length + 1
        masks = 2 * self.dtype.itemsize if _internals.has_eager_attention(self.model) else int(length >= window)
        return length * (4 * (getattr(self.config, "head_dim", None) or 128) * self.dtype.itemsize + masks * length)

    @property
    def attention_bytes(self) -> int:
        """For each pair of tokens in a row: the scores where attention forms them all, and otherwise a mask."""
        return 12 * getattr(self.config, "num_attention_heads", 0) if _internals.has_eager_attention(self.model) else 5

    def _load(self, block: int | None, unread: Collection[str] = ()) -> None:
        keys = [key for key in self._keys_of_block[block] if key not in unread]
        tensors = self.checkpoint.tensors.read(keys)
        if misfits := _internals.load_tensors(self.model, tensors, self.device, self.dtype):
            raise QuantError(f"{self.checkpoint.folder}: the stored tensors do not add up to {some(misfits)}")
        root, prefix = (self.model, "") if block is None else (self.blocks[block], f"{self._blocks_name}.{block}")
        for name, weight in root.named_parameters(prefix):
            if not weight.is_meta:
                _require_finite(name, weight)
        modules = [module for name, module in root.named_modules(prefix=prefix) if self._block_of(name) == block]
        _internals.rebuild_buffers(self.model, modules, self.device)

    def _set_parameter(self, name: str, value: nn.Parameter) -> None:
        module, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(module), attribute, value)

    def load_outside_blocks(self) -> None:
        """The last norm and the like. Matrices such as the embedding and the head stay on disk."""
        stored, parameters = self.checkpoint.tensors, dict(self.model.named_parameters(remove_duplicate=False))
        unread = {}
        for key in self._keys_of_block[None]:
            (name, *_), converted = self._names.conversions.targets(key)
            plain = not converted and not _internals.has_own_dtype(self.model, name, self.dtype)
            if plain and name in parameters and parameters[name].ndim == 2 and parameters[name].numel():
                unread[key] = name
        self._load(None, unread)
        self.model.requires_grad_(False)
        for key, name in unread.items():
            for chunk in stored.chunks(key):
                _require_finite(name, torch.frombuffer(chunk, dtype=stored.headers[key].dtype))
            weight = OnDisk(parameters[name], self.device, functools.partial(stored.read_rows, key))
            self._set_parameter(name, nn.Parameter(weight, requires_grad=False))
        for pair in self._names.tied.items():
            empty, full = sorted(pair, key=lambda name: not self.model.get_parameter(name).is_meta)
            if self.model.get_parameter(empty).is_meta:
                self._set_parameter(empty, self.model.get_parameter(full))

    @contextlib.contextmanager
    def loaded_block(self, index: int, direction: int = 1) -> Iterator[nn.Module]:
        """A block with its weights, and its experts split. The next one in that direction is read ahead."""
        self._load(index)
        if 0 <= index + direction < len(self.blocks):
            self.checkpoint.tensors.read_ahead(self._keys_of_block[index + direction])
        stacked = self._split_experts(self.model, index)
        try:
            yield self.blocks[index].requires_grad_(False)
        finally:
            self.blocks[index].to("meta")
            for name, module in stacked.items():
                self.model.set_submodule(name, module)
