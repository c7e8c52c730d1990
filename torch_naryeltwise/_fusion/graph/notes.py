"""What is noted for each node. Beside the graph itself, it is all that the rules know."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALF_TYPES = FLOATS[:2]


class TensorFacts(NamedTuple):
    """The rank, type and device hold for every call. The sizes and strides are the example's."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(slots=True)
class Notes:
    floats: TensorFacts | None = None  # of an ordinary floating-point result
    is_discrete: bool = False  # It gives an integer or bool tensor.
    value: Any = None  # the result, where that is a size or the like
    has_symbolic_width: bool = False  # Dimension 1 may vary, and the graph cannot stop if it does.

    is_weight: bool = False  # It is an input that is a parameter, a buffer or the like.
    # It depends on weights alone, and nothing writes it during a call. Its sizes never vary.
    is_steady: bool = False
    is_layer_bias: bool = False  # It adds the bias that was split off a layer.

    writes: bool = False  # into an argument
    records_gradients: bool = False
    switches_mode: bool = False  # as the start of `no_grad` does; nothing may move across it
    stays: str = ""  # the reason, if the call must stay as it is
    is_guarded: bool = False
    is_check: bool = False  # It stops the graph, and so stays though nothing reads it.
    has_free_layout: bool = False  # No reader can tell it.

    scope: str = ""  # the path of the innermost module that made the call
    layer: type | None = None  # that module's class, if it is a layer of torch.nn
    calls: tuple[str, ...] | None = None  # of the model, if the node stands for others than itself
    fused_into: str = ""  # the op's name, once the node is a site

    reading: tuple[Any, Any, Any] = (None, None, None)  # op_table.py's cache


def notes(node: fx.Node) -> Notes:
    found: Notes = node.meta.get("notes") or node.meta.setdefault("notes", Notes())
    return found


def note_result(node: fx.Node, result: Any) -> None:
    if not isinstance(result, Tensor):
        is_strides = type(result) is tuple and all(type(x) is int for x in result)
        if is_strides or isinstance(result, (int, float, complex, torch.Size)):
            notes(node).value = result
    elif not (result.is_floating_point() or result.is_complex()):
        notes(node).is_discrete = True
    elif result.layout is torch.strided and not result.is_nested and result.dtype in FLOATS:
        notes(node).floats = TensorFacts(result.shape, result.stride(), result.dtype, result.device)


def floats(value: object) -> TensorFacts | None:
    """The facts, if this is a node that gives an ordinary floating-point tensor."""
    return notes(value).floats if isinstance(value, fx.Node) else None


def facts_of(node: fx.Node) -> TensorFacts:
    facts: TensorFacts = node.meta["notes"].floats
    return facts


def shape_of(node: fx.Node) -> torch.Size:
    return facts_of(node).shape


def dtype_of(node: fx.Node) -> torch.dtype:
    return facts_of(node).dtype


def device_of(node: fx.Node) -> torch.device:
    return facts_of(node).device


def layout_of(node: fx.Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return facts_of(node)[:2]


def records_gradients(node: fx.Node) -> bool:
    return notes(node).records_gradients


def is_steady(value: object) -> bool:
    return isinstance(value, fx.Node) and notes(value).is_steady


def is_plain_value(node: fx.Node) -> bool:
    """Whether it gives no tensor, but a size or the like."""
    return notes(node).value is not None
