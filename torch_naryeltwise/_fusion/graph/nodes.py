"""Questions about a graph's nodes, and the edits that several rules share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from .guards import expect
from .notes import Notes, TensorFacts, is_plain_value, is_steady, notes, records_gradients
from .op_table import name_of

# These raise for some second arguments, and the others for some numbers, such as infinity.
_DIVIDES_OR_INDEXES = {"truediv", "floordiv", "mod", "getitem", "size"}
_ROUNDS = {"floor", "ceil", "trunc", "round"}


def nodes_in(argument: Any) -> list[fx.Node]:
    """Once for each use."""
    nodes: list[fx.Node] = []
    fx.map_arg(argument, nodes.append)
    return nodes


def value_of(argument: Any) -> Any:
    """With the example's value in place of each size's node."""
    return fx.map_arg(argument, lambda node: notes(node).value if is_plain_value(node) else node)


def calls_of(*nodes: fx.Node) -> tuple[str, ...]:
    """The model's calls that the nodes stand for."""
    calls: tuple[str, ...] = ()
    for node in nodes:
        own, layer = notes(node).calls, notes(node).layer
        calls += (layer.__name__ if layer else name_of(node),) if own is None else own
    return calls


def is_sole_use(node: fx.Node, user: fx.Node) -> bool:
    return len(node.users) == 1 and nodes_in((user.args, user.kwargs)).count(node) == 1


def sole_user(node: fx.Node) -> fx.Node | None:
    user = next(iter(node.users), None)
    return user if user and is_sole_use(node, user) else None


def first_after_inputs(graph: fx.Graph) -> fx.Node:
    first: fx.Node = next(node for node in graph.nodes if node.op != "placeholder")
    return first


def add_value(
    graph: fx.Graph, function: Callable[..., Any], *arguments: Any, value: Any = None
) -> fx.Node:
    """A node for arithmetic on sizes, which is carried out for the example unless `value` says."""
    node = graph.create_node("call_function", function, arguments, name="number")
    notes(node).value = function(*value_of(arguments)) if value is None else value
    return node


def add_check(graph: fx.Graph, function: Callable[..., Any], *arguments: Any) -> None:
    """A call that may stop the graph."""
    notes(add_value(graph, function, *arguments, value=True)).is_check = True


def add_guard(node: fx.Node) -> None:
    """Makes the graph stop in any call where the node's value is not the example's."""
    if not notes(node).is_guarded:
        notes(node).is_guarded = True
        with node.graph.inserting_after(node):
            add_check(node.graph, expect, node, notes(node).value)


def pin_numbers(arguments: Any) -> None:
    for node in filter(is_plain_value, nodes_in(arguments)):
        add_guard(node)


def add_call(like: fx.Node, facts: TensorFacts, target: Any, *arguments: Any) -> fx.Node:
    """A new call at the graph's insertion point, in the scope of `like`. A string is a method."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    node, sources = like.graph.create_node(kind, target, arguments), nodes_in(arguments)
    node.meta["notes"] = Notes(
        facts,
        is_steady=all(map(is_steady, sources)),
        records_gradients=any(map(records_gradients, sources)) and records_gradients(like),
        scope=notes(like).scope,
    )
    return node


def set_argument(node: fx.Node, position: int, keyword: str, value: Any) -> None:
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(keyword, value)


def condense(nodes: Sequence[fx.Node], function: Callable[..., Any], *arguments: Any) -> None:
    """The last node becomes function(*arguments), and the others go."""
    last, own = nodes[-1], notes(nodes[-1])
    own.calls, own.layer, own.writes = calls_of(*nodes), None, False
    last.op, last.target, last.args, last.kwargs = "call_function", function, arguments, {}
    erase(nodes[:-1])


def erase(nodes: Sequence[fx.Node]) -> None:
    for node in reversed(nodes):
        node.graph.erase_node(node)


def drop_unused(graph: fx.Graph) -> None:
    """A question for a size counts as a reader, and so would stand between two calls of a chain."""
    for node in reversed(graph.nodes):
        is_removable = is_steady(node) or (is_plain_value(node) and not _may_raise(node))
        if is_removable and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def _may_raise(node: fx.Node) -> bool:
    """For a plain value, in a call whose numbers are not the example's."""
    name = name_of(node)
    if name in _DIVIDES_OR_INDEXES:
        return bool(nodes_in((node.args[1:], node.kwargs)))
    return notes(node).is_check or name == "pow" or name in _ROUNDS


def recipe_of(graph: fx.Graph) -> Callable[[], fx.Graph]:
    """Builds the graph again as it is now, with the same names. That is rarely needed, and a copy
    would take a tenth of the time of `fuse`."""
    steps = [(x, x.op, x.target, (x.args, x.kwargs), replace(notes(x))) for x in graph.nodes]

    def build() -> fx.Graph:
        twin, twins = fx.Graph(), dict[fx.Node, fx.Node]()
        for node, op, target, arguments, own in steps:
            args, kwargs = fx.map_arg(arguments, twins.__getitem__)
            twins[node] = twin.create_node(op, target, args, kwargs, node.name)
            twins[node].meta["notes"] = replace(own)
        return twin

    return build
