"""What a front end notes in each node's `meta`. It is all that the rules know beside the graph.

| key | value |
| "floats" | the `TensorFacts` of an ordinary floating-point result |
| "is_discrete" | True for an integer or bool tensor |
| "value" | the result, where that is a size or the like |
| "writes" | True if the call writes into an argument |
| "constant" | the tensor of a frozen weight; without it, a weight is an input like any other |
| "is_weight" | True for a parameter or a buffer that is an input |
| "records_gradients" | True if the result requires grad |
| "switches_mode" | True for a call, such as the start of `no_grad`, that nothing may move across |
| "has_symbolic_width" | True if dimension 1 may vary, and the graph could not stop where it does |
| "stays" | the reason, if the call must stay as it is |
| "scope", "module" | the innermost module that made the call, and its path |
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN_VALUES = (int, float, complex, torch.Size)


class TensorFacts(NamedTuple):
    """The rank, type and device hold for every call. The sizes and strides are the example's."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def note_result(node: fx.Node, result: Any) -> None:
    if not isinstance(result, Tensor):
        is_strides = type(result) is tuple and all(type(x) is int for x in result)
        if is_strides or isinstance(result, _PLAIN_VALUES):
            node.meta["value"] = result
    elif not (result.is_floating_point() or result.is_complex()):
        node.meta["is_discrete"] = True
    elif result.layout is torch.strided and not result.is_nested and result.dtype in FLOATS:
        node.meta["floats"] = TensorFacts(
            result.shape, result.stride(), result.dtype, result.device
        )


def floats(value: object) -> TensorFacts | None:
    """The facts, if this is a node that gives an ordinary floating-point tensor."""
    return value.meta.get("floats") if isinstance(value, fx.Node) else None


def shape_of(node: fx.Node) -> torch.Size:
    facts: TensorFacts = node.meta["floats"]
    return facts.shape


def dtype_of(node: fx.Node) -> torch.dtype:
    facts: TensorFacts = node.meta["floats"]
    return facts.dtype


def device_of(node: fx.Node) -> torch.device:
    facts: TensorFacts = node.meta["floats"]
    return facts.device


def layout_of(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return shape_of(node), node.meta["floats"].strides


def records_gradients(node: fx.Node) -> bool:
    return bool(node.meta.get("records_gradients"))


def is_plain_value(node: fx.Node) -> bool:
    """Whether it gives no tensor, but a size or the like."""
    return "value" in node.meta
