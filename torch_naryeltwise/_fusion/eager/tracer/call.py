"""A call's arguments, in the form that a graph takes, and what decides which graph fits them."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .errors import Untraceable
from .structures import Flattening


class Call:
    """`kind` is all that a graph takes as given. `sizes` is what it checks as it runs."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        flattening = Flattening()
        self.structure = flattening.flatten((args, kwargs) if kwargs else args)
        self.has_keywords = bool(kwargs)
        self.leaves = flattening.leaves
        self.is_cuda, self.grad_mode = False, torch.is_grad_enabled()
        kinds: list[Any] = []
        sizes: list[Hashable] = []
        for leaf in self.leaves:
            if not isinstance(leaf, Tensor):
                kinds.append(type(leaf))
                sizes.append(leaf)
                continue
            self.is_cuda |= leaf.is_cuda
            if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
                raise Untraceable("it is given a sparse, nested or quantized tensor")
            if not (leaf.is_cuda or leaf.is_cpu):
                raise Untraceable(f"this package has no kernels for the device {leaf.device.type}")
            if self.grad_mode and leaf.requires_grad:
                raise Untraceable("an input requires grad")
            if leaf.__dict__:
                raise Untraceable("it is given a tensor with Python attributes")
            kinds.append((leaf.dtype, leaf.device, leaf.dim()))
            sizes.append((leaf.shape, leaf.stride()))
        self.kind = (self.structure, *kinds, *_settings())
        self.sizes = tuple(sizes)
        self.key = self.kind, self.sizes


def is_being_captured(call: Call) -> bool:
    """Into a CUDA graph of the caller's."""
    return call.is_cuda and torch.cuda.is_current_stream_capturing()


def _settings() -> tuple[Hashable, ...]:
    """PyTorch's settings that decide the types and devices of results."""
    devices = ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ()
    autocast = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in devices]
    # Only a mode can change the default device, and asking for it is slow.
    device = torch._C._is_torch_function_mode_enabled() and torch.get_default_device()
    return *autocast, torch.get_default_dtype(), device and device.type != "cpu" and device
