"""Turns a graph into a Python function.

A GraphModule would look each weight up through `nn.Module.__getattr__` in every call, and would
keep its source for the life of the process.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx

from ..analysis.nodes import nodes_in


def compile_graph(graph: fx.Graph) -> Callable[..., tuple[Any, ...]]:
    namespace: dict[str, Any] = {}
    variables = {node: f"v{i}" for i, node in enumerate(graph.nodes) if node.op != "get_attr"}

    def global_for(value: object) -> str:
        name = f"g{id(value)}"
        namespace[name] = value
        return name

    def spell(value: Any) -> str:
        if isinstance(value, fx.Node):
            return variables.get(value) or global_for(value.meta["constant"])
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        if not nodes_in(value):
            return global_for(value)
        if isinstance(value, slice):
            return f"slice({spell(value.start)}, {spell(value.stop)}, {spell(value.step)})"
        return f"({', '.join(map(spell, value))},)"

    # A tensor's memory is given back after its last use.
    last_uses = {x: node for node in variables for x in (node, *node.all_input_nodes)}
    released: dict[fx.Node, list[str]] = defaultdict(list)
    for used, node in last_uses.items():
        if used in variables and "value" not in used.meta:
            released[node].append(variables[used])

    parameters = [variables[node] for node in variables if node.op == "placeholder"]
    lines = [f"def fused_graph({', '.join(parameters)}):"]
    for node in variables:
        if node.op == "output":
            lines.append(f"return {spell(node.args[0])}")
        elif node.op != "placeholder":
            arguments = [
                *map(spell, node.args),
                *(f"{k}={spell(v)}" for k, v in node.kwargs.items()),
            ]
            is_method = node.op == "call_method"
            function = f"{arguments.pop(0)}.{node.target}" if is_method else global_for(node.target)
            lines.append(f"{variables[node]} = {function}({', '.join(arguments)})")
            if released[node]:
                lines.append(f"del {', '.join(released[node])}")
    exec(compile("\n    ".join(lines), "<fused graph>", "exec"), namespace)
    return namespace.pop("fused_graph")  # type: ignore[no-any-return]
