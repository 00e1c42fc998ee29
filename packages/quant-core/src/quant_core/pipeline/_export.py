"""Writes a quantized model again in another integer format, without loss, or as plain floats."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._errors import QuantError, about, log
from ..formats import _adapter, _integer_layouts, _integer_peers, _qqq
from ..formats._integer import IntegerWeight
from ..formats._integer_layouts import AWQ, COMPRESSED, V1, V2, Layout
from ..models._checkpoint import Checkpoint, read_json
from ..models._experts import restacked
from ..runtime._integer_layer import IntegerLinear
from ..runtime._load import checked_skeleton, float_dtype
from . import _report
from ._documents import quantizer_tag, untied
from ._journal import holds_state
from ._machine import release
from ._output import check_free, check_room, clear_leftovers, staged, work_folder, work_path, write_documents
from ._shards import Entry, Shards

FORMATS = ("float", V1, V2, AWQ, COMPRESSED)
FILE = "quant_export.json"


@dataclass
class _Output:
    """The new tensors' shapes, and how to write them a layer at a time."""

    entries: dict[str, Entry] = field(default_factory=dict)
    writers: list[Callable[[Shards], None]] = field(default_factory=list)
    documents: dict[str, Any] = field(default_factory=dict)


class _Packed:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.model, self.installed = checked_skeleton(checkpoint)
        if not self.installed.layers:
            raise QuantError(f"{checkpoint.folder} is not quantized; to quantize it, run: quant quantize")
        self.stored_names = self.installed.stored_names
        self.keys = {
            name: {suffix: f"{self.stored_names[name]}.{suffix}" for suffix in layer.stored()}
            for name, layer in self.installed.layers.items()
        }

    def layer(self, name: str, with_codes: bool = True) -> Any:
        """A copy that holds its values."""
        layer, keys, stored = copy.deepcopy(self.installed.layers[name]), self.keys[name], self.checkpoint.tensors
        skipped = [] if with_codes else [keys.get("qweight"), keys.get("weight_packed")]
        tensors = stored.read([key for key in keys.values() if key not in skipped])
        layer.hold({suffix: tensors.get(key, stored.headers[key]) for suffix, key in keys.items()})
        return layer

    def config(self, quantization: dict[str, Any] | None) -> dict[str, Any]:
        config = {
            key: value
            for key, value in self.checkpoint.raw_config.items()
            if key not in ("quantization_config", "compression_config")
        }
        if self.model.get_output_embeddings() in self.installed.layers.values():
            config = untied(config)
        return config | ({"quantization_config": quantization} if quantization else {})


