"""Computes once what depends on frozen weights alone, such as a standardised weight."""

from typing import Any

from torch import Tensor, fx

from ..analysis.aliasing import Aliasing, writes
from ..analysis.node_metadata import floats, is_plain_value
from ..analysis.op_table import name_of
from ..runtime.guards import expect

# None of these is random, or much larger than the weights that it reads.
# fmt: off
_FOLDABLE = {
    "add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "neg", "pow", "sqrt", "rsqrt", "exp",
    "abs", "clamp", "relu", "sigmoid", "tanh", "softmax", "sum", "mean", "var", "std", "batch_norm",
    "layer_norm", "view", "view_as", "reshape", "reshape_as", "flatten", "unsqueeze", "squeeze",
    "getitem", "permute", "transpose", "contiguous", "to",
}
# fmt: on


def fold_constants(graph: fx.Graph) -> None:
    aliasing = Aliasing(graph)
    known: dict[fx.Node, Any] = {}  # weights, what is made of them, and their sizes
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if "constant" in node.meta:
            known[node] = node.meta["constant"]
        elif sources and all(source in known for source in sources):
            if is_plain_value(node):
                known[node] = node.meta["value"]
            elif _is_foldable(node) and not aliasing.is_ever_written(node):
                known[node] = _fold(node, known)
    numbers = {node: value for node, value in known.items() if type(value) in (int, float)}
    for user in {user for node in numbers for user in node.users}:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in reversed(graph.nodes):
        if node in known and not node.users:
            graph.erase_node(node)


def drop_unused_numbers(graph: fx.Graph) -> None:
    """A question for a size counts as a reader, and so would stand between two calls of a chain."""
    for node in reversed(graph.nodes):
        is_removable = is_plain_value(node) or "constant" in node.meta
        if (
            is_removable
            and not node.users
            and node.op != "placeholder"
            and node.target is not expect
        ):
            graph.erase_node(node)


def _is_foldable(node: fx.Node) -> bool:
    return floats(node) is not None and not writes(node) and name_of(node) in _FOLDABLE


def _fold(node: fx.Node, known: dict[fx.Node, Any]) -> Tensor:
    args: Any = fx.map_arg(node.args, known.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, known.__getitem__)
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    value: Tensor = function(*args, **kwargs)
    node.meta.update(constant=value, is_folded=True)
    node.op, node.target, node.args, node.kwargs = "get_attr", "constant", (), {}
    return value
