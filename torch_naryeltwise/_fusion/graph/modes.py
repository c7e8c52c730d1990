"""Whether a call may go to a private kernel, or needs PyTorch's own differentiable ops."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_plain_autograd() -> bool:
    """The custom functions have no rules for `torch.func` or for forward-mode AD."""
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def can_record(*tensors: Tensor | None) -> bool:
    """Whether this package's autograd nodes can take them."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and is_plain_autograd()
        and all(map(has_memory, tensors))
    )


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read their memory, with no mode, tracer or subclass to be told."""
    return can_record(*tensors) and not torch._C._len_torch_dispatch_stack()


def is_plain_backward(*tensors: Tensor | None) -> bool:
    """For a backward pass, which may also have to record its own calls."""
    return not torch.is_grad_enabled() and are_plain(*tensors)


def has_memory(x: Tensor | None) -> bool:
    """A batched or sparse gradient has none, and neither has one that is known to be zero. An
    absent tensor needs none."""
    return x is None or (
        type(x) in (Tensor, nn.Parameter) and torch._C._has_storage(x) and not x._is_zerotensor()
    )
