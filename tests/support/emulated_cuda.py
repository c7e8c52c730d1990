"""CUDA graphs and the GPU's rules on the CPU, so that they are tested where there is no GPU.

Like the real ones, a graph runs no Python of the model again, and writes to fixed addresses.
"""

import math
import threading
import weakref
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_naryeltwise import _C
from torch_naryeltwise._fusion.graph.analysis import Target
from torch_naryeltwise._fusion.graph.derivation import Check, Derivation
from torch_naryeltwise._fusion.ops import lowering
from torch_naryeltwise._fusion.replay import gpu
from torch_naryeltwise._fusion.replay.memory import borrowed

_RUN = _C.Derivation.run


def use_gpu_rules(monkeypatch, device):
    def add_relu(x, weight, residual, alpha, bias, *geometry):
        result = F.conv2d(x, weight, bias, *geometry)
        return (result + residual if alpha else result).relu()

    if device == "cpu":
        monkeypatch.setattr(Target, "is_on_gpu", lambda target, node: True)
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(
            torch, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, None, 0, *rest)
        )


class _LateKernel:
    """As on a GPU, an exceeded limit does not stop the derivation. It raises an alarm, which the
    host sees only once it has waited."""

    def __init__(self, device):
        self._checked, self._unchecked = _C.Derivation(device), _C.Derivation(device)
        self.sources, self._has_failed, self._alarm = self._checked.sources, False, False

    def add_job(self, layouts, dtype, fold, vectors, limits):
        self._checked.add_job(layouts, dtype, fold, vectors, limits)
        fold = fold and (*fold[:2], None, fold[3])
        self._unchecked.add_job(layouts, dtype, fold, vectors, [(x, math.inf) for x, _ in limits])

    def run(self, *weights):
        return _derive(self, *weights, run=_LateKernel._run)

    def _run(self, *weights):
        self._has_failed |= _RUN(self._checked, *weights) is None
        return _RUN(self._unchecked, *weights)

    def synchronize(self):
        self._alarm = self._has_failed

    def has_alarm(self):
        return self._alarm

    def find_failures(self, failures, *weights):
        self.synchronize()
        self._checked.find_failures(failures, *weights)


def report_limits_late(monkeypatch, device):
    class LateDerivation(Derivation):
        def __init__(self, graph, device):
            super().__init__(graph, device)
            self.kernel, self.reports_late = _LateKernel(device), True

    def check(self, derivation):
        self._kernel = self._event = derivation.kernel

    if device == "cpu":
        monkeypatch.setattr(lowering, "Derivation", LateDerivation)
        monkeypatch.setattr(Check, "__init__", check)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


class Graph(TorchDispatchMode):
    """A capture runs the calls, to get their results' sizes, and then undoes their effects."""

    def __init__(self, may_draw=True):
        super().__init__()
        self.calls, self.memory, self.backups = [], {}, {}
        self.may_draw, self.is_cancelled = may_draw, False

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.random_state = torch.get_rng_state()
        _GRAPHS[pool].add(self)
        _push_mode(self)

    def capture_end(self):
        _pop_mode()
        torch.set_rng_state(self.random_state)
        for memory, backup in self.backups.values():
            memory.copy_(backup)
        self.backups = {}
        if self.is_cancelled:
            raise RuntimeError("operation failed due to a previous error during capture")
        return self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.is_cancelled |= name in ("nonzero", "_local_scalar_dense")
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
        if is_draw and not self.may_draw:
            raise RuntimeError("the generator is not in capture mode")
        for memory in _memories_of((args, kwargs)):
            if memory.data_ptr() not in (*self.memory, *self.backups):
                self.backups[memory.data_ptr()] = _unowned(memory), memory.clone()
        result = func(*args, **kwargs or {})
        for memory in _memories_of(result):
            if memory.data_ptr() not in self.backups:
                self.memory.setdefault(memory.data_ptr(), memory)
        if not (func.is_view or torch.Tag.inplace_view in func.tags or "empty" in name):
            self.add(func, args, kwargs or {}, result)
        return result

    def add(self, *call):
        """A real graph has only addresses, and keeps neither weights nor autograd's nodes alive."""
        self.calls.append(tree_map_only(torch.Tensor, _address_of, call))
        self.memory |= {x.data_ptr(): x for x in _memories_of(call[1:]) if x.nbytes() <= 8}

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
                for fixed, found in pairs:
                    if isinstance(fixed, torch.Tensor) and fixed.data_ptr() != found.data_ptr():
                        fixed.copy_(found)


