"""Counts a model's separate batch-norm, add, mul and activation calls, where ATen receives them."""

from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

# fmt: off
_COUNTED = {
    "native_batch_norm", "cudnn_batch_norm", "add", "sub", "mul", "div", "relu", "leaky_relu",
    "hardtanh", "clamp", "sigmoid", "tanh", "silu", "mish", "gelu", "hardswish", "hardsigmoid",
}
# fmt: on


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.overloadpacket.__name__.rstrip("_") in _COUNTED
        return func(*args, **kwargs or {})


def count_calls(model: nn.Module, *inputs: Any) -> int:
    with torch.no_grad(), _Counter() as counter:
        model(*inputs)
    return int(counter.count)
