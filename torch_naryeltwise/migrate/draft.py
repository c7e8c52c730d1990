"""What the rules have decided about a graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, fx, nn

from .aliasing import Aliasing
from .nodes import constant_of, floats, is_sole_use
from .spellings import Op, is_number, read


@dataclass
class Fusion:
    """A module to stand where the last of `nodes` stood. The others go."""

    module: nn.Module
    operands: list[fx.Node]
    nodes: Sequence[fx.Node]
    biased: Sequence[fx.Node] = ()  # the convolutions whose bias it adds
    is_faster: bool = True  # than the nodes; otherwise only a cat takes it


class Draft:
    def __init__(self, graph: fx.Graph, kept: Collection[fx.Node]) -> None:
        self.graph, self.aliasing, self._taken = graph, Aliasing(graph), set(kept)
        self.fusions: dict[fx.Node, Fusion] = {}
        self.foldable: dict[fx.Node, Tensor] = {}  # convolutions whose weight could take in a sum
        self.folds: dict[fx.Node, tuple[fx.Node, ...]] = {}  # those that do, with the sum's nodes

    def add(self, fusion: Fusion) -> None:
        self.fusions[fusion.nodes[-1]] = fusion
        self._taken.update(fusion.nodes)

    def can_take_in(self, node: fx.Node, operands: list[fx.Node], user: fx.Node) -> bool:
        """Whether the user's site could compute the node from these operands."""
        return is_sole_use(node, user) and self.aliasing.can_postpone(operands, node, user)

    def fusible(self, node: fx.Node, *kinds: str) -> Op | None:
        """The node's operation, if it is of these kinds and a site could do it."""
        op, result = read(node, *kinds), floats(node)
        if op is None or result is None or node in self._taken:
            return None
        tensors = [x for x in op.operands if not is_number(x)]
        if not all((facts := floats(x)) and facts.device == result.device for x in tensors):
            return None
        if not any(x.meta["floats"].shape and "constant" not in x.meta for x in tensors):
            return None
        first = getattr(constant_of(op.operands[0]), "shape", ())
        if op.kind in ("add", "mul") and sum(size > 1 for size in first) > 1:
            return None  # A constant map decides the memory layout.
        return None if op.in_place and not self.aliasing.is_private(op.operands[0], node) else op
