"""Clears away what would stand between the calls of a chain."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..facts import floats
from ..spellings import read

_IDLE_MODULES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


def drop_idle_calls(graph: fx.Graph) -> None:
    """Dropout and its like, and assertions of a rank, which the graph's wrapper checks anyway."""
    for node in list(graph.nodes):
        if len(node.all_input_nodes) != 1:
            continue
        (source,) = node.all_input_nodes
        if source in (*node.args, *node.kwargs.values()) and _returns_its_input(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif node.target is torch._assert and _compares_a_rank(source):
            for idle in (node, source, source.args[0]):
                if not idle.users:
                    graph.erase_node(idle)


def follow_writes(graph: fx.Graph) -> None:
    """After `x.relu_()`, later readers of x read that call's result, which is the same tensor."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        op = read(node)
        if op and op.in_place and floats(node):
            op.operands[0].replace_all_uses_with(node, lambda u, at=place[node]: place[u] > at)


def _returns_its_input(node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(node.meta["module"]) in _IDLE_MODULES and not node.meta["is_opaque"]
    if node.target in _DROPOUTS:
        return node.kwargs["training"] is False
    return bool(node.meta.get("is_wrapped")) and _hands_back_a_stand_in(node)


def _hands_back_a_stand_in(node: fx.Node) -> bool:
    """For a function hidden from tracing by torch.fx.wrap, such as stochastic depth."""
    graph = fx.Graph()
    stand_in: Any = fx.Proxy(graph.placeholder("x"))
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: stand_in)
    try:
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:
        return False
    return result is stand_in and len(graph.nodes) == 1


def _compares_a_rank(node: fx.Node) -> bool:
    if node.target is not operator.eq or len(node.all_input_nodes) != 1:
        return False
    rank = node.args[0]
    return isinstance(rank, fx.Node) and (
        rank.target == "dim" or (rank.target is getattr and "ndim" in rank.args)
    )
