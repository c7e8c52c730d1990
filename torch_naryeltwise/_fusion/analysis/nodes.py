"""Questions about a graph's nodes, and the edits that several rules share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from ..runtime.guards import expect
from .node_metadata import TensorFacts, is_plain_value, note_result, records_gradients
from .op_table import is_number, name_of


def constant_of(value: object) -> Any:
    """The tensor of a frozen weight, or a number as a float. None for anything else."""
    if isinstance(value, fx.Node):
        return value.meta.get("constant")
    return float(value) if is_number(value) else None  # type: ignore[arg-type]


def nodes_in(argument: Any) -> list[fx.Node]:
    """Once for each use."""
    nodes: list[fx.Node] = []
    fx.map_arg(argument, nodes.append)
    return nodes


def value_of(argument: Any) -> Any:
    """With the example's value in place of each size's node."""
    return fx.map_arg(argument, lambda node: node.meta.get("value", node))


def library_module_of(node: fx.Node) -> nn.Module | None:
    """The layer of `torch.nn` that made the call, if one did."""
    module = node.meta.get("module")
    is_layer = type(module).__module__.startswith("torch.nn.") and not any(module.children())  # type: ignore[union-attr]
    return module if is_layer else None


def calls_of(node: fx.Node) -> list[str]:
    """The model's calls that the node stands for."""
    if "calls" in node.meta:
        return list(node.meta["calls"])
    module = library_module_of(node)
    return [name_of(node) if module is None else type(module).__name__]


def is_sole_use(node: fx.Node, user: fx.Node) -> bool:
    return len(node.users) == 1 and nodes_in((user.args, user.kwargs)).count(node) == 1


def add_value(
    graph: fx.Graph, function: Callable[..., Any], *arguments: Any, value: Any = None
) -> fx.Node:
    """A node for arithmetic on sizes, which is carried out for the example unless `value` says."""
    node = graph.create_node("call_function", function, arguments, name="number")
    node.meta["value"] = function(*value_of(arguments)) if value is None else value
    return node


def add_guard(node: fx.Node) -> None:
    """Makes the graph stop in any call where the node's value is not the example's."""
    if not node.meta.get("is_guarded"):
        node.meta["is_guarded"] = True
        with node.graph.inserting_after(node):
            add_value(node.graph, expect, node, node.meta["value"], value=True)


def pin_numbers(arguments: Any) -> None:
    for node in filter(is_plain_value, nodes_in(arguments)):
        add_guard(node)


def add_constant(user: fx.Node, tensor: Tensor) -> fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.create_node("get_attr", "constant")
    node.meta["constant"] = tensor
    note_result(node, tensor)
    return node


def add_call(like: fx.Node, facts: TensorFacts, target: Any, *arguments: Any) -> fx.Node:
    """A new call at the graph's insertion point, in the scope of `like`. A string is a method."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = like.graph.create_node(kind, target, arguments)
    wanted = any(map(records_gradients, nodes_in(arguments))) and records_gradients(like)
    node.meta.update(floats=facts, scope=like.meta.get("scope", ""), records_gradients=wanted)
    return node


def condense(nodes: list[fx.Node], function: Callable[..., Any], *arguments: Any) -> None:
    """The last node becomes function(*arguments), and the others go."""
    last = nodes[-1]
    last.meta.update(calls=[call for node in nodes for call in calls_of(node)], writes=False)
    last.meta["module"] = None
    last.op, last.target, last.args, last.kwargs = "call_function", function, arguments, {}
    for node in reversed(nodes[:-1]):
        last.graph.erase_node(node)
