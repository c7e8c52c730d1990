"""Runs an NCHW model's convolutions, and the calls between them, in channels_last.

cuDNN's tensor cores and oneDNN want that layout, and would otherwise turn each map there and back.
A value whose layout may now differ from the model's is "turned". Wherever a reader could tell, such
as the caller or a call that is not known here, it first gets the model's layout back.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..graph.aliasing import Aliasing, allocates, writes
from ..graph.analysis import Target
from ..graph.layers import has_tensor_cores_for
from ..graph.layouts import Layout, broadcast, dense, is_like_channels_last, same_order
from ..graph.nodes import add_call, add_check, first_after_inputs
from ..graph.notes import dtype_of, facts_of, floats, layout_of, notes, shape_of
from ..graph.op_table import CONVERSIONS, name_of, pair, read
from ..graph.orders import (
    CHANNELS_LAST,
    Order,
    expect_order,
    has_clear_order,
    order_of,
    reorder,
    strides_in,
)
from ..graph.readers import tensor_users
from .onednn import geometry_to_pack, would_copy_a_large_weight

_VIEWS = {"permute", "transpose", "chunk", "split", "unbind", "narrow", "unsqueeze", "squeeze"}
# Whether these give a view or a copy depends on the layout.
_RESHAPING = {"view", "reshape", "flatten", "unflatten", "contiguous"}
_ALWAYS_CONTIGUOUS = re.compile(r"linear|layer_norm|matmul|bmm|softmax")
_ON_MAPS = re.compile(r"conv|pool|_norm$|interpolate|upsampl|pad$")
_FEWEST_CHANNELS = 8
# Training turns each weight by a launch of its own, which smaller maps do not earn back.
_FEWEST_ELEMENTS_IN_TRAINING = 2**20


def choose_channels_last(graph: fx.Graph, target: Target) -> None:
    convolutions = [node for node in graph.nodes if _would_gain(node, target)]
    # Where both layouts meet in the model, the sizes of a call can decide those of its results.
    inputs = filter(floats, graph.find_nodes(op="placeholder"))
    if not convolutions or not all(map(_is_clearly_nchw, inputs)):
        return
    elements = sum(shape_of(node).numel() for node in convolutions) / len(convolutions)
    if target.records_gradients and elements < _FEWEST_ELEMENTS_IN_TRAINING:
        return
    turning = _Turning(graph, set(convolutions), target)
    if turning.count_copies() < len(convolutions):
        turning.apply()


def _is_clearly_nchw(x: fx.Node) -> bool:
    is_map = len(shape_of(x)) == 4 and not notes(x).is_weight
    return has_clear_order(layout_of(x)) if is_map else not is_like_channels_last(layout_of(x))


def _would_gain(node: fx.Node, target: Target) -> bool:
    op = read(node, "conv")
    if op is None or not all(map(floats, (node, *op.operands, op.options["weight"]))):
        return False
    shape = shape_of(node)
    return (
        len(shape) == len(shape_of(op.options["weight"])) == 4
        and shape[1] >= _FEWEST_CHANNELS
        and shape[2] * shape[3] > 1
        and not is_like_channels_last(layout_of(node))
        and (
            has_tensor_cores_for(dtype_of(node))
            if target.is_on_gpu(node)
            else geometry_to_pack(node, target) is not None
        )
    )


class _Turning:
    """Plans the change without making it."""

    def __init__(self, graph: fx.Graph, convolutions: set[fx.Node], target: Target) -> None:
        self._graph, self._aliasing, self._target = graph, Aliasing(graph), target
        self._free: set[fx.Node] = set()  # No reader can tell their layout.
        for node in reversed(graph.nodes):
            if all(self._cannot_tell(user) for user in tensor_users(node)):
                self._free.add(node)
        self._turned: dict[fx.Node, Layout] = {}  # A tuple of views has its source's layout.
        self._turned_inputs: list[tuple[fx.Node, fx.Node]] = []  # each with its reader
        self._restored: list[fx.Node] = []
        for node in graph.nodes:
            self._follow(node, node in convolutions)

    def count_copies(self) -> int:
        inputs = {x for x, _ in self._turned_inputs}
        return len(inputs) + sum(
            not same_order(layout_of(x), self._turned[x][1]) for x in self._restored
        )

    def _owns_memory(self, node: fx.Node) -> bool:
        """Whether a copy right behind it could stand for all that shares its memory."""
        op = read(node)
        is_alone = op and op.in_place and self._aliasing.is_private(op.operands[0], node)
        return bool(floats(node) and (allocates(node) or is_alone))

    def _cannot_tell(self, user: fx.Node) -> bool:
        # PyTorch 2.11's gradient of a padded average is wrong in channels_last.
        if name_of(user) == "avg_pool2d" and notes(user).records_gradients:
            op = read(user)
            if op is None or pair(op.options["padding"]) != (0, 0):
                return False
        if would_copy_a_large_weight(user, self._target):
            return False
        if self._owns_memory(user):
            return True
        if user not in self._free or user.op == "output":
            return False
        if name_of(user) in _RESHAPING or name_of(user) in CONVERSIONS:
            x = user.all_input_nodes[0]
            is_plain = (
                floats(user) and floats(x) and not self._aliasing.is_written_after(user, user)
            )
            # `view` may also read the same bits as another type.
            return bool(is_plain and (name_of(user) != "view" or dtype_of(user) == dtype_of(x)))
        return read(user) is not None or name_of(user) in _VIEWS

    def _sees_turned(self, user: fx.Node, x: fx.Node) -> bool:
        if x not in self._turned or x in self._free:
            return x in self._turned
        return self._cannot_tell(user) and not self._aliasing.is_written_after(x, x)

    def _follow(self, node: fx.Node, is_convolution: bool) -> None:
        sources = [x for x in node.all_input_nodes if self._sees_turned(node, x)]
        if not (sources or is_convolution) or notes(node).value is not None:
            return
        op = read(node)
        if writes(node) and op and op.operands[0] not in sources:
            return
        if _ALWAYS_CONTIGUOUS.search(name_of(node)):
            return
        layouts = {x: self._turned[x] for x in sources}
        if is_convolution or any(map(is_like_channels_last, layouts.values())):
            for x in _maps_read_by(node):
                if not is_like_channels_last(layouts.get(x) or layout_of(x)):
                    self._turned_inputs.append((x, node))
                    layouts[x] = dense(shape_of(x), True)
        if layouts:
            self._turned[node] = _layout_after(node, layouts)
            self._restored += [node] * (node not in self._free)

    def apply(self) -> None:
        graph, has_views = self._graph, False
        stand_ins: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        for node in self._restored:
            readers = [x for x in tensor_users(node) if not self._sees_turned(x, node)]
            restored = _add_reordering(node, order_of(layout_of(node)), node.next)
            stand_ins |= {(node, reader): restored for reader in readers}
        copies: dict[fx.Node, fx.Node] = {}
        for x, reader in self._turned_inputs:
            source = stand_ins.get((x, reader), x)
            if source not in copies or self._aliasing.is_written(x):
                copies[source] = _add_reordering(source, CHANNELS_LAST, reader)
            stand_ins[x, reader] = copies[source]
        for (x, reader), stand_in in stand_ins.items():
            reader.replace_input_with(x, stand_in)
        for node, (_, strides) in self._turned.items():
            _turn_trained_weight(node)
            if floats(node):
                notes(node).floats = facts_of(node)._replace(strides=tuple(strides))
                notes(node).has_free_layout = True
            if node.target == "view":
                node.target, has_views = "reshape", True
        # Other layouts of the inputs would give the model's results other layouts too.
        inputs = graph.find_nodes(op="placeholder") * self._target.may_stop
        with graph.inserting_before(first_after_inputs(graph)):
            for x in filter(floats, inputs if self._restored or has_views else ()):
                if len(shape_of(x)) > 2 and not notes(x).is_weight:
                    add_check(graph, expect_order, x, order_of(layout_of(x)))


def _turn_trained_weight(node: fx.Node) -> None:
    """PyTorch would turn it too, but would leave its gradient turned."""
    conv = read(node, "conv")
    weight: Any = conv and conv.options["weight"]
    shape = tuple(shape_of(weight)) if floats(weight) and notes(weight).records_gradients else ()
    if len(shape) == 4 and min(shape[1], shape[2] * shape[3]) > 1:
        node.replace_input_with(weight, _add_reordering(weight, CHANNELS_LAST, node))


def _maps_read_by(node: fx.Node) -> Iterator[fx.Node]:
    """Those that should lie alike. Weights are turned elsewhere, and zeros belong to an idiom."""
    op = read(node, "conv", "add", "mul", "div", "max", "min", "cat")
    for x in op.operands[op.in_place :] if op and floats(node) else ():
        if floats(x) and len(shape_of(x)) == len(shape_of(node)) == 4 and not notes(x).is_weight:
            is_whole = shape_of(x)[2:].numel() > 1 and (op.kind == "conv" or shape_of(x)[1] > 1)  # type: ignore[union-attr]
            if is_whole and (x.op == "placeholder" or "zeros" not in name_of(x)):
                yield x


def _layout_after(node: fx.Node, inputs: dict[fx.Node, Layout]) -> Layout:
    """It only guides the rules, since their sites work out the layout of each call."""
    first, op, name = next(iter(inputs.values())), read(node), name_of(node)
    if not floats(node):
        return first
    shape = shape_of(node)
    if writes(node) or (op and op.kind == "identity") or name in CONVERSIONS:
        return first if first[0] == shape else layout_of(node)
    if name in ("permute", "transpose", *_RESHAPING - {"contiguous"}, "squeeze", "unsqueeze"):
        return _layout_of_view(node, first)
    if not allocates(node):
        return (
            (shape, first[1])
            if len(shape) == len(first[0]) and name != "contiguous"
            else layout_of(node)
        )
    if _ON_MAPS.search(name) or (op and op.kind == "cat"):
        is_turned = len(shape) == 4 and all(map(is_like_channels_last, inputs.values()))
        return dense(shape, is_turned)
    whole = [inputs.get(x) or layout_of(x) for x in node.all_input_nodes if floats(x)]
    return next((broadcast(x) for x in whole if x[0] == shape), layout_of(node))


def _layout_of_view(node: fx.Node, source: Layout) -> Layout:
    x = torch.empty_strided(*source, device="meta")
    if name_of(node) not in ("permute", "transpose"):
        return shape_of(node), x.reshape(shape_of(node)).stride()
    if len(node.all_input_nodes) > 1:
        return layout_of(node)
    return shape_of(node), getattr(x, name_of(node))(*node.args[1:], **node.kwargs).stride()


def _add_reordering(x: fx.Node, order: Order, successor: fx.Node) -> fx.Node:
    with x.graph.inserting_before(successor):
        facts = facts_of(x)._replace(strides=strides_in(order, shape_of(x)))
        node = add_call(x, facts, reorder, x, order)
    notes(node).calls = ()
    return node
