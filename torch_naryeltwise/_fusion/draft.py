"""A graph while the rules work on it: what they have decided to fuse, and what to skip."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx, nn

from .aliasing import Aliasing
from .facts import floats
from .spellings import Op, is_number, name_of, read

# What a result's type is promoted from: nodes, and constants.
TypeSources = tuple[fx.Node | Tensor, ...]


@dataclass
class Fusion:
    """A module to stand where the last of `nodes` stood. The others go."""

    module: nn.Module
    operands: list[fx.Node]
    nodes: list[fx.Node]
    biased_convolutions: list[fx.Node] = field(default_factory=list)  # whose bias it adds
    is_faster: bool = True  # than the nodes, even where it cannot write into a cat's result


def constant_of(value: object) -> Any:
    """The tensor of a parameter, a buffer or a node that gives one; a number as a float."""
    if isinstance(value, fx.Node):
        return value.meta.get("constant")
    return float(value) if is_number(value) else value  # type: ignore[arg-type]


def is_map(constant: object) -> bool:
    """Whether it is a tensor that varies along several dimensions."""
    return isinstance(constant, Tensor) and sum(size > 1 for size in constant.shape) > 1


def calls_of(node: fx.Node) -> list[str]:
    """The model's calls that the node stands for."""
    calls: list[str] = node.meta.get("calls", [name_of(node)])
    return calls


def condense(nodes: list[fx.Node], function: Callable[..., Any], argument: Any) -> None:
    """The last node becomes function(argument), and the others go."""
    last = nodes[-1]
    last.meta = {
        "scope": last.meta["scope"],
        "floats": last.meta["floats"],
        "calls": [call for node in nodes for call in calls_of(node)],
    }
    last.op, last.target, last.args, last.kwargs = "call_function", function, (argument,), {}
    for node in reversed(nodes[:-1]):
        last.graph.erase_node(node)


def is_sole_use(node: fx.Node, user: fx.Node) -> bool:
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    return len(node.users) == 1 and uses.count(node) == 1


def type_sources(operand: Any) -> TypeSources:
    """Numbers and 0-D tensors take no part in a tensor's type."""
    facts = floats(operand)
    if facts is None or not facts.shape:
        return ()
    return (operand.meta.get("constant", operand),)


def site_types(sources: TypeSources, operands: list[fx.Node]) -> tuple[list[int], Tensor | None]:
    """The arguments of `Site`."""
    constants = [source for source in sources if isinstance(source, Tensor)]
    indices = [operands.index(source) for source in sources if isinstance(source, fx.Node)]
    if not constants:
        return indices, None
    dtype = reduce(torch.promote_types, (constant.dtype for constant in constants))
    return indices, constants[0].new_empty(0, dtype=dtype)


class Draft:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.aliasing = Aliasing(graph)
        self.fusions: dict[fx.Node, Fusion] = {}
        self.skips: dict[fx.Node, str] = {}
        self.folds: list[tuple[list[fx.Node], fx.Node]] = []  # nodes, and their convolution
        self._taken: set[fx.Node] = set()

    def add(self, fusion: Fusion) -> None:
        self.fusions[fusion.nodes[-1]] = fusion
        self._taken.update(fusion.nodes)

    def fusible(self, node: fx.Node, *kinds: str) -> Op | None:
        """The node's operation, if it is of these kinds and a site could do it."""
        op = read(node, *kinds)
        if op is None or node in self._taken:
            return None
        if obstacle := self._obstacle(node, op):
            self.skips[node] = obstacle
            return None
        return op

    def _obstacle(self, node: fx.Node, op: Op) -> str | None:
        result = floats(node)
        tensors = [x for x in op.operands if not is_number(x)]
        if result is None or not all(map(floats, tensors)):
            return "not all of its operands are floating-point tensors or fixed numbers"
        if any(x.meta["floats"].device != result.device for x in tensors):
            return "its operands are on several devices"
        if not any(x.meta["floats"].shape and "constant" not in x.meta for x in tensors):
            return "it works on constants and 0-D tensors"
        if op.kind in ("add", "mul") and is_map(constant_of(op.operands[0])):
            return "its first operand is a constant map, which decides the memory layout"
        if op.in_place and not self.aliasing.is_private(op.operands[0], node):
            return "it writes in place, and that may be seen through another name"
        return None
