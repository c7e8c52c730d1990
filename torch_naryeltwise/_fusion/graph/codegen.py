"""Turns a graph into a Python function.

A GraphModule takes several times as long to make, and keeps its source for the life of the process.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx

from .nodes import nodes_in
from .notes import is_plain_value

Function = Callable[..., tuple[Any, ...]]


def compile_graph(graph: fx.Graph) -> Function:
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    return compile_calls(graph.find_nodes(op="placeholder"), calls, graph.output_node().args[0])


def compile_calls(inputs: Sequence[fx.Node], calls: Sequence[fx.Node], results: Any) -> Function:
    variables = {node: f"v{i}" for i, node in enumerate([*inputs, *calls])}
    namespace: dict[str, Any] = {}
    spell = partial(_spell, variables, namespace)

    # A tensor's memory is given back after its last use.
    last_uses = {x: node for node in calls for x in (node, *node.all_input_nodes)}
    released: dict[fx.Node, list[str]] = defaultdict(list)
    for used in last_uses.keys() - {*nodes_in(results), *inputs}:
        if not is_plain_value(used):
            released[last_uses[used]].append(variables[used])

    lines = [f"def fused_graph({', '.join(map(spell, inputs))}):"]
    for node in calls:
        arguments = [*map(spell, node.args), *(f"{k}={spell(v)}" for k, v in node.kwargs.items())]
        is_method = node.op == "call_method"
        function = f"{arguments.pop(0)}.{node.target}" if is_method else spell(node.target)
        lines.append(f"{variables[node]} = {function}({', '.join(arguments)})")
        if released[node]:
            lines.append(f"del {', '.join(released[node])}")
    lines.append(f"return {spell(results)}")
    exec(compile("\n    ".join(lines), "<fused graph>", "exec"), namespace)
    return namespace.pop("fused_graph")  # type: ignore[no-any-return]


def _spell(variables: dict[fx.Node, str], namespace: dict[str, Any], value: Any) -> str:
    if isinstance(value, fx.Node):
        return variables[value]
    if not (isinstance(value, list) or nodes_in(value)):
        namespace[f"g{id(value)}"] = value
        return f"g{id(value)}"
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    items = "".join(f"{_spell(variables, namespace, part)}, " for part in parts)
    return f"[{items}]" if isinstance(value, list) else f"{'slice' * (parts is not value)}({items})"
