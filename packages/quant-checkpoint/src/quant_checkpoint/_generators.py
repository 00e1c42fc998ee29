"""The random generators of Python, NumPy and torch."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ._errors import CheckpointError
from ._tensors import usable_device

TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def state_of(generator: Any) -> tuple[str, Any]:
    """Its kind, and plain values."""
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    if isinstance(generator, torch.Generator):
        return "torch", (str(generator.device), generator.get_state())
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise CheckpointError(f"cannot store the bit generator {state['bit_generator']}, which is not NumPy's own")
    return "numpy-legacy" if legacy else "numpy", state


def build(kind: str, state: Any) -> Any:
    """A new generator in that state. Raises if it is not a valid one."""
    generator: Any
    if kind == "python":
        generator = random.Random()
        generator.setstate(state)
    elif kind == "torch":
        generator = torch.Generator(usable_device(state[0])).set_state(state[1])
    else:
        bits = {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]]()
        if kind == "numpy":
            bits.state = state
            return np.random.Generator(bits)
        generator = np.random.RandomState(bits)
        generator.set_state(state)
    return generator


def capture() -> dict[str, Any]:
    """Copies of the global generators. CUDA is left asleep if the job has not woken it."""
    return {
        "python": build("python", random.getstate()),
        "numpy": build("numpy-legacy", np.random.get_state(legacy=False)),
        "torch": [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())],
    }


def apply(captured: Mapping[str, Any]) -> None:
    """Takes generators that `build` has made, so every state is known to be valid."""
    state = captured["numpy"].get_state(legacy=False)
    legacy: Any = np.random  # its stubs lack these two
    if type(legacy.get_bit_generator()).__name__ != state["bit_generator"]:
        legacy.set_bit_generator(getattr(legacy, state["bit_generator"])())
    legacy.set_state(state)
    random.setstate(captured["python"].getstate())
    for generator in captured["torch"]:
        if generator.device.type == "cuda":
            torch.cuda.init()  # or seeds that were asked for earlier would be applied after this
            torch.cuda.set_rng_state(generator.get_state(), generator.device)
        else:
            torch.set_rng_state(generator.get_state())
