"""A graph while the rules work on it: what they have decided to fuse, and what to skip."""

from dataclasses import dataclass, field

from torch import fx

from ..analysis.aliasing import Aliasing
from ..analysis.node_metadata import dtype_of, floats, shape_of
from ..analysis.op_table import Op, is_number, read
from ..analysis.sensitivity import Sensitivity
from ..runtime.guards import UncoveredCallError
from ..runtime.layouts import Layout, Step
from ..runtime.sites import Site

# One CUDA launch takes this many, and each keeps its memory until the site has run.
MOST_OPERANDS = 32


@dataclass
class Fusion:
    """A site to stand where the last of `nodes` stood. The others go."""

    site: Site
    operands: list[fx.Node]
    nodes: list[fx.Node]
    biased_convolutions: list[fx.Node] = field(default_factory=list)  # whose bias it adds
    is_faster: bool = True  # than the nodes, even where it cannot write into a cat's result


class FusionPlan:
    def __init__(self, graph: fx.Graph, has_unseen_readers: bool) -> None:
        self.graph = graph
        self.aliasing = Aliasing(graph)
        self.sensitivity = Sensitivity(graph, self.aliasing, has_unseen_readers)
        self.fusions: dict[fx.Node, Fusion] = {}
        self.skips: dict[fx.Node, str] = {}
        self.folds: list[tuple[list[fx.Node], fx.Node]] = []  # nodes, and their convolution
        self._taken: set[fx.Node] = set()

    def renew_aliasing(self) -> None:
        """The idioms turn writes and views into plain calls, which lets more be fused."""
        self.aliasing = Aliasing(self.graph)

    def add(self, fusion: Fusion) -> None:
        """Teaches the site what its nodes would give, and keeps it if it can match that."""
        site, nodes = fusion.site, sorted(fusion.nodes, key=self.aliasing.place.__getitem__)
        site.steps = _steps(fusion.operands, nodes)
        site.set_types(
            dtype_of(nodes[-1]), [(dtype_of(x), len(shape_of(x))) for x in fusion.operands]
        )
        try:
            site.layout(tuple(map(layout_of, fusion.operands)))
        except UncoveredCallError as error:
            self.skips.update(dict.fromkeys(nodes, str(error)))
        else:
            self.keep(fusion)

    def keep(self, fusion: Fusion) -> None:
        fusion.nodes.sort(key=self.aliasing.place.__getitem__)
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
        if not any(shape_of(x) and "constant" not in x.meta for x in tensors):
            return "it works on constants and 0-D tensors"
        if op.in_place and not self.aliasing.is_private(op.operands[0], node):
            return "it writes in place, and that may be seen through another name"
        if not self.sensitivity.may_round_once(node):
            return "a later call, such as floor or a comparison, would magnify any other rounding"
        return None


def layout_of(node: fx.Node) -> Layout:
    return shape_of(node), node.meta["floats"].strides


def _steps(operands: list[fx.Node], nodes: list[fx.Node]) -> list[Step]:
    indices = {node: i for i, node in enumerate([*operands, *nodes])}
    steps = []
    for node in nodes:
        op = read(node)
        assert op is not None
        tensors = [x for x in op.operands if isinstance(x, fx.Node)]
        inputs = [indices[x] if x in indices else layout_of(x) for x in tensors]
        if not op.options.get("is_unary"):  # A number counts as a 0-D operand.
            inputs += [((), ())] * (len(op.operands) - len(tensors))
        has_fixed_widths = op.kind in ("batch_norm", "shortcut")
        widths = tuple(shape_of(x)[1] for x in tensors) if has_fixed_widths else ()
        steps.append(Step(op.kind, tuple(inputs), op.in_place, widths))
    return steps
