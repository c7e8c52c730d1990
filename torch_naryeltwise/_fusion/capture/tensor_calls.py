"""What PyTorch's functions do beside giving a tensor: ask about one, write one, or draw numbers."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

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
# Whether these give their input itself depends on its layout.
MAY_RETURN_INPUT = {"contiguous"}
# Sizes or numeric arguments can decide the rank of these calls' results.
MAY_VARY_IN_RANK = {"squeeze", "flatten", "tensordot"}

_CHANGES_LAYOUT = {
    "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
    "swapaxes_", "swapdims_",
}
_CHANGES_METADATA = _CHANGES_LAYOUT | {
    "__set__", "requires_grad_", "detach_", "share_memory_", "register_hook", "backward", "grad",
}
# fmt: on
_IN_PLACE = re.compile(r"[^_]_$|^__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift))__$")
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


def changes_layout(name: str) -> bool:
    """Whether the call changes the sizes or strides of its first argument."""
    return name in _CHANGES_LAYOUT


def refuse_effects(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A graph that stops halfway is followed by the model's own code, which would repeat these."""
    if name in _CHANGES_METADATA:
        raise Untraceable(f"it changes a tensor by {name.strip('_')}")
    is_random = _RANDOM.search(name) is not None
    for part, (keyword, position) in _RANDOM_SWITCHES.items():
        if part in name and not kwargs.get("p") == 0:  # noqa: SIM201
            is_random = bool(kwargs.get("train") or _argument(args, kwargs, keyword, position))
    if is_random:
        raise Untraceable(f"it draws random numbers in {name}")


def written_arguments(
    function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """Those that the call may write. They are needed before it runs."""
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if "dropout" in name:
        return []  # In `fuse` it is switched off, and the back end sees that it gives its input.
    if _IN_PLACE.search(name) or kwargs.get("inplace") or kwargs.get("max_norm") is not None:
        return [*args[: 2 if name.startswith("embedding") else 1]] or [*kwargs.values()]
    if "batch_norm" in name or "instance_norm" in name:
        is_functional = getattr(function, "__module__", None) == "torch.nn.functional"
        is_own = str(function).startswith("torch_naryeltwise.")
        first = 1 if is_functional or is_own else 3
        if kwargs.get("use_input_stats") or _argument(args, kwargs, "training", 5) is True:
            return [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
    return [_argument(args, kwargs, *place) for place in _declared_writes(name)]


@cache
def _declared_writes(name: str) -> list[tuple[str, int]]:
    """The arguments that ATen's op of this name writes, such as an observer's range."""
    op = getattr(getattr(torch.ops.aten, name, None), "default", None)
    arguments = enumerate(op._schema.arguments) if op is not None else ()
    return [(x.name, i) for i, x in arguments if x.alias_info and x.alias_info.is_write]


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str, position: int) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword)