def _floats(packed: _Packed, dtype: torch.dtype) -> _Output:
    output, names = _Output(), packed.installed.names
    if any(layer.facts()["format"] == _qqq.NAME for layer in packed.installed.layers.values()):
        log.warning("The plain model has QQQ's weights, but does not round its activations to int8.")

    def decoded(name: str, with_values: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        layer: Any = packed.layer(name) if with_values else packed.installed.layers[name]
        with about(packed.stored_names[name]):
            matrix = (
                layer.matrix() if with_values else torch.empty(layer.in_features, layer.out_features, device="meta")
            )
            matrix, bias = matrix.to(dtype), None if layer.bias is None else layer.bias[: layer.out_features].to(dtype)
            if with_values and not matrix.isfinite().all():
                raise QuantError(f"its weights are beyond the range of {dtype}; export with another dtype")
        return matrix, bias

    def single(name: str, with_values: bool) -> Iterator[dict[str, torch.Tensor]]:
        matrix, bias = decoded(name, with_values)
        own = {"weight": matrix if names.stores_inputs_first(name) else matrix.T}
        own |= {"bias": bias} if bias is not None and names.has_bias(name) else {}
        if with_values and bias is not None and "bias" not in own and bias.any():
            raise QuantError(f"{packed.stored_names[name]} has a bias, and the config gives the plain model none")
        yield {f"{packed.stored_names[name]}.{suffix}": tensor for suffix, tensor in own.items()}

    def stacked(owner: str, with_values: bool) -> Iterator[dict[str, torch.Tensor]]:
        split = packed.model.get_submodule(owner)
        prefix = packed.stored_names[f"{owner}.0.{split.names[0]}"].rsplit(".", 2)[0]
        for expert in range(len(split)):
            parts = [decoded(f"{owner}.{expert}.{name}", with_values) for name in split.names]
            yield {f"{prefix}.{name}": t[None] for name, t in restacked(names.experts[owner], parts).items()}

    sources = {}
    for name in packed.installed.layers:
        owner = name.rsplit(".", 2)[0]
        apart = owner not in names.experts or names.reads_experts_apart(owner, packed.stored_names)
        sources[name if apart else owner] = (
            functools.partial(single, name) if apart else functools.partial(stacked, owner)
        )
    for source in sources.values():
        pieces = list(source(False))
        for key, first in pieces[0].items():
            output.entries[key] = Entry.of(first if len(pieces) == 1 else first.expand(len(pieces), *first.shape[1:]))
        output.writers.append(functools.partial(_write_pieces, functools.partial(source, True)))
    config = {key: value for key, value in packed.config(None).items() if key != "torch_dtype"}
    output.documents["config.json"] = config | {"dtype": str(dtype).removeprefix("torch.")}
    return output


def _write_pieces(pieces: Callable[[], Iterable[dict[str, torch.Tensor]]], shards: Shards) -> None:
    for piece in pieces():
        for key, tensor in piece.items():
            shards.write(key, tensor)


def _converted(weight: IntegerWeight, form: str, group_size: int | None) -> tuple[Layout, dict[str, torch.Tensor]]:
    if reason := _integer_layouts.obstacle(weight, form):
        raise QuantError(reason)
    if group_size and group_size != weight.group_size:
        weight = weight.regrouped(group_size)
    if form != COMPRESSED:
        weight = dataclasses.replace(weight, scales=weight.scales.half())
    layout = Layout(
        form, weight.bits, weight.group_size, weight.zeros is None and form != AWQ, weight.groups is not None
    )
    unwanted = {"weight_g_idx", *(["weight_zero_point"] if layout.sym else [])}
    return layout, {suffix: t for suffix, t in _integer_layouts.write(weight, layout).items() if suffix not in unwanted}


def _integers(packed: _Packed, form: str) -> _Output:
    layers: dict[str, Any] = packed.installed.layers
    if not all(isinstance(layer, IntegerLinear) for layer in layers.values()):
        own = next(iter(layers.values())).facts()["format"]
        raise QuantError(f"{own}'s weights lie on no integer grid that {form} can hold; use the format float")
    sizes = [layer.in_features if layer.group_size == -1 else layer.group_size for layer in layers.values()]
    # AWQ has one group size for a whole model. A group can be split without loss.
    common = math.gcd(*sizes) if form == AWQ and len({layer.group_size for layer in layers.values()}) > 1 else None

    def convert(name: str, with_codes: bool) -> tuple[Layout, dict[str, torch.Tensor]]:
        with about(packed.stored_names[name]):
            layout, tensors = _converted(packed.layer(name, with_codes).unpacked(), form, common)
        return layout, {f"{packed.stored_names[name]}.{suffix}": tensor for suffix, tensor in tensors.items()}

    output, layouts = _Output(), {}
    for name in layers:
        layouts[packed.stored_names[name]], headers = convert(name, with_codes=False)
        output.entries |= {key: Entry.of(header) for key, header in headers.items()}
        output.writers.append(functools.partial(_write_pieces, lambda name=name: [convert(name, True)[1]]))  # type: ignore[misc]
    plain, head = packed.installed.plain_linears(packed.model)
    config = _integer_peers.integer_config(layouts, plain, head)
    if form in (V1, V2):
        config["meta"] = {"quantizer": [quantizer_tag()]}
        shapes = {packed.stored_names[name]: (layer.in_features, layer.out_features) for name, layer in layers.items()}
        for note in _integer_peers.peer_limits({name: (layouts[name], *shapes[name]) for name in layouts}, plain):
            log.warning(note)
    if common and common not in (32, 64, 128):
        log.warning("The layers share only a group size of %d, which other programs' kernels may refuse.", common)
    if form == COMPRESSED and packed.checkpoint.config().dtype == torch.bfloat16:
        log.warning("The scales keep their stored type. A program that loads them as bfloat16 rounds them slightly.")
    output.documents = {
        "config.json": packed.config(config),
        **({} if form == COMPRESSED else {_integer_peers.SIDE_FILE: config}),
    }
    return output


@torch.no_grad()
def export(
    model: str | os.PathLike[str], out: str | os.PathLike[str], format: str, *, dtype: torch.dtype | str | None = None
) -> None:
    """Writes a quantized folder or Hub model into the new folder `out`, in another format.

    Among `gptq`, `gptq_v2`, `awq` and `compressed-tensors`, every weight keeps its exact value, or
    the reason why it cannot is raised. `float` decodes any format to `dtype`, by default the model's.
    """
    form, out = str(format).strip().lower(), Path(os.path.expanduser(out)).resolve()
    if form not in FORMATS:
        raise QuantError(f"format is {format!r}; use one of {', '.join(FORMATS)}")
    if dtype is not None and form != "float":
        raise QuantError(f"dtype is for the format float; {form} keeps the stored types")
    checkpoint = Checkpoint(model)
    is_there = check_free(out, checkpoint.folder, FILE)
    packed, config = _Packed(checkpoint), checkpoint.config()
    dtype = float_dtype(dtype or config.dtype or config.get_text_config().dtype or torch.float16)
    output = _floats(packed, dtype) if form == "float" else _integers(packed, form)
    stored, replaced = checkpoint.tensors, {key for keys in packed.keys.values() for key in keys.values()}
    carried = {key: Entry.stored(stored, key) for key in stored.headers if key not in replaced}
    if not is_there:
        check_room(out, sum(entry.nbytes for entry in itertools.chain(carried.values(), output.entries.values())))
    source = hashlib.sha256(
        b"".join([*checkpoint.digests.values(), json.dumps(checkpoint.quantization).encode()])
    ).hexdigest()
    request = {"version": 1, "source": source, "format": form, "dtype": str(dtype) if form == "float" else None}
    if is_there:
        before = read_json(out / FILE)
        if changed := [name for name, value in request.items() if before.get(name) != value]:
            raise QuantError(
                f"{out} holds an export with other {', '.join(changed)}; remove it or choose another folder"
            )
        Checkpoint(out)  # raises if its weights or config have been damaged since
        log.info("%s already holds this result.", out)
        clear_leftovers(out)
        return
    if holds_state(work_path(out)):
        raise QuantError(f"{work_path(out)} holds an interrupted run for {out}; choose another folder")
    with work_folder(out) as work, staged(work, out, checkpoint) as folder:
        shards = Shards(folder, carried | output.entries)
        for write in output.writers:
            write(shards)
            release()
        for key in carried:
            shards.write_bytes(key, stored.chunks(key))
        if (checkpoint.folder / _adapter.FOLDER).is_dir():  # the weights that it repairs keep their values
            shutil.copytree(
                checkpoint.folder / _adapter.FOLDER, folder / _adapter.FOLDER, copy_function=shutil.copyfile
            )
        (folder / _report.FILE).unlink(missing_ok=True)  # it describes the source's tensors
        write_documents(folder, {**output.documents, **shards.finish(), FILE: request})
