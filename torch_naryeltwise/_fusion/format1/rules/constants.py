"""Computes once what depends on parameters and buffers alone, such as a standardised weight."""

from typing import Any

from torch import Tensor, fx

from ..aliasing import Aliasing, is_foreign, writes
from ..facts import floats
from ..spellings import name_of

# None of these is random, or names a type or a device that `.to()` would have to keep.
# fmt: off
_FOLDABLE = {
    "add", "sub", "mul", "div", "truediv", "neg", "pow", "sqrt", "rsqrt", "exp", "abs", "clamp",
    "relu", "sigmoid", "tanh", "softmax", "sum", "mean", "var", "std", "batch_norm", "layer_norm",
    "view", "view_as", "reshape", "reshape_as", "flatten", "unsqueeze", "squeeze", "getitem",
    "permute", "transpose", "contiguous", "ReLU", "Sigmoid", "Softmax",
}
# fmt: on


def fold_constants(graph: fx.Graph) -> None:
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
    args: Any = fx.map_arg(node.args, sources.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, sources.__getitem__)
    function = node.meta.get("module", node.target)
    if node.op == "call_method":
        function = getattr(Tensor, function)
    # A copy, since savers refuse tensors that share memory.
    value: Tensor = function(*args, **kwargs).clone()
    node.meta = {**node.meta, "constant": value, "is_folded": True}
    node.op, node.target = "get_attr", f"{node.meta['scope']}.constant"
    node.args, node.kwargs = (), {}
    return value
