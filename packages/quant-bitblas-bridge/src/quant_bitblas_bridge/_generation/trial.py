"""Checks and times kernels on a GPU."""

import statistics

import torch

from .. import _devices, _layout, _native
from .._config import Config

_ROUNDS = 5
_COPIES = 12


def random_tensors(config: Config, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """An operator's tensors, on the generator's device."""
    found = {}
    for name, (shape, dtype) in config.tensors().items():
        empty = torch.empty(shape, dtype=dtype, device=generator.device)
        if dtype == torch.int8:
            found[name] = empty.random_(-128, 128, generator=generator)
        elif name == "zeros":
            found[name] = empty.uniform_(
                0, 2**config.bits if config.zeros_mode == "original" else 0.1, generator=generator
            )
        else:
            found[name] = empty.uniform_(0.02 / 2**config.bits, 0.1 / 2**config.bits, generator=generator)
    if config.kind == "float":
        found["qweight"] &= ~0x40  # no NaN, and nothing huge
    return found


def random_input(config: Config, rows: int, generator: torch.Generator) -> torch.Tensor:
    empty = torch.empty(rows, config.in_features, dtype=getattr(torch, config.A_dtype), device=generator.device)
    if config.A_dtype != "int8":
        return empty.normal_(0, 1 if config.with_scaling else 1 / 64, generator=generator)
    most = 2 if config.out_dtype == "float16" else 127
    return empty.random_(-most, most + 1, generator=generator)


class Trial:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._device = config, device
        self._generator = torch.Generator(device).manual_seed(0)
        self._copies = [random_tensors(config, self._generator)]
        self._cases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._flusher: torch.Tensor | None = None

    def _case(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        if rows not in self._cases:
            x, tensors = random_input(self._config, rows, self._generator), dict(self._copies[0])
            bias = tensors.pop("bias", 0)
            with torch.autocast("cuda", enabled=False):
                self._cases[rows] = x, x.float() @ _layout.dequantize(self._config, **tensors).T + bias
        return self._cases[rows]

    def _launch(self, kernel: _native.Kernel, copy: int, x: torch.Tensor, y: torch.Tensor) -> None:
        tensors = [x, *map(self._copies[copy].get, ("qweight", "scales", "zeros", "bias")), y]
        kernel.launch([0 if own is None else own.data_ptr() for own in tensors], len(x), _devices.stream(self._device))

    def is_right(self, kernel: _native.Kernel, rows: int) -> bool:
        """With whole tiles, and with a last one that is short, whose other rows it must leave alone."""
        x, expected = self._case(rows + 1)
        # Rounding alone stays five times below this, in every output.
        limit = (0.15 if self._config.A_dtype == "bfloat16" else 0.02) * expected.square().mean().sqrt()
        for count in {rows, max(rows - 3, 1)}:
            y = torch.full_like(expected, -12288, dtype=self._config.output_type)
            self._launch(kernel, 0, x[:count], y)
            if not ((y[:count] - expected[:count]).abs().max() <= limit and (y[count:] == -12288).all()):
                return False
        return True

    def microseconds(self, kernel: _native.Kernel, rows: int) -> float:
        """Each launch reads other weights, and the cache is filled with something else before each round."""
        count = _COPIES if rows <= 64 else 3
        while len(self._copies) < count:
            self._copies.append({name: own.clone() for name, own in self._copies[0].items()})
        if self._flusher is None:
            size = torch.cuda.get_device_properties(self._device).L2_cache_size
            self._flusher = torch.zeros(size, dtype=torch.float32, device=self._device)
        x, expected = (own[:rows] for own in self._case(rows + 1))
        y, graph = torch.empty_like(expected, dtype=self._config.output_type), torch.cuda.CUDAGraph()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS)]
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for copy in range(count):
                self._launch(kernel, copy, x, y)
        finally:
            graph.capture_end()
        for start, end in events:
            self._flusher.sum()
            start.record()
            graph.replay()
            end.record()
        events[-1][1].synchronize()
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in events) / count
