"""Random LoRA folders, and the plainest way to apply one."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from quant_core.formats import _adapter


def sizes_of(model):
    """The inputs and outputs of every linear."""
    return {
        name: (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }


def write(folder, sizes, ranks=None, **settings):
    """Of rank 4, but for the modules in `ranks`, and of scale 1."""
    generator, tensors, ranks = torch.Generator().manual_seed(0), {}, ranks or {}
    for name, (inputs, outputs) in sizes.items():
        shapes = (ranks.get(name, 4), inputs), (outputs, ranks.get(name, 4))
        for key, shape in zip(_adapter.keys(name), shapes, strict=True):
            tensors[key] = (torch.randn(shape, generator=generator) / 10).half()
    config = _adapter.config(4, list(sizes)) | {"rank_pattern": ranks, "alpha_pattern": ranks} | settings
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / _adapter.WEIGHTS)
    (folder / _adapter.CONFIG).write_text(json.dumps(config))
    return folder


def edit(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / _adapter.WEIGHTS).items()}
    save_file(change(tensors), folder / _adapter.WEIGHTS)


def hooked(model, folder):
    tensors = load_file(folder / _adapter.WEIGHTS, str(model.device))
    for name, module in model.named_modules():
        if _adapter.keys(name)[0] in tensors:
            a, b = (tensors[key].float() for key in _adapter.keys(name))
            if name.endswith(".gate"):
                module.weight.data += b @ a
            else:
                module.register_forward_hook(
                    lambda _, inputs, y, a=a, b=b: (y + inputs[0].float() @ a.T @ b.T).to(y.dtype)
                )
    return model
