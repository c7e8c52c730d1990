"""Cats along the channels become views of one buffer, which their parts are written into.

DenseNet concatenates a growing list, so each of its cats is the start of the last one. YOLO and
U-Net have parts with a second reader, which takes the part's slice of the buffer.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import replace

from torch import fx

from ..analysis.node_metadata import dtype_of, floats, layout_of, shape_of
from ..analysis.nodes import is_sole_use
from ..analysis.op_table import name_of, read
from ..analysis.readers import tensor_users
from ..runtime import layouts
from ..runtime.cat_sites import CatBuffer, FromBuffer, IntoBuffer, format_in_buffer
from ..runtime.pooling import WindowPool
from ..runtime.sites import Eltwise, FusedSum
from .concatenation import is_worth_slices, writer_of
from .convolutions import constant_bias_of
from .fusion_plan import Fusion, FusionPlan
from .resampling import can_defer, defer


def share_cat_buffers(plan: FusionPlan) -> None:
    cats = _Cats(plan)
    for cat in reversed(cats.parts):
        if not plan.is_taken(cat):
            cats.share_if_faster(cat)


class _Cats:
    def __init__(self, plan: FusionPlan) -> None:
        self.plan = plan
        self.fusion_of = {node: fusion for fusion in plan.fusions.values() for node in fusion.nodes}
        # What each cat consists of, seen through the cats and chunks among its operands. So a cat
        # may come to read a part of which it is no user, and `readers` keeps track of that.
        self.parts: dict[fx.Node, list[fx.Node]] = {}
        self.readers: dict[fx.Node, set[fx.Node]] = {}
        self.viewable: set[fx.Node] = set()
        self.starting_with: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in plan.graph.nodes:
            if operands := self._operands_of(node):
                nested = (self.parts[x] if x in self.viewable else [x] for x in operands)
                parts = self.parts[node] = [x for group in nested for x in group]
                for part in parts:
                    self.readers.setdefault(part, set(part.users)).add(node)
                if self._has_steady_parts(node) and self._may_be_a_slice(node):
                    self.viewable.add(node)
                    self.starting_with[parts[0]].append(node)

    def _operands_of(self, node: fx.Node) -> list[fx.Node]:
        cat = read(node, "cat")
        if cat is None or not all(map(floats, (node, *cat.operands))):
            return []
        rank = len(shape_of(node))
        kinds = {(len(shape_of(x)), dtype_of(x)) for x in (node, *cat.operands)}
        if rank < 4 or cat.options["dim"] % rank != 1 or len(kinds) > 1:
            return []
        operands = _with_chunks_rejoined(list(cat.operands))
        orders = {format_in_buffer(layout_of(x)) for x in (node, *cat.operands, *operands)}
        is_written = self.plan.aliasing.is_written_after(node, node)
        return [] if is_written or len(orders) > 1 or None in orders else operands

    def _has_steady_parts(self, cat: fx.Node) -> bool:
        """Whether a later cat may use this one's copies of them."""
        return not any(self.plan.aliasing.is_written_after(x, cat) for x in self.parts[cat])

    def _may_be_a_slice(self, node: fx.Node) -> bool:
        aliasing = self.plan.aliasing
        if aliasing.is_written_after(node, node) or aliasing.is_returned(node):
            return False
        users = [user for user in tensor_users(node) if not self._reads_slices(user)]
        # A convolution or a pooling first copies what is not dense. One sample in NCHW is.
        is_dense = shape_of(node)[0] == 1 and layouts.is_contiguous(layout_of(node))
        return not users or (is_dense and len(users) == 1 and _makes_dense(users[0]))

    def _reads_slices(self, user: fx.Node) -> bool:
        if fusion := self.fusion_of.get(user):
            return type(fusion.site) in (FusedSum, Eltwise, WindowPool)
        if _splits_channels(user):  # Its pieces are slices in the model too.
            users = (x for piece in tensor_users(user) for x in tensor_users(piece))
            return all(self._reads_slices(x) or _makes_dense(x) for x in users)
        if can_defer(self.plan, user):
            (user,) = user.users
        return read(user, "cat") is not None or user in self.plan.upsamplings

    def share_if_faster(self, whole: fx.Node) -> None:
        plan, parts = self.plan, self.parts[whole]
        if not self._has_steady_parts(whole):
            return
        runs = {whole: range(len(parts))}
        for start, part in enumerate(parts):
            for cat in self.starting_with[part]:
                run = range(start, start + len(self.parts[cat]))
                if parts[run.start : run.stop] == self.parts[cat] and not plan.is_taken(cat):
                    runs.setdefault(cat, run)
        written = {
            part
            for part, count in Counter(parts).items()
            if count == 1
            and writer_of(plan, part, whole)
            and layouts.is_standard(layout_of(part))
            and self._may_be_a_slice(part)
        }
        # A single cat of its own parts needs no buffer ahead of time, and so no fixed widths.
        if len(runs) == 1 and all(is_sole_use(part, whole) for part in written):
            return
        copied = [part for part in parts if part not in written and not can_defer(plan, part)]
        if is_worth_slices(list(runs), len(parts), copied):
            self._install(parts, runs, written)

    def _install(
        self, parts: list[fx.Node], runs: dict[fx.Node, range], written: set[fx.Node]
    ) -> None:
        plan, dtype = self.plan, dtype_of(parts[0])
        with plan.graph.inserting_before():
            widths = tuple(shape_of(part)[1] for part in parts)
            buffer = plan.graph.call_function(CatBuffer, (widths, dtype))
        filled = {index for index, part in enumerate(parts) if part in written}
        for index in filled:
            fusion = plan.fusions[parts[index]]
            site = IntoBuffer(fusion.site, index)
            plan.keep(replace(fusion, site=site, arguments=(buffer,), is_faster=True))
        for cat in sorted(runs, key=plan.aliasing.place.__getitem__):
            missing = [index for index in runs[cat] if index not in filled]
            filled.update(missing)
            operands = [parts[index] for index in missing]
            # A part that only these cats read may leave its last step to the copy.
            own = [x for x in operands if parts.count(x) == 1 and self.readers[x] <= runs.keys()]
            for part in own:
                if can_defer(plan, part):
                    defer(plan, part)
            biases = {x: bias for x in own if (bias := constant_bias_of(x)) is not None}
            from_buffer = FromBuffer(runs[cat], {i: biases.get(parts[i]) for i in missing}, dtype)
            plan.keep(Fusion(from_buffer, operands, [cat], list(biases), arguments=(buffer,)))
        plan.borrowed.update(runs, written)


def _makes_dense(user: fx.Node) -> bool:
    return read(user, "conv") is not None or name_of(user).startswith(("max_pool", "avg_pool"))


def _splits_channels(node: fx.Node) -> bool:
    if name_of(node) not in ("chunk", "split") or not node.args or not floats(node.args[0]):
        return False
    dim = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
    return type(dim) is int and dim % len(shape_of(node.all_input_nodes[0])) == 1


def _with_chunks_rejoined(operands: list[fx.Node]) -> list[fx.Node]:
    """All pieces of one tensor, in their order, are that tensor."""
    joined = []
    while operands:
        first, count = operands[0], 1
        split = first.all_input_nodes[0] if first.target is operator.getitem else None
        if split is not None and _splits_channels(split):
            pieces = [user for user in split.users if user.target is operator.getitem]
            if pieces == operands[: len(pieces)]:
                first, count = split.all_input_nodes[0], len(pieces)
        joined.append(first)
        del operands[:count]
    return joined
