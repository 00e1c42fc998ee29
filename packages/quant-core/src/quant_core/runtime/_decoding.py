"""Runs a model token by token. On a GPU, a step is one CUDA graph over a cache of fixed size."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import QuantError, first_line, log
from ..models import _internals
from ..models._stepping import fewer_kernels
from ..models._whole import growing_attention
from ._adapter import overlapped

_HEADROOM = 1024
Choose = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From the ids so far and float32 logits: the next token `[1]`, and whether it is the last."""


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    """What waits for the GPU cannot be captured. This finds it out before a capture is spoiled."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Decoder:
    """One sequence of at most `length` tokens. Call it under `torch.no_grad()`."""

    def __init__(self, model: Any, length: int, graphs: bool = True) -> None:
        self._model, self._length = model, length
        self._argument, self._cache = _internals.cache_argument(model), None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._may_capture = graphs and model.device.type == "cuda" and _internals.can_fix_cache(model)

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def _run(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        output = self._model(input_ids=ids, use_cache=True, **{self._argument: cache}, **self._options)
        if (cache := _internals.cache_of(output)) is None:
            raise QuantError(f"{type(self._model).__name__} keeps no cache of a known kind, so it cannot run by steps")
        return output.logits[:, -1].float(), cache

    @functools.cached_property
    def _options(self) -> dict[str, int]:
        return _internals.last_logits_only(self._model)

    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        """The logits after a prompt `[1, tokens]`."""
        with growing_attention():
            logits, self._cache = self._run(ids, None)
        self._graph, self._used, self._room = None, ids.shape[1], 0
        return logits

    def step(self, token: torch.Tensor) -> torch.Tensor:
        """The logits after one more token. They hold until the next step."""
        if self._used >= self._room:
            self._make_room(token)
        self._used += 1
        if self._graph is None:
            with growing_attention():
                logits, self._cache = self._run(token[None], self._cache)
            return logits
        self._token.copy_(token)
        self._graph.replay()
        return self._logits

    def _make_room(self, token: torch.Tensor) -> None:
        """In stages: an answer may end long before its limit, and a graph attends to the whole cache."""
        self._room = max(min(self._length, self._used + max(_HEADROOM, self._used // 4)), self._used + 1)
        self._may_capture = self._may_capture and self._capture(token)
        if not self._may_capture:
            _internals.reserve_cache(self._cache, self._room)

    def _capture(self, token: torch.Tensor) -> bool:
        position = torch.full((), self._used, device=token.device)
        self._token, graph, stream = token[None].clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream(token.device)
        stream.wait_stream(torch.cuda.current_stream(token.device))
        try:
            with torch.cuda.stream(stream), fewer_kernels(self._model), overlapped(token.device):
                if (cache := _internals.fixed_cache(self._cache, self._room, position)) is None:
                    return False
                self._run(self._token, cache)  # libraries set themselves up
                with _without_waiting():
                    self._run(self._token, cache)
                with torch.cuda.graph(graph, stream=stream):
                    self._logits, _ = self._run(self._token, cache)
                    position += 1
        except (RuntimeError, TypeError, ValueError) as error:
            if self.has_graph:
                raise  # the cache is a graph's by now
            log.warning("decoding without a CUDA graph, which is slower: %s", first_line(error))
            return False
        finally:
            stream.synchronize()
        self._graph, self._cache = graph, cache
        return True

    def tokens(self, ids: torch.Tensor, choose: Choose) -> Iterator[int]:
        """What follows a prompt. A graph runs one step ahead, so that the GPU never waits for the caller."""
        logits = self.prefill(ids)
        for room in reversed(range(self._length - ids.shape[1])):
            token, is_last = choose(ids, logits)
            ids = torch.cat([ids, token[None]], 1)
            is_ahead = self.has_graph and room > 0
            news = torch.cat([token, is_last]).to("cpu", non_blocking=is_ahead)
            if is_ahead:
                arrival = torch.cuda.current_stream(token.device).record_event()
                logits = self.step(token)
                arrival.synchronize()
            yield int(news[0])
            if news[1] or not room:
                return
            if not is_ahead:
                logits = self.step(token)
