"""Captures and orders the CUDA graphs of one device. Apart from streams.py, it alone talks to CUDA.

Graphs share memory pools, and cuBLAS's workspace. So only one may run at a time, whichever thread
or stream asks for it.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import cuda

from ..._extension import native
from .pools import Pool, Pools
from .streams import captures_privately, private_stream

REPLAY_DEVICES = () if torch.version.hip else ("cuda",)
_GPUS: dict[torch.device, "Gpu"] = {}
_allocator: Any = torch._C


class Graph(Protocol):
    def replay(self) -> None: ...


def gpu_of(device: torch.device) -> "Gpu":
    return _GPUS.get(device) or _GPUS.setdefault(device, Gpu(device))


def free_memory() -> bool:
    """Drops every graph that no backward pass waits for, and says if there was any."""
    return any([gpu.drop(gpu.pools.all()) for gpu in list(_GPUS.values())])


def is_capturing_privately() -> bool:
    """Whether this thread is in a capture in which nothing can draw random numbers."""
    return any(gpu.private_capturer == threading.get_ident() for gpu in list(_GPUS.values()))


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device, self.pools, self.lock = device, Pools(), threading.RLock()
        self.total_bytes = cuda.get_device_properties(device).total_memory
        self.private_capturer: int | None = None
        self._own_stream = private_stream(device)
        self._captures_privately: bool | None = None
        self._last_stream, self._last_turn = self._own_stream, cuda.Event()
        self._last_handle = self._own_stream.cuda_stream
        self._workspaces = cuda.graph_pool_handle()
        self._capturing = threading.Lock()
        self._retired: list[tuple[Graph | None, Any]] = []
        self._broken: list[cuda.CUDAGraph] = []

    def lasting_obstacle(self, is_requested: bool) -> str:
        """Why nothing will ever be captured, as far as that is known."""
        if (allocator := cuda.get_allocator_backend()) != "native":
            return f"the allocator {allocator} has no pools for CUDA graphs"
        if self._captures_privately is False and not is_requested:
            return "with this driver a capture could disturb other threads, so it needs a request"
        return ""

    def obstacle(self, is_requested: bool) -> str:
        """Why nothing may be captured just now."""
        if is_requested or self._captures_privately is not None or self.lasting_obstacle(False):
            return self.lasting_obstacle(is_requested)
        with self.lock, self._capturing:
            self._captures_privately = captures_privately(self._own_stream)
        is_unknown = self._captures_privately is None
        return "another thread was capturing" if is_unknown else self.lasting_obstacle(False)

    def take_turn(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The work follows the last turn's, on the caller's stream."""
        handle = _allocator._cuda_getCurrentRawStream(self.device.index)
        with self.lock:
            if handle != self._last_handle:
                stream = cuda.current_stream(self.device)
                stream.wait_event(self._last_turn)
                self._last_stream, self._last_handle = stream, handle
            try:
                return work(*arguments)
            finally:
                self._last_turn.record(self._last_stream)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """It needs a turn, between whose earlier and later work it lies."""
        self._own_stream.wait_stream(self._last_stream)
        try:
            with cuda.device(self.device), cuda.stream(self._own_stream):
                self._place_workspaces()
                yield
        finally:
            self._last_stream.wait_stream(self._own_stream)

    def capture(self, function: Callable[[], Any], pool: Pool, draws: bool) -> tuple[Graph, Any]:
        """Gives the graph and the function's result. It needs a turn, and runs nothing."""
        keeping_the_pool = list(pool.graphs)
        if not keeping_the_pool:  # A pool ends with its last graph.
            pool.handle, pool.size = cuda.graph_pool_handle(), 0
        graph = _GraphInPool()
        try:
            # The lock comes first, since a graph that ends may free the workspaces just placed.
            with self._capturing, self.own_stream():
                record = self._record_with_generator if draws else self._record
                result = record(function, pool.handle, graph)
        finally:
            self._release_retired()
            segments = cuda.memory_snapshot(pool.handle, include_traces=False)
            pool.size = sum(segment["total_size"] for segment in segments)
        if not pool.size:
            raise RuntimeError("PyTorch's allocator does not cache, and so keeps no addresses")
        pool.graphs.add(graph)
        return graph, result

    def drop(self, pools: list[Pool]) -> bool:
        """Gives back the memory of those that are idle, and says if they had any."""
        with self.lock:
            had_graphs = any([pool.clear() for pool in pools if pool.is_idle()])
        if had_graphs:
            self.empty_cache()
        return had_graphs

    def empty_cache(self) -> None:
        cuda.empty_cache()

    def requested_bytes(self) -> int:
        statistics = cuda.memory_stats_as_nested_dict(self.device)
        return int(statistics["requested_bytes"]["all"]["current"])

    def grow(self, pool: Pool, size: int) -> None:
        """Within a capture, gives the pool what it lacks of this size as one segment.

        PyTorch joins free blocks only within a segment. With a segment for each activation, large
        gradients could not use the room that small activations leave.
        """
        if size <= pool.size:
            return
        settings = _allocator._cuda_memorySnapshot((*pool.handle, False))["allocator_settings"]
        if settings["max_split_size"] < 0:  # With that limit, the segment could not be cut up.
            torch.empty(size - pool.size, dtype=torch.uint8, device=self.device)

    def _record(self, function: Callable[[], Any], pool: Any, graph: "_GraphInPool") -> Any:
        _allocator._cuda_beginAllocateCurrentStreamToPool(self.device.index, pool)
        try:
            native.begin_capture(self.device)
            self.private_capturer = threading.get_ident()
            try:
                result = function()
            except BaseException:
                with suppress(RuntimeError):  # CUDA's own error would only hide the first.
                    native.end_capture(self.device)
                raise
            graph.replay = native.end_capture(self.device).replay
            return result
        finally:
            self.private_capturer = None
            _allocator._cuda_endAllocateToPool(self.device.index, pool)
            weakref.finalize(graph, self._retire, None, pool).atexit = False

    def _record_with_generator(
        self, function: Callable[[], Any], pool: Any, graph: "_GraphInPool"
    ) -> Any:
        """Only PyTorch's own capture lets each replay draw new random numbers."""
        own = cuda.CUDAGraph()
        graph.replay = own.replay
        weakref.finalize(graph, self._retire, own, None).atexit = False
        own.capture_begin(pool, capture_error_mode="relaxed")
        try:
            return function()
        finally:
            try:
                own.capture_end()
            except RuntimeError:
                self._recover(own, pool)
                raise

    def _recover(self, cancelled: cuda.CUDAGraph, pool: Any) -> None:
        """After a cancelled capture, PyTorch 2.11 leaves its allocator pointing at the graph, and
        its random generator refusing all work until some capture has ended well."""
        self._broken += [cancelled, blank := cuda.CUDAGraph()]
        with suppress(RuntimeError):
            _allocator._cuda_endAllocateToPool(self.device.index, pool)
        blank.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self.device)
        blank.capture_end()

    def _place_workspaces(self) -> None:
        """PyTorch gives cuBLAS its workspaces at their first use on a stream, and frees them when
        another graph ends or Inductor captures one. In a lasting pool they stay valid even so."""
        _allocator._cuda_beginAllocateCurrentStreamToPool(self.device.index, self._workspaces)
        try:
            with torch.autocast(self.device.type, enabled=False):
                x = torch.zeros(16, 16, dtype=torch.float32, device=self.device)
                torch.addmm(x[0], x @ x, x)
        finally:
            _allocator._cuda_endAllocateToPool(self.device.index, self._workspaces)

    def _retire(self, graph: Graph | None, pool: Any) -> None:
        """The garbage collector may call this on any thread, and during a capture."""
        self._retired.append((graph, pool))
        self._release_retired()

    def _release_retired(self) -> None:
        if not self._retired or cuda.is_current_stream_capturing():
            return
        if self._capturing.acquire(blocking=False):
            try:
                # Before it unmaps an expandable segment, PyTorch waits only for this stream.
                self._own_stream.wait_event(self._last_turn)
                while self._retired:
                    if pool := self._retired.pop()[1]:
                        _allocator._cuda_releasePool(self.device.index, pool)
            finally:
                self._capturing.release()


class _GraphInPool:
    """It keeps its pool's memory for as long as it lives."""

    replay: Callable[[], None]
