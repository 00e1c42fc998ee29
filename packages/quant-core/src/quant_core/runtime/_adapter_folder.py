"""Finds a PEFT LoRA folder, checks it against a model without weights, and attaches it to the loaded one."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import torch

from .._errors import QuantError, about, first_line, log, some
from ..formats import _adapter, _qqq
from ..formats._adapter import CONFIG, FOLDER, PICKLED, WEIGHTS
from ..formats._integer_config import method_of
from ..formats._integer_layouts import AWQ
from ..models._checkpoint import Checkpoint, read_json
from ..models._experts import matrices_of
from ..models._linears import linears_in, matrix_of, routers_in
from ..models._tensor_files import Tensors
from ..models._whole import never_called
from ._adapter import LowRank
from ._adapter_plain import AdaptedExperts, adapted_module
from ._install import Installed
from ._packed import PackedLinear


def _find_folder(adapter: str | os.PathLike[str]) -> Path:
    """A Hub id may go on with a subfolder."""
    folder = Path(os.path.expanduser(adapter))
    if folder.is_dir() and os.fspath(adapter):
        return folder
    if folder.is_file():
        raise QuantError(f"{adapter} is a file; pass the adapter's folder")
    named = isinstance(adapter, str) and re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)", adapter)
    if not named or Path(folder.parts[0]).is_dir():
        raise QuantError(f"there is no adapter folder {os.fspath(adapter)!r}")
    inside = named[2].removeprefix("/")
    wanted = [f"{inside}/{name}".removeprefix("/") for name in (CONFIG, WEIGHTS)]
    try:
        return Path(huggingface_hub.snapshot_download(named[1], allow_patterns=wanted), inside)
    except (OSError, ValueError) as error:
        raise QuantError(f"{adapter} is not a folder here, and the Hub did not give it: {first_line(error)}") from error


def mention_own_adapter(folder: Path) -> None:
    if (folder / FOLDER / CONFIG).is_file():
        log.warning(
            "%s has an adapter, which is not applied; to apply it, pass adapter=%r or --adapter %s",
            *(folder, str(folder / FOLDER), folder / FOLDER),
        )


class _Linears:
    """All that an adapter can name in a model without weights, with the inputs and outputs of each."""

    def __init__(self, model: Any, installed: Installed) -> None:
        self._names, stored = installed.names, installed.stored_names
        self.sizes = {name: tuple(matrix_of(linear).shape) for name, linear in linears_in(model).items()}
        self.sizes |= {name: (layer.in_features, layer.out_features) for name, layer in installed.layers.items()}
        self.routers = routers_in(model)
        self.sizes |= {name: tuple(weight.T.shape) for name, weight in self.routers.items()}
        self.in_stacks: dict[str, tuple[str, int, int]] = {}
        """For plain experts: their module, and the numbers of the expert and of the projection."""
        for parent, stacked in self._names.experts.items():
            if model.get_submodule(parent) is stacked:
                for number, projection in enumerate(self._names.projections(parent, stored)):
                    for expert, matrix in enumerate(matrices_of(stacked, number)[0]):
                        name = f"{parent}.{expert}.{projection}"
                        self.sizes[name], self.in_stacks[name] = tuple(matrix.T.shape), (parent, expert, number)
        self._lowered = {own.lower(): name for name in self.sizes for own in (stored.get(name, name), name)}

    def named(self, spelling: str) -> str | None:
        found = spelling, self._names.module_of(f"{spelling}.weight"), self._lowered.get(spelling)
        return next((name for name in found if name in self.sizes), None)


class Adapter:
    """A folder or a Hub id, with every check that needs no model."""

    def __init__(self, adapter: str | os.PathLike[str]) -> None:
        self.folder = folder = _find_folder(adapter)
        if not (folder / CONFIG).is_file():
            hint = f"; pass {folder / FOLDER}" if (folder / FOLDER / CONFIG).is_file() else ""
            raise QuantError(f"{folder} has no {CONFIG}, so it is not a PEFT adapter{hint}")
        config = read_json(folder / CONFIG)
        with about(folder / CONFIG):
            self._settings = _adapter.Settings(config)
        self._base = str(config.get("base_model_name_or_path") or "")
        if not (folder / WEIGHTS).is_file():
            raise QuantError(f"{folder} has no {WEIGHTS}; pickled weights, such as {PICKLED}, are never read")
        self._tensors = Tensors([folder / WEIGHTS])
        self.stored_bytes = (folder / WEIGHTS).stat().st_size
        with about(folder):
            self._pairs, self._copies = _adapter.contents(self._tensors.headers)

    def fitted(self, checkpoint: Checkpoint, skeleton: Any, installed: Installed, dtype: torch.dtype) -> "Fitted":
        linears, updates = _Linears(skeleton, installed), {}
        with about(self.folder):
            names = {spelling: linears.named(spelling) for spelling in self._pairs}
            if unknown := [spelling for spelling, name in names.items() if name is None]:
                raise QuantError(f"the model has no linear layer {some(unknown)}; is the adapter for another model?")
            self._require_same_base(checkpoint, installed)
            tensors = self._tensors.read([key for pair in self._pairs.values() for key in pair])
            for spelling, name in names.items():
                with about(spelling):
                    if name is None or name in updates:
                        raise QuantError(f"it is a second spelling of {name}")
                    a, b = (tensors[key] for key in self._pairs[spelling])
                    spellings = self._settings.targeted([name, spelling], name in linears.routers)
                    updates[name] = self._update(spellings, a, b, linears.sizes[name], dtype)
        self._mention_scaled_inputs(checkpoint)
        return Fitted(self.folder, updates, linears.in_stacks)

    def _mention_scaled_inputs(self, checkpoint: Checkpoint) -> None:
        """Norms have absorbed factors on the linears' inputs, so the original model's adapters see other values."""
        if not self._base or (method := method_of(checkpoint.quantization or {})) not in (AWQ, _qqq.NAME):
            return
        folder, base = checkpoint.folder.resolve(), PureWindowsPath(self._base)  # which splits at either slash
        if base.name != folder.name and "--".join(("models", *base.parts)) not in folder.parts:
            log.warning(
                "%s was made for %s. %s rescales linears' inputs, so an adapter for the unquantized model fits it "
                "badly; train the adapter on %s, or quantize with exl3, gptq or paro.",
                *(self.folder, self._base, method, checkpoint.folder),
            )

    def _update(
        self, spellings: list[str], a: torch.Tensor, b: torch.Tensor, sizes: tuple[int, ...], dtype: torch.dtype
    ) -> LowRank:
        rank = self._settings.rank(spellings)
        for half, tensor, shape in (("lora_A", a, [rank, sizes[0]]), ("lora_B", b, [sizes[1], rank])):
            if list(tensor.shape) != shape:
                raise QuantError(f"{half} has shape {list(tensor.shape)}; the model and the rank {rank} need {shape}")
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise QuantError(f"{half} is {tensor.dtype}; it must hold floats of 16 bits or more")
            if not tensor.isfinite().all():
                raise QuantError(f"{half} holds NaN or infinity")
        with torch.inference_mode(False):
            update = LowRank(a.to(dtype, copy=True), (b.float() * self._settings.scale(spellings)).to(dtype))
        if not (update.a.isfinite().all() and update.b.isfinite().all()):
            raise QuantError(f"with its scale, it has values that {dtype} cannot hold")
        return update

    def _require_same_base(self, checkpoint: Checkpoint, installed: Installed) -> None:
        """PEFT would put its copies in place of the model's tensors. That changes nothing if they are the same."""
        for name, key in self._copies.items():
            owners = [name, installed.names.tied.get(name, name)]
            places = [
                f"{installed.stored_names.get(module, module)}.{suffix}"
                for module, _, suffix in (owner.rpartition(".") for owner in owners)
            ]
            place = next((place for place in places if place in checkpoint.tensors.headers), None)
            copy = self._tensors.read([key])[key]
            if place is None or not checkpoint.tensors.read([place])[place].to(copy.dtype).equal(copy):
                raise QuantError(
                    f"the tensor {key} would replace the model's own, which is not supported; "
                    "if it was not trained, save the adapter with save_embedding_layers=False"
                )


