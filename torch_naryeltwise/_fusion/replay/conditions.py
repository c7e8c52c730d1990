"""What a CUDA graph fixes beside its tensors' layouts, and when no call may be replayed."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

# The properties of `torch.backends` would take a fifth of a replayed call's time.
_flags: Any = torch._C
# fmt: off
_SETTINGS = (
    _flags._get_cudnn_enabled, _flags._get_cudnn_deterministic,
    _flags._get_deterministic_algorithms,
    *(partial(_flags._get_fp32_precision_getter, "cuda", op) for op in ("conv", "rnn", "matmul")),
    _flags._get_cublas_allow_fp16_accumulation,
    _flags._get_cublas_allow_fp16_reduced_precision_reduction,
    _flags._get_cublas_allow_bf16_reduced_precision_reduction,
    _flags._get_flash_sdp_enabled, _flags._get_mem_efficient_sdp_enabled,
    _flags._get_cudnn_sdp_enabled,
)
# fmt: on


def kernel_settings() -> tuple[Hashable, ...]:
    """Those by which PyTorch chooses its kernels."""
    return tuple([read() for read in _SETTINGS])


def must_launch_singly(device: torch.device) -> bool:
    """In the caller's own capture, and under a tensor mode, such as a counter of operations."""
    return (
        bool(torch._C._len_torch_dispatch_stack())
        or (device.type == "cuda" and _flags._cuda_isCurrentStreamCapturing())
        or has_function_modes()
    )


def has_function_modes() -> bool:
    """Apart from that for a default device."""
    modes = _get_current_function_mode_stack() if _flags._is_torch_function_mode_enabled() else ()
    return not all([isinstance(x, DeviceContext) for x in modes])
