"""Captures and orders the CUDA graphs of one device.

They all share one memory pool, so their intermediate tensors take the room of the largest graph,
and not of all together. cuBLAS's workspace is shared among them in any case. So only one may run at
a time, whichever thread or stream asks for it.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, cuda

_QUEUES: dict[torch.device, "DeviceQueue"] = {}


def queue_of(device: torch.device) -> "DeviceQueue":
    return _QUEUES.get(device) or _QUEUES.setdefault(device, DeviceQueue(device))


class DeviceQueue:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        # PyTorch hands its streams out in turns, and few programs ask for those of high priority.
        self._capture_stream = cuda.Stream(device, priority=-1)
        self._last_stream, self._last_turn = self._capture_stream, cuda.Event()
        self._pool = cuda.graph_pool_handle()
        self._graphs_in_pool: weakref.WeakSet[cuda.CUDAGraph] = weakref.WeakSet()
        with cuda.device(device):
            self._workspaces = cuda.MemPool()
        self._retired: list[cuda.CUDAGraph] = []
        self._broken: list[cuda.CUDAGraph] = []

    def take_turn(self, work: Callable[[], Any], buffers: Sequence[Tensor]) -> Any:
        """The work, which uses the buffers, follows the last turn's on the caller's stream."""
        stream = cuda.current_stream(self._device)
        with self._lock:
            if stream != self._last_stream:
                stream.wait_event(self._last_turn)
                self._last_stream = stream
            for buffer in buffers:
                buffer.record_stream(stream)
            try:
                return work()
            finally:
                self._last_turn.record(stream)

    def capture(self, function: Callable[[], Any], owner: object) -> tuple[cuda.CUDAGraph, Any]:
        """Gives the graph and the function's result. It needs a turn, and does not replay."""
        self._retired.clear()
        keeping_the_pool = list(self._graphs_in_pool)
        if not keeping_the_pool:  # A pool ends with its last graph, but keeps its memory.
            self._pool = cuda.graph_pool_handle()
            cuda.empty_cache()
        graph = cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the whole device, and empty the cache, every time.
        with cuda.device(self._device), cuda.stream(self._capture_stream):
            self._place_workspaces()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                self._end_capture(graph)
        self._graphs_in_pool.add(graph)
        weakref.finalize(owner, self._retire, graph).atexit = False
        return graph, result

    def _place_workspaces(self) -> None:
        """PyTorch gives cuBLAS its workspaces at their first use on a stream, and frees them when
        another graph ends or Inductor captures one. In a lasting pool they stay valid even so."""
        self._capture_stream.wait_stream(self._last_stream)
        with cuda.use_mem_pool(self._workspaces), torch.autocast(self._device.type, enabled=False):
            x = torch.zeros(16, 16, dtype=torch.float32, device=self._device)
            torch.addmm(x[0], x @ x, x)
        self._last_stream.wait_stream(self._capture_stream)

    def _end_capture(self, graph: cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has cancelled the capture. PyTorch 2.11 then leaves its allocator pointing at the
            # graph, and its random generator refusing all work until some capture has ended well.
            self._broken.append(graph)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            self._graphs_in_pool.clear()
            self._broken.append(blank := cuda.CUDAGraph())
            blank.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            blank.capture_end()
            raise

    def _retire(self, graph: cuda.CUDAGraph) -> None:
        """The garbage collector may run during a capture, which a graph's end would cancel."""
        if cuda.is_current_stream_capturing():
            self._retired.append(graph)
