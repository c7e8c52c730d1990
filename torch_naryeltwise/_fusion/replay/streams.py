"""A stream for captures that no other code has, and the test that a capture on it is private.

PyTorch's own streams are shared, so a capture on one could swallow another thread's kernels. On any
ordinary stream, another thread's `synchronize()` would also fail, and cancel the capture. That does
not happen on the stream of a green context, even of one that spans the whole GPU.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_void_p
from functools import cache

import torch
from torch import cuda

from ..._extension import native

_RESOURCE_OF_SMS, _WITH_DEFAULT_STREAM, _NON_BLOCKING = 1, 1, 1
_RESOURCE_BYTES = 4096  # more than any release's CUdevResource
_STREAMS_OF_A_PRIORITY, _PRIORITIES = 32, 4  # of PyTorch's pool


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _succeeds(name: str, *arguments: object) -> bool:
    """Drivers before CUDA 12.5 lack some of these functions."""
    return hasattr(_driver(), name) and getattr(_driver(), name)(*arguments) == 0


def private_stream(device: torch.device) -> cuda.Stream:
    """It is a green context's if there can be one. Both last as long as the process."""
    stream, description, context = c_void_p(), c_void_p(), c_void_p()
    sms, index = ctypes.create_string_buffer(_RESOURCE_BYTES), device.index
    with cuda.device(device):
        cuda.mem_get_info()  # A new thread gets its context from its first call of the runtime.
        is_green = (
            _succeeds("cuDeviceGetDevResource", index, sms, _RESOURCE_OF_SMS)
            and _succeeds("cuDevResourceGenerateDesc", byref(description), sms, 1)
            and _succeeds(
                "cuGreenCtxCreate", byref(context), description, index, _WITH_DEFAULT_STREAM
            )
            and _succeeds("cuGreenCtxStreamCreate", byref(stream), context, _NON_BLOCKING, 0)
        )
        if not (is_green or _succeeds("cuStreamCreate", byref(stream), _NON_BLOCKING)):
            raise RuntimeError("CUDA could not create a stream")
    return cuda.ExternalStream(stream.value, device)


def captures_privately(stream: cuda.Stream) -> bool | None:
    """NVIDIA does not promise it, so this synchronises the device during an empty capture. That
    would cancel a capture of another thread's, and so it gives None while there is one."""
    if threading.active_count() > 1 and _is_pytorch_capturing(stream.device):
        return None
    with cuda.device(stream.device), cuda.stream(stream):
        native.begin_capture(stream.device)
        try:
            try:
                cuda.synchronize()
            finally:
                native.end_capture(stream.device)
        except RuntimeError:
            return False
    return True


def _is_pytorch_capturing(device: torch.device) -> bool:
    priorities = [-level for level in range(_PRIORITIES) for _ in range(_STREAMS_OF_A_PRIORITY)]
    handles = [c_void_p(cuda.Stream(device, priority).cuda_stream) for priority in priorities]
    # These calls keep the GIL, so that no other thread is likely to begin a capture meanwhile.
    ask, status = ctypes.PyDLL("libcuda.so.1").cuStreamIsCapturing, c_int()
    return any(ask(handle, byref(status)) or status.value for handle in handles)
