"""CUDA graphs and the GPU's rules on the CPU, so that they are tested where there is no GPU.

Like the real ones, a graph runs no Python of the model again, and writes to fixed addresses.
"""

import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves

from torch_naryeltwise import _C
from torch_naryeltwise._fusion.graph.analysis import Target
from torch_naryeltwise._fusion.replay import device_queue, replays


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


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.is_cancelled = [], False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode == "thread_local"
        _push_mode(self)

    def capture_end(self):
        _pop_mode()
        if self.is_cancelled:
            raise RuntimeError("operation failed due to a previous error during capture")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.is_cancelled |= func.overloadpacket.__name__ in ("nonzero", "_local_scalar_dense")
        result = func(*args, **kwargs or {})
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
                for fixed, found in pairs:
                    if isinstance(fixed, torch.Tensor) and fixed is not found:
                        fixed.copy_(found)


def _derive(kernel, *weights, run=_C.Derivation.run):
    """No dispatch mode sees this launch, but a capture does."""
    results = run(kernel, *weights)
    if isinstance(graph := _get_current_dispatch_mode(), Graph):
        graph.calls.append((run, (kernel, *weights), {}, results))
    return results


def emulate(monkeypatch):
    threads = threading.local()
    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Stream=Mock(),
        Event=Mock(),
        current_stream=lambda device: vars(threads).setdefault("stream", Mock()),
        device=nullcontext,
        stream=nullcontext,
        graph_pool_handle=object,
        MemPool=object,
        use_mem_pool=nullcontext,
        empty_cache=Mock(),
    )
    monkeypatch.setattr(_C.Derivation, "run", _derive)
    monkeypatch.setattr(device_queue, "cuda", cuda)
    monkeypatch.setattr(device_queue, "_QUEUES", {})
    monkeypatch.setattr(device_queue.DeviceQueue, "_retire", lambda queue, graph: None)
    monkeypatch.setattr(replays, "REPLAY_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
