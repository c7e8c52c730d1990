"""Questions about a graph's nodes that several rules ask, and their one shared edit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .spellings import is_number, read


class TensorFacts(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # the dimensions of several elements, innermost first


def floats(value: object) -> TensorFacts | None:
    """Of the example, if this is a node that gives an ordinary floating-point tensor."""
    return value.meta.get("floats") if isinstance(value, fx.Node) else None


def shape_of(node: fx.Node) -> torch.Size:
    return torch.Size(node.meta["floats"].shape)


def is_plain_value(node: fx.Node) -> bool:
    """Whether it gives no tensor, but a size, a type or the like."""
    return "value" in node.meta


def constant_of(value: Any) -> Any:
    """The tensor of a parameter, a buffer or a node that gives one; a number as a float."""
    if isinstance(value, fx.Node):
        return value.meta.get("constant")
    return float(value) if is_number(value) else value


def condense(nodes: list[fx.Node], function: Callable[..., Any], argument: Any) -> None:
    """The last node becomes function(argument), and the others go."""
    last = nodes[-1]
    last.meta = {"scope": last.meta["scope"], "floats": last.meta["floats"], "is_condensed": True}
    last.op, last.target, last.args, last.kwargs = "call_function", function, (argument,), {}
    for node in reversed(nodes[:-1]):
        last.graph.erase_node(node)


def is_sole_use(node: fx.Node, user: fx.Node) -> bool:
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    return len(node.users) == 1 and uses.count(node) == 1


def type_sources(node: Any, inside: Sequence[fx.Node]) -> list[Any]:
    """The nodes and constants from which the `inside` nodes promote this one's type."""
    if node not in inside:  # Numbers and 0-D tensors take no part.
        return [node.meta.get("constant", node)] if floats(node) and shape_of(node) else []
    op: Any = read(node)
    keeps_type = op.in_place or node.meta.get("keeps_type")
    operands = op.operands[:1] if keeps_type else op.operands
    sources = [source for operand in operands for source in type_sources(operand, inside)]
    return sources if keeps_type else [*sources, *node.meta.get("padding_types", ())]


def site_types(nodes: Sequence[fx.Node], operands: list[fx.Node]) -> tuple[list[int], Any]:
    """The first argument of the `Site` that stands for these nodes."""
    sources = type_sources(nodes[-1], nodes)
    indices = sorted(operands.index(x) for x in sources if isinstance(x, fx.Node))
    constants = [x for x in sources if not isinstance(x, fx.Node)]
    empties = [torch.empty(0, dtype=x.dtype, device=x.device) for x in constants]
    return indices, torch.cat(empties) if empties else None
