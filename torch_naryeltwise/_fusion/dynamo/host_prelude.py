"""Takes the host's part out of a Dynamo graph, so that the rest can be replayed.

Libraries often make a small tensor on the CPU, or of Python numbers, and then send it to the GPU.
Those calls run before each replay, and their results become inputs of the graph.
"""

import torch
from torch import Tensor, fx

from ..graph.aliasing import Aliasing
from ..graph.codegen import Function, compile_calls
from ..graph.nodes import first_after_inputs
from ..graph.notes import notes
from ..graph.op_table import name_of
from .host_work import draws_at, is_host_number
from .notes import is_opaque, value_of

_FROM_NUMBERS = ("tensor", "as_tensor", "asarray")


def split_prelude(graph: fx.Graph, device: torch.device) -> Function | None:
    """It takes the graph's old inputs, and gives its new ones. None if there is no such part."""
    if any(notes(node).switches_mode for node in graph.nodes):
        return None
    inputs, aliasing = graph.find_nodes(op="placeholder"), Aliasing(graph)
    known = {x for x in inputs if not (_lies_on(x, device) or aliasing.is_written(x))}
    for node in graph.nodes:
        _name_the_destination(node, device)
        is_pure = node.op.startswith("call") and not (is_opaque(node) or draws_at(node))
        if is_pure and known.issuperset(node.all_input_nodes) and not aliasing.is_written(node):
            has_host_tensor = any(torch.is_tensor(value_of(x)) for x in node.all_input_nodes)
            is_sent = has_host_tensor or name_of(node) in _FROM_NUMBERS
            if not _lies_on(node, device) or is_sent:
                known.add(node)
    calls = [node for node in graph.nodes if node in known and node not in inputs]
    host_inputs = (x for x in inputs if x in known and torch.is_tensor(value_of(x)))
    if not any(torch.is_tensor(value_of(x)) for x in calls) and all(
        map(is_host_number, host_inputs)
    ):
        return None
    needed = [x for x in (*inputs, *calls) if x not in known or not known.issuperset(x.users)]
    prelude = compile_calls(inputs, calls, tuple(needed))
    with graph.inserting_before(first_after_inputs(graph)):
        for node in (x for x in needed if x.op != "placeholder"):
            stand_in = graph.placeholder(f"sent_{node.name}")
            stand_in.meta = node.meta
            node.replace_all_uses_with(stand_in, lambda user: user not in known)
    for node in reversed([*(x for x in inputs if x not in needed), *calls]):
        graph.erase_node(node)
    return prelude


def _name_the_destination(node: fx.Node, device: torch.device) -> None:
    """`x.type_as(y)` need not wait for `y`."""
    is_like_another = node.target in ("type_as", "to") and len(node.args) == 2 and not node.kwargs
    if is_like_another and _lies_on(node.args[1], device) and not _lies_on(node.args[0], device):
        node.target, node.args = "to", (node.args[0], device, value_of(node).dtype)


def _lies_on(node: object, device: torch.device) -> bool:
    value = value_of(node)
    return isinstance(value, Tensor) and value.device == device