class Fitted:
    """An adapter's updates, by the names of a model's modules."""

    def __init__(self, folder: Path, updates: Mapping[str, LowRank], in_stacks: Mapping[str, tuple[str, int, int]]):
        self._folder, self._updates, self._in_stacks = folder, updates, in_stacks
        self._plain: dict[str, torch.nn.Module] = {}

    def attach(self, model: Any) -> None:
        """Before the layers are started, since their teams gather the updates."""
        for name, update in self._updates.items():
            update.follow(model.device)
            if name in self._in_stacks:
                parent, expert, projection = self._in_stacks[name]
                if not isinstance(model.get_submodule(parent), AdaptedExperts):
                    model.set_submodule(parent, AdaptedExperts(model.get_submodule(parent)))
                model.get_submodule(parent).adapters[expert, projection] = update
            elif isinstance(module := model.get_submodule(name), PackedLinear):
                module.adapter = update
            else:
                self._plain[name] = adapted_module(module, update)
                model.set_submodule(name, self._plain[name])
        model.register_state_dict_pre_hook(functools.partial(_say_left_out, self._folder))

    def mention_idle(self, model: Any) -> None:
        """Some models read a linear's weight and never call it. Those linears cannot be packed."""
        if self._plain and (idle := never_called(model, self._plain)):
            log.warning("%s: on text, the model never calls %s, so it runs unadapted", self._folder, some(idle))


def _say_left_out(folder: Path, *_: Any) -> None:
    log.warning("The state dict, and what is saved of it, is the base model's; apply %s again when loading it", folder)
