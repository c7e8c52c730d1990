"""Stops a trace at a call that a CUDA graph cannot hold, since it involves the host.

A capture would find these too, but by failing, from which PyTorch does not fully recover. The
refusal also names the module at fault, so that the modules around it can still be replayed.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from .errors import Untraceable

# These wait for the device without a tag that says so: for an error code, a size or a number.
_WAITING = re.compile(
    r"linalg|cholesky|nested|nms|histc|ctc_loss|sparse|\.mode\.|linspace\.\w*Tensor"
    r"|(masked|index)_fill_?\.\w*Tensor|masked_scatter|isin\.|segment_reduce"
)
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# These take a 0-D CPU tensor as a number. Others may copy it to the device.
_TAKING_NUMBERS = re.compile(r"aten\.(add|r?sub|mul|div|fill)_?\.|torch_naryeltwise\.")


class HostWorkCheck(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first use imports Dynamo, which takes a second.

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A replay works on copies of the inputs, and finds the writes by their version counters.
        if name in ("as_strided", "stride", "data"):
            raise Untraceable(f"it reaches a tensor's memory by {name}, which a replay would miss")
        # `with` would also set flags that all threads share.
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Further results may lie on the host without a copy, as attention's random seed does.
        leaves = tree_leaves((args, kwargs)) + tree_leaves(result)[:1]
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        elsewhere = [x for x in tensors if x.device != self._device]
        if len(elsewhere) == len(tensors):
            return result
        name, overload = func.overloadpacket.__name__, str(func)
        if _TAKING_NUMBERS.match(overload):
            elsewhere = [x for x in elsewhere if x.dim() or not x.is_cpu]
        if elsewhere or name == "lift_fresh":
            raise Untraceable(f"it copies between devices in {name}, which a CUDA graph cannot")
        if _waits(func, name, args):
            raise Untraceable(f"it waits for the device in {name}, which a CUDA graph cannot")
        return result


def _waits(func: Any, name: str, args: Any) -> bool:
    if name.strip("_") in ("index", "index_put", "index_put_impl"):
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    if "norm" in name or "cross" in name:  # The two of torch.linalg that only compute.
        return False
    return not _WAITING_TAGS.isdisjoint(func.tags) or _WAITING.search(str(func)) is not None
