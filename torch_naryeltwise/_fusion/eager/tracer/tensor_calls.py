"""What PyTorch's functions do beside giving a tensor: ask about one, write one, or draw numbers."""

import re
from collections.abc import Callable
from typing import Any

import torch

from ...graph.writes import CHANGES_LAYOUT, argument_of
from .errors import Untraceable

# fmt: off
# A call's kind and the guards on ranks fix the answers to these.
FIXED_QUERIES = {
    "dtype", "device", "dim", "ndim", "ndimension", "layout", "type", "result_type", "can_cast",
    "promote_types", "element_size", "itemsize", "get_device", "is_floating_point", "is_complex",
    "is_signed", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse",
    "is_quantized", "is_nested", "is_mkldnn", "is_autocast_enabled",
}
SIZE_QUERIES = {"shape", "size", "numel", "nelement", "__len__"}
LAYOUT_QUERIES = {"is_contiguous", "stride", "requires_grad"}
VALUE_QUERIES = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
# Sizes or numeric arguments can decide the rank of these calls' results.
MAY_VARY_IN_RANK = {"squeeze", "flatten", "tensordot"}

_CHANGES_METADATA = CHANGES_LAYOUT | {
    "__set__", "requires_grad_", "detach_", "share_memory_", "register_hook", "backward", "grad",
}
# fmt: on
_RANDOM = re.compile(
    r"^(rand|bernoulli|multinomial|poisson|binomial|gumbel|fractional_max|_standard_gamma|_sample)"
    r"|(normal|uniform|exponential|geometric|cauchy|orthogonal)_?$"
)
# The keyword and the position of the argument that makes a function random.
_RANDOM_SWITCHES = {
    "dropout": ("training", 2),
    "rrelu": ("training", 3),
    "scaled_dot_product_attention": ("dropout_p", 4),
    "multi_head_attention_forward": ("training", 13),
}
_OP_NAMESPACES = ("aten", "torchvision", "torch_naryeltwise")


def name_of_function(function: Callable[..., Any]) -> str:
    """A property's getter has the property's name."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        namespace, name, *_ = str(function).split(".")
        if namespace not in _OP_NAMESPACES:
            raise Untraceable(f"it calls {function}, whose effects are unknown")
        return name
    is_getter = function.__name__ == "__get__"
    return function.__self__.__name__ if is_getter else function.__name__  # type: ignore[attr-defined]


def refuse_effects(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A graph that stops halfway is followed by the model's own code, which would repeat these."""
    if name in _CHANGES_METADATA:
        raise Untraceable(f"it changes a tensor by {name.strip('_')}")
    if kwargs.get("requires_grad"):
        raise Untraceable(f"it asks {name} for a tensor that requires grad")
    is_random = _RANDOM.search(name) is not None
    for part, (keyword, position) in _RANDOM_SWITCHES.items():
        if part in name and not kwargs.get("p") == 0:  # noqa: SIM201
            is_random = bool(kwargs.get("train") or argument_of(args, kwargs, keyword, position))
    if is_random:
        raise Untraceable(f"it draws random numbers in {name}")
