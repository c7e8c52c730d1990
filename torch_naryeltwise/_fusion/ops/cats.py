"""Gives fusions the buffer of a `cat` as their destination, so that the cat copies less.

Cats along the channels may also share a buffer. DenseNet concatenates a growing list, so each of
its cats is the start of the last one. YOLO and U-Net have parts with a second reader, which takes
the part's slice of the buffer.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate

from torch import fx

from ..graph import layouts
from ..graph.nodes import first_after_inputs, is_sole_use
from ..graph.notes import device_of, dtype_of, floats, layout_of, records_gradients, shape_of
from ..graph.op_table import name_of, op_of, read
from ..graph.readers import tensor_users
from .cat_buffer import CatBuffer, TrainedCatBuffer, order_in_buffer
from .fusion import BufferPart, Call, Fusion, Lowering, Memory, Producer
from .plan import Plan
from .splits import pieces_of, splits_channels

_Runs = dict[fx.Node, range]  # Each cat has a run of the buffer's parts. The first has them all.


def assign_cat_buffers(plan: Plan) -> None:
    cats = _Cats(plan)
    for cat in reversed(cats.parts):
        if not plan.fusion_with(cat):
            cats.share_if_faster(cat)
    for cat in plan.graph.nodes:
        parts = _parts_of(plan, cat, is_shared=False)
        if parts and not plan.fusion_with(cat):
            written = {x for x in parts if _can_write(plan, x, cat) and is_sole_use(x, cat)}
            _install_if_faster(plan, parts, {cat: range(len(parts))}, written, is_shared=False)


def _parts_of(plan: Plan, node: fx.Node, is_shared: bool) -> list[fx.Node]:
    """Those of a cat whose result could be a buffer."""
    cat = read(node, "cat")
    if cat is None or not all(map(floats, (node, *cat.operands))):
        return []
    # A backward pass may need the parts, and autograd would not see a write into the buffer.
    if plan.target.records_gradients and (
        not plan.target.is_on_gpu(node) or plan.aliasing.may_change_after(node, node)
    ):
        return []
    rank, parts = len(shape_of(node)), list(cat.operands)
    if any(len(shape_of(x)) != rank for x in parts):  # cat ignores an empty vector.
        return []
    if is_shared:
        types = {dtype_of(x) for x in (node, *parts)}
        if rank < 4 or cat.options["dim"] % rank != 1 or len(types) > 1:
            return []
        parts = _with_chunks_rejoined(plan, parts)
    orders = {order_in_buffer(layout_of(x), is_shared) for x in (*cat.operands, *parts)}
    return parts if orders in ({True}, {False}) else []


def _can_write(plan: Plan, part: fx.Node, cat: fx.Node) -> bool:
    fusion = plan.fusions.get(part)
    return (
        fusion is not None
        and fusion.producer.writes_strided
        and (fusion.producer.records_into_out or not plan.target.records_gradients)
        and fusion.destination is Memory.FRESH
        and fusion.natural_type() in (None, fusion.dtype)
        and fusion.dtype == dtype_of(cat)
    )


def _install_if_faster(
    plan: Plan, parts: list[fx.Node], runs: _Runs, written: set[fx.Node], is_shared: bool
) -> None:
    whole, copied = next(iter(runs)), [part for part in parts if part not in written]
    # Each part that must be copied costs a call of its own, where a cat takes one for all.
    allowed_calls = len(parts) - len(copied) + (len(runs) + 1 if len(runs) > 1 else 0)
    before, after = (sum(shape_of(x).numel() for x in nodes) for nodes in (runs, copied))
    if len(copied) > allowed_calls or 4 * after > 3 * before:
        return
    dim = op_of(whole).options["dim"] % len(shape_of(whole))
    starts = 0, *accumulate(shape_of(part)[dim] for part in parts)
    with plan.graph.inserting_before(first_after_inputs(plan.graph)):
        settings = dim, starts, is_shared, dtype_of(whole), device_of(whole)
        kind = TrainedCatBuffer if plan.target.records_gradients else CatBuffer
        buffer = plan.graph.call_function(kind, settings)
    filled = {index for index, part in enumerate(parts) if part in written}
    for index in filled:
        writer = plan.fusions[parts[index]]
        plan.keep(replace(writer, destination=BufferPart(buffer, index), is_faster=True))
    for cat in plan.in_order(runs):
        missing = tuple(index for index in runs[cat] if index not in filled)
        filled.update(missing)
        name = "a shared cat buffer" if is_shared else "slices of cat"
        arguments = buffer, runs[cat], missing, *(parts[index] for index in missing)
        if plan.target.records_gradients:
            operands = _nested_operands(plan, cat, runs)
            # cuDNN would copy its slice of the gradient twice, and element by element.
            arguments += *operands, tuple(read(x, "conv") is not None for x in operands)
        producer = Producer(name, (), arguments=arguments, engines=(partial(_join, kind),))
        plan.keep(Fusion((cat,), producer, dtype=dtype_of(cat)))
    if is_shared:
        plan.borrowed.update(runs, written)


def _nested_operands(plan: Plan, cat: fx.Node, runs: _Runs) -> list[fx.Node]:
    """With an earlier cat in place of the first few. In DenseNet, each part then gets one gradient
    instead of one from every later cat."""
    operands, place = op_of(cat).operands, plan.aliasing.place
    for earlier in reversed(plan.in_order(runs)):
        start = op_of(earlier).operands
        if (
            place[earlier] < place[cat]
            and records_gradients(earlier)
            and operands[: len(start)] == start
        ):
            return [earlier, *operands[len(start) :]]
    return list(operands)


def _join(kind: type[CatBuffer], fusion: Fusion, _: Lowering) -> Call:
    return Call(fusion.producer.name, kind.join, fusion.producer.arguments, fusion.nodes)


class _Cats:
    """The cats that could share a buffer."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # What each cat consists of, seen through the cats and chunks among its operands.
        self.parts: dict[fx.Node, list[fx.Node]] = {}
        self.viewable: set[fx.Node] = set()
        self.starting_with: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in plan.graph.nodes:
            operands = _parts_of(plan, node, is_shared=True)
            if operands and not plan.aliasing.is_written_after(node, node):
                nested = (self.parts[x] if x in self.viewable else [x] for x in operands)
                parts = self.parts[node] = [x for group in nested for x in group]
                if self._has_lasting_parts(node) and self._may_be_a_slice(node):
                    self.viewable.add(node)
                    self.starting_with[parts[0]].append(node)

    def _has_lasting_parts(self, cat: fx.Node) -> bool:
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
        if splits_channels(user):  # Its pieces are slices in the model too.
            users = (x for piece in tensor_users(user) for x in tensor_users(piece))
            return all(self._reads_slices(x) or _makes_dense(x) for x in users)
        fusion = self.plan.fusion_with(user)
        if fusion and user in fusion.producer.maps:  # The call stays PyTorch's.
            return False
        return bool(read(user, "cat") or (fusion and fusion.producer.reads_strided))

    def share_if_faster(self, whole: fx.Node) -> None:
        plan, parts = self.plan, self.parts[whole]
        if not self._has_lasting_parts(whole):
            return
        runs = {whole: range(len(parts))}
        for start, part in enumerate(parts):
            for cat in self.starting_with[part]:
                run = range(start, start + len(self.parts[cat]))
                if parts[run.start : run.stop] == self.parts[cat] and not plan.fusion_with(cat):
                    runs.setdefault(cat, run)
        written = {
            part
            for part, count in Counter(parts).items()
            if count == 1
            and _can_write(plan, part, whole)
            and layouts.is_standard(layout_of(part))
            and self._may_be_a_slice(part)
        }
        # A single cat of its own parts has nothing to share.
        if len(runs) > 1 or not all(is_sole_use(part, whole) for part in written):
            _install_if_faster(plan, parts, runs, written, is_shared=True)


def _makes_dense(user: fx.Node) -> bool:
    return read(user, "conv") is not None or name_of(user).startswith(("max_pool", "avg_pool"))


def _with_chunks_rejoined(plan: Plan, operands: list[fx.Node]) -> list[fx.Node]:
    """All pieces of one tensor, in their order, are that tensor."""
    joined = []
    while operands:
        first, count = operands[0], 1
        split = first.all_input_nodes[0] if first.target is operator.getitem else None
        if split is not None and splits_channels(split) and not plan.fusion_with(split):
            pieces = pieces_of(split)
            if pieces and pieces == operands[: len(pieces)]:
                first, count = split.all_input_nodes[0], len(pieces)
        joined.append(first)
        del operands[:count]
    return joined
