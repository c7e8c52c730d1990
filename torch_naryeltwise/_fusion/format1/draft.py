"""A graph while the rules work on it: what they have decided to fuse, and what to skip."""

from dataclasses import dataclass, field

from torch import fx, nn

from .aliasing import Aliasing
from .facts import floats
from .nodes import constant_of, is_map
from .spellings import Op, is_number, read


@dataclass
class Fusion:
    """A module to stand where the last of `nodes` stood. The others go."""

    module: nn.Module
    operands: list[fx.Node]
    nodes: list[fx.Node]
    biased_convolutions: list[fx.Node] = field(default_factory=list)  # whose bias it adds
    is_faster: bool = True  # than the nodes, even where it cannot write into a cat's result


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
