"""Clears away what would stand between the calls of a chain."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..aliasing import Aliasing, is_foreign, writes
from ..nodes import floats
from ..spellings import name_of, read

_IDLE_MODULES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
# fmt: off
_FOLDABLE = {
    "add", "sub", "mul", "div", "truediv", "neg", "pow", "sqrt", "rsqrt", "exp", "abs", "clamp",
    "relu", "sigmoid", "tanh", "softmax", "sum", "mean", "var", "std", "batch_norm", "layer_norm",
    "view", "view_as", "reshape", "reshape_as", "flatten", "unsqueeze", "squeeze", "getitem",
    "permute", "transpose", "contiguous", "ReLU", "Sigmoid", "Softmax",
}
# fmt: on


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


def fold_constants(graph: fx.Graph) -> None:
    """What depends on parameters and buffers alone, such as a standardised weight, is stored."""
    aliasing = Aliasing(graph)
    sources: dict[fx.Node, Any] = {}  # values, and the sizes and types of values
    for node in list(graph.nodes):
        if node.op == "get_attr":
            sources[node] = node.meta["constant"]
        elif node.all_input_nodes and all(source in sources for source in node.all_input_nodes):
            if _is_size(node):
                sources[node] = node.meta["value"]
            elif _is_foldable(node, sources) and not aliasing.is_ever_written(node):
                sources[node] = _fold(node, sources)
    for node in reversed(graph.nodes):
        if node in sources and not node.users:
            graph.erase_node(node)


def _is_size(node: fx.Node) -> bool:
    asks = node.target == "size" or (node.target is getattr and "shape" in node.args)
    return "value" in node.meta and (asks or name_of(node) == "getitem")


def _is_foldable(node: fx.Node, sources: dict[fx.Node, Any]) -> bool:
    facts = floats(node)
    if facts is None or is_foreign(node) or writes(node) or name_of(node) not in _FOLDABLE:
        return False
    tensors = [sources[x] for x in node.all_input_nodes if isinstance(sources[x], Tensor)]
    return not node.kwargs.get("dtype") and any(x.dtype == facts.dtype for x in tensors)


def _fold(node: fx.Node, sources: dict[fx.Node, Any]) -> Tensor:
    call: Any = fx.map_arg((node.args, node.kwargs), sources.__getitem__)
    function = getattr(Tensor, name_of(node)) if node.op == "call_method" else node.target
    # A copy, since savers refuse tensors that share memory.
    value: Tensor = node.meta.get("module", function)(*call[0], **call[1]).clone()
    node.op, node.target = "get_attr", f"{node.meta['scope']}.constant"
    node.args, node.kwargs, node.meta["constant"] = (), {}, value
    return value


def _returns_its_input(node: Any) -> bool:
    if node.op == "call_module":
        return type(node.meta["module"]) in _IDLE_MODULES and not node.meta["is_opaque"]
    if node.target in _DROPOUTS:
        return node.kwargs["training"] is False
    if not node.meta.get("is_wrapped"):
        return False
    # A function that torch.fx.wrap hides, such as stochastic depth, is tried on a stand-in.
    stand_in: Any = fx.Proxy((graph := fx.Graph()).placeholder("x"))
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: stand_in)
    try:
        return node.target(*args, **kwargs) is stand_in and len(graph.nodes) == 1
    except Exception:
        return False


def _compares_a_rank(node: Any) -> bool:
    if node.target is not operator.eq or node.all_input_nodes != [rank := node.args[0]]:
        return False
    return bool(rank.target == "dim" or (rank.target is getattr and "ndim" in rank.args))
