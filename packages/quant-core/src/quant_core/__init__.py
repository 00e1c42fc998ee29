"""Quantize Hugging Face language models, and load and run them.

Importing this package lets `AutoModelForCausalLM.from_pretrained` open EXL3 folders. Only the
names in `__all__` are public.
"""

from ._errors import QuantError
from .methods._awq import AWQ
from .methods._exl3 import EXL3
from .methods._gptq import GPTQ
from .methods._integer import RTN
from .methods._paro import ParoQuant
from .methods._qqq import QQQ
from .pipeline._export import export
from .pipeline._quantize import quantize
from .pipeline._report import ModuleReport, Report
from .runtime._layer import linear
from .runtime._load import load
from .runtime._single_layer import quantize_layer

__all__ = [
    "AWQ",
    "EXL3",
    "GPTQ",
    "QQQ",
    "RTN",
    "ModuleReport",
    "ParoQuant",
    "QuantError",
    "Report",
    "export",
    "linear",
    "load",
    "quantize",
    "quantize_layer",
]
