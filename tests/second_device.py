"""A device that computes on the CPU, but like a GPU refuses to mix its tensors with the CPU's.

Importing this registers it for the rest of the process, so tests run it as a script: SOURCE OUT METHOD BITS.
"""

import sys

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import quant_core
from quant_core.methods import _exl3, _sweep

_setup_privateuseone_for_python_backend("remote")
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("remote", 0)
aten, _tensor = torch.ops.aten, torch.tensor
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _without_lists(index):
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    return _tensor(index, dtype=None if index else torch.int64) if isinstance(index, list) else index


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, inner):
        own = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
        )
        own.inner = inner
        return own

    def tolist(self):
        return self.inner.tolist()

    def new_tensor(self, data, dtype=None):
        return _tensor(data, dtype=dtype or self.dtype).to(DEVICE)

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(_without_lists(index), value if torch.is_tensor(value) else self.new_tensor(value))

    def __repr__(self):
        return f"Remote({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {}) if set(types) == {cls} else NotImplemented


def _run(operator, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    checked = (args[0], args[2:]) if operator.overloadpacket in _INDEXING else given
    for own in tree_leaves(checked) if operator is not aten.copy_.default else ():
        if isinstance(own, torch.Generator) or (isinstance(own, torch.Tensor) and own.is_cpu and own.dim()):
            raise RuntimeError(f"{operator} got tensors on two devices")
    if operator._schema.is_mutable and args[0].__class__ is torch.Tensor and operator is not aten.copy_.default:
        raise RuntimeError(f"{operator} writes to the CPU from another device")
    target = kwargs.get("device") or DEVICE
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    args, kwargs = tree_map_only(Remote, lambda own: own.inner, (args, kwargs))
    if operator is aten.mm.dtype:
        assert args[0].dtype == args[1].dtype
        operator, args = aten.mm.default, [own.to(args[2]) for own in args[:2]]
    result = operator(*args, **kwargs)
    if torch.device(target).type == "cpu":
        return result
    known = {id(getattr(own, "inner", own)): own for own in given if isinstance(own, torch.Tensor)}
    return tree_map_only(torch.Tensor, lambda own: known[id(own)] if id(own) in known else Remote(own), result)


def _from_data(data, device=None, **options):
    return _tensor(data, **options) if device is None else _tensor(data, device="cpu", **options).to(device)


_device_constructors()  # it remembers which functions a default device applies to
torch.tensor = _from_data
_library = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default):
    _library.impl(_operator, lambda *args, _own=_operator, **kwargs: _run(_own, *args, **kwargs), "PrivateUse1")
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_sweep._recorded = lambda block: block.round
_exl3.BAND_TILES[DEVICE.type] = _exl3.BAND_TILES["cuda"]

if __name__ == "__main__":
    source, out, method, bits = sys.argv[1:]
    rows = torch.randint(4, 260, (8, 64), generator=torch.Generator().manual_seed(0))
    quant_core.quantize(source, out, getattr(quant_core, method)(float(bits)), rows, device=DEVICE, effort="max")
