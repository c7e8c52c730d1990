"""A graph while the rules work on it: what they have decided to fuse, and what to skip."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ..analysis.aliasing import Aliasing
from ..analysis.node_metadata import (
    device_of,
    dtype_of,
    floats,
    layout_of,
    records_gradients,
    shape_of,
)
from ..analysis.op_table import Op, is_number, read
from ..analysis.readers import Readers
from ..analysis.sensitivity import Sensitivity
from ..runtime.guards import UncoveredCallError
from ..runtime.layouts import Step, has_rows_of_channels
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
    arguments: tuple[Any, ...] = ()  # that the site takes after its operands
    second_result: fx.Node | None = None  # one of the nodes, which has other readers too
    # What its backward pass needs, though that of the model's calls may not.
    also_saves: list[fx.Node] = field(default_factory=list)


class FusionPlan:
    def __init__(self, graph: fx.Graph, has_unseen_readers: bool, is_frozen: bool) -> None:
        self.graph, self.is_frozen = graph, is_frozen
        self.aliasing = Aliasing(graph)
        self.readers = Readers(graph)
        self.sensitivity = Sensitivity(graph, self.aliasing, has_unseen_readers)
        self.fusions: dict[fx.Node, Fusion] = {}
        self.skips: dict[fx.Node, str] = {}
        self.folds: list[tuple[list[fx.Node], fx.Node]] = []  # nodes, and their convolution
        self.upsamplings: list[fx.Node] = []  # that their readers carry out
        self.borrowed: set[fx.Node] = set()  # whose results have no memory of their own any more
        self.has_kept_channels_last = False  # behind a norm that PyTorch would turn into NCHW
        self._taken: set[fx.Node] = set()

    def renew_analyses(self) -> None:
        """The idioms turn writes and views into plain calls, which lets more be fused."""
        self.aliasing, self.readers = Aliasing(self.graph), Readers(self.graph)

    def add(self, fusion: Fusion) -> bool:
        """Teaches the site what its nodes would give, and keeps it if it can match that."""
        site, nodes = fusion.site, sorted(fusion.nodes, key=self.aliasing.place.__getitem__)
        site.steps = site.steps or _steps(fusion.operands, nodes)
        types = [(dtype_of(x), len(shape_of(x))) for x in fusion.operands]
        site.set_types(dtype_of(nodes[-1]), self.readers.type_needed(nodes[-1]), types)
        if records_gradients(nodes[-1]) and any(
            self.aliasing.may_change_after(x, nodes[-1]) for x in fusion.also_saves
        ):
            reason = "its backward pass would need a tensor that the model may overwrite"
            self.skips.update(dict.fromkeys(nodes, reason))
            return False
        try:
            site.layout(tuple(map(layout_of, fusion.operands)))
        except UncoveredCallError as error:
            self.skips.update(dict.fromkeys(nodes, str(error)))
            return False
        self.keep(fusion)
        return True

    def keep(self, fusion: Fusion) -> None:
        fusion.nodes.sort(key=self.aliasing.place.__getitem__)
        self.fusions[fusion.nodes[-1]] = fusion
        self._taken.update(fusion.nodes)

    def may_have_rows_of_channels(self, node: fx.Node) -> bool:
        is_free = self.has_kept_channels_last and self.readers.take_any_layout(node)
        return is_free or has_rows_of_channels(layout_of(node))

    def is_taken(self, node: fx.Node) -> bool:
        return node in self._taken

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
        if "stays" in node.meta:
            return str(node.meta["stays"])
        result = floats(node)
        tensors = [x for x in op.operands if not is_number(x)]
        if result is None or not all(map(floats, tensors)):
            return "not all of its operands are floating-point tensors or fixed numbers"
        if any(device_of(x) != result.device for x in tensors):
            return "its operands are on several devices"
        if not any(shape_of(x) and "constant" not in x.meta for x in tensors):
            return "it works on constants and 0-D tensors"
        if op.in_place and not self.aliasing.is_private(op.operands[0], node):
            return "it writes in place, and that may be seen through another name"
        has_own_ties = op.kind in ("max", "min") or op.options.get("passes_gradient_at_bounds")
        if has_own_ties and records_gradients(node):
            return "its gradient at a tie or a bound differs from that of this package's op"
        if not self.sensitivity.may_round_once(node):
            return "a later call, such as floor or a comparison, would magnify any other rounding"
        return None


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
        rule = op.options.get("layout_rule", op.kind)
        steps.append(Step(rule, tuple(inputs), op.in_place, widths))
    return steps
