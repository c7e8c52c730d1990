"""Which of its arguments a call of PyTorch's may write, as far as its name and keywords tell."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# These change the sizes or strides of their first argument.
# fmt: off
CHANGES_LAYOUT = {
    "set_", "resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_",
    "swapaxes_", "swapdims_",
}
# fmt: on
_IN_PLACE = re.compile(r"[^_]_$|^__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift))__$")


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
        if kwargs.get("use_input_stats") or argument_of(args, kwargs, "training", 5) is True:
            return [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
    return [argument_of(args, kwargs, *place) for place in _declared_writes(name)]


@cache
def _declared_writes(name: str) -> list[tuple[str, int]]:
    """The arguments that ATen's op of this name writes, such as an observer's range."""
    op = getattr(getattr(torch.ops.aten, name, None), "default", None)
    arguments = enumerate(op._schema.arguments) if op is not None else ()
    return [(x.name, i) for i, x in arguments if x.alias_info and x.alias_info.is_write]


def argument_of(args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str, position: int) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword)
