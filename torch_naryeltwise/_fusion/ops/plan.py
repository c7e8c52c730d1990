"""A graph while the rules work on it: what they have decided to fuse, and what to skip."""

from collections.abc import Iterable
from dataclasses import replace

from torch import fx

from ..graph.analysis import Analysis, Target
from ..graph.guards import UncoveredCallError, require
from ..graph.layouts import follow, has_rows_of_channels
from ..graph.notes import device_of, dtype_of, floats, is_steady, layout_of, notes, shape_of
from ..graph.op_table import CHANNEL_NORMS, Op, is_number, read
from ..graph.readers import Readers
from ..graph.vectors import Vector, vector_of
from .fusion import Fusion


class Plan(Analysis):
    def __init__(self, graph: fx.Graph, target: Target, doubted: frozenset[str]) -> None:
        super().__init__(graph, target)
        self.readers = Readers(graph)
        self.doubted = doubted  # the calls at which the weights have exceeded a limit
        self.fusions: dict[fx.Node, Fusion] = {}  # by their last nodes
        self.skips: dict[fx.Node, str] = {}
        self.borrowed: set[fx.Node] = set()  # whose results have no memory of their own any more
        self.has_kept_channels_last = False  # behind a norm that PyTorch would turn into NCHW
        self._last_of: dict[fx.Node, fx.Node] = {}

    def add(self, fusion: Fusion, also_saves: Iterable[fx.Node] = ()) -> None:
        """Keeps the fusion if it can give what its calls do. Its backward pass needs `also_saves`,
        though that of the calls may not."""
        nodes = self.in_order(fusion.nodes)
        last, needed = nodes[-1], self.readers.type_needed(nodes[-1])
        dtype = needed if fusion.natural_type() in (None, needed) else dtype_of(last)
        fusion = replace(fusion, nodes=nodes, dtype=dtype)
        saved = also_saves if notes(last).records_gradients else ()
        is_safe = not any(self.aliasing.may_change_after(x, last) for x in saved)
        try:
            require(is_safe, "its backward pass would need a tensor that the model may overwrite")
            follow(fusion.steps(), [layout_of(x) for x in fusion.maps()])
        except UncoveredCallError as error:
            self.skips.update(dict.fromkeys(nodes, str(error)))
        else:
            self.keep(fusion)

    def keep(self, fusion: Fusion) -> None:
        """In place of any other that ends in the same call."""
        self.fusions[fusion.nodes[-1]] = fusion
        self._last_of.update(dict.fromkeys(fusion.nodes, fusion.nodes[-1]))

    def fusion_with(self, node: fx.Node) -> Fusion | None:
        return self.fusions.get(self._last_of.get(node))  # type: ignore[arg-type]

    def may_have_rows_of_channels(self, node: fx.Node) -> bool:
        is_free = self.has_kept_channels_last and self.readers.take_any_layout(node)
        return is_free or has_rows_of_channels(layout_of(node))

    def vector(self, operand: object, reader: fx.Node) -> Vector | None:
        """The operand, if the derivation can make use of it for this reader."""
        vector = vector_of(operand, with_arithmetic=self.sensitivity.may_rewrite(reader))
        return vector if vector and device_of(operand) == self.target.device else None  # type: ignore[arg-type]

    def fusible(self, node: fx.Node | None, *kinds: str) -> Op | None:
        """The node's operation, if it is of these kinds and a site could do it."""
        op = read(node, *kinds)
        if node is None or op is None or node in self._last_of:
            return None
        if obstacle := self._obstacle(node, op):
            self.skips[node] = obstacle
            return None
        return op

    def _obstacle(self, node: fx.Node, op: Op) -> str | None:
        if notes(node).stays:
            return notes(node).stays
        result = floats(node)
        tensors = [x for x in op.operands if not is_number(x)]
        if result is None or not all(map(floats, tensors)):
            return "not all of its operands are floating-point tensors or fixed numbers"
        if any(device_of(x) != result.device for x in tensors):
            return "its operands are on several devices"
        if not any(shape_of(x) and (op.kind in CHANNEL_NORMS or not is_steady(x)) for x in tensors):
            return "it works on weights and 0-D tensors"
        is_seen = op.in_place and not self.aliasing.is_private(op.operands[0], node)
        if is_seen and not notes(node).is_layer_bias:
            return "it writes in place, and that may be seen through another name"
        has_own_ties = op.kind in ("max", "min") or op.options.get("passes_gradient_at_bounds")
        if has_own_ties and notes(node).records_gradients:
            return "its gradient at a tie or a bound differs from that of this package's op"
        if not self.sensitivity.may_round_once(node):
            return "a later call, such as floor or a comparison, would magnify any other rounding"
        return None