_GRAPHS = defaultdict(weakref.WeakSet)  # by their pool


def _memories_of(values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_meta)
    return [x.untyped_storage() for x in tensors]


def _unowned(memory):
    place = memory.data_ptr(), memory.device, memory.nbytes()
    return torch._C._construct_storage_from_data_pointer(*place)


def _address_of(x):
    with _disable_current_modes():
        if x.is_meta:
            return x
        own = borrowed(x)
        return own.conj() if x.is_conj() else own


def _derive(kernel, *weights, run=_RUN):
    """No dispatch mode sees this launch, but a capture does."""
    results = run(kernel, *weights)
    if isinstance(graph := _get_current_dispatch_mode(), Graph):
        graph.memory |= {x.data_ptr(): x for x in _memories_of(results)}
        graph.add(run, (kernel, *weights), {}, results)
    return results


def emulate(monkeypatch):
    threads, stream = threading.local(), SimpleNamespace(cuda_stream=0)
    stream.wait_stream = stream.wait_event = stream.record = lambda other: None

    def begin_capture(device):
        Graph(may_draw=False).capture_begin(threads.pool)

    def memory_snapshot(pool, include_traces):
        sizes = [sum(x.nbytes() for x in graph.memory.values()) for graph in _GRAPHS[pool]]
        return [{"total_size": max(sizes, default=0)}]

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Event=lambda: stream,
        current_stream=lambda device: stream,
        device=nullcontext,
        stream=nullcontext,
        graph_pool_handle=object,
        memory_snapshot=memory_snapshot,
        memory_stats_as_nested_dict=lambda device: {"requested_bytes": {"all": {"current": 0}}},
        empty_cache=lambda: None,
        get_allocator_backend=lambda: "native",
        get_device_properties=lambda device: SimpleNamespace(total_memory=80 * 2**30),
        is_current_stream_capturing=lambda: False,
    )
    allocator = SimpleNamespace(
        _cuda_getCurrentRawStream=lambda device: threading.get_ident(),
        _cuda_beginAllocateCurrentStreamToPool=lambda device, pool: setattr(threads, "pool", pool),
        _cuda_endAllocateToPool=lambda device, pool: None,
        _cuda_releasePool=lambda device, pool: None,
    )
    native = SimpleNamespace(
        begin_capture=begin_capture,
        end_capture=lambda device: _get_current_dispatch_mode().capture_end(),
    )
    monkeypatch.setattr(_C.Derivation, "run", _derive)
    stand_ins = {"cuda": cuda, "_allocator": allocator, "native": native, "_GPUS": {}}
    stand_ins |= {"private_stream": lambda device: stream, "captures_privately": lambda x: True}
    for name, value in (stand_ins | {"REPLAY_DEVICES": ("cpu",)}).items():
        monkeypatch.setattr(gpu, name, value)
    # A graph may outlive its test, and so this emulation.
    monkeypatch.setattr(gpu.Gpu, "_retire", lambda *arguments: None)


def count_replays(monkeypatch, device):
    if device == "cpu":
        emulate(monkeypatch)
    capture, seen = gpu.Gpu.capture, []

    def capture_and_count(*arguments):
        graph, result = capture(*arguments)
        replay = graph.replay
        graph.replay = lambda: (seen.append(None), replay())
        return graph, result

    monkeypatch.setattr(gpu.Gpu, "capture", capture_and_count)
    return seen
