"""Finds the results whose type or layout may differ from the model's, since no reader can tell.

Under autocast a layer norm gives float32, which the next linear layer rounds at once. On CUDA a
group norm turns channels_last into NCHW, which the next convolution turns back.
"""

import math
import re

import torch
from torch import fx

from .layouts import is_like_channels_last
from .notes import HALF_TYPES, dtype_of, floats, is_plain_value, layout_of, notes, shape_of
from .op_table import CHANNEL_NORMS, name_of, read

_SIZE_QUERIES = {"shape", "size", "dim", "numel", "len"}
_REARRANGING = {"permute", "transpose", "reshape", "flatten", "unflatten", "contiguous", "view"}
_ANY_LAYOUT = re.compile(r"(adaptive_)?(max|avg)_pool\dd|interpolate|pad")


class Readers:
    def __init__(self, graph: fx.Graph) -> None:
        self._rounded_to: dict[fx.Node, torch.dtype] = {}
        self._any_layout: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if not floats(node):
                continue
            users = tensor_users(node)
            types = {self._type_read_by(user, node) for user in users}
            if dtype_of(node) == torch.float32 and len(types) == 1 and (half := types.pop()):
                self._rounded_to[node] = half
            if notes(node).has_free_layout or all(self._ignores_layout(x, node) for x in users):
                self._any_layout.add(node)

    def type_needed(self, node: fx.Node) -> torch.dtype:
        """The node's own type, or the half type to which all of its readers would round it."""
        return self._rounded_to.get(node, dtype_of(node))

    def take_any_layout(self, node: fx.Node) -> bool:
        return node in self._any_layout

    def _type_read_by(self, user: fx.Node, node: fx.Node) -> torch.dtype | None:
        if not floats(user) or user.args[:1] != (node,):
            return None
        if read(user, "conv", "linear"):
            return dtype_of(user) if dtype_of(user) in HALF_TYPES else None
        if read(user, "identity") or (user.op == "call_method" and name_of(user) in _REARRANGING):
            return self._rounded_to.get(user)
        return None

    def _ignores_layout(self, user: fx.Node, node: fx.Node) -> bool:
        if not floats(user):
            return False
        conv = read(user, "conv")
        if conv and conv.operands == (node,) and floats(weight := conv.options["weight"]):
            return is_like_channels_last(layout_of(weight)) or user in self._any_layout
        is_pooled = name_of(node).startswith("adaptive_") and math.prod(shape_of(node)[2:]) == 1
        if name_of(user) == "mean" or (name_of(user) == "flatten" and is_pooled):
            return math.prod(shape_of(user)[2:]) == 1
        is_known = read(user, "activation", "add", "mul", "div", "cat", "identity", *CHANNEL_NORMS)
        return bool(is_known or _ANY_LAYOUT.fullmatch(name_of(user))) and user in self._any_layout


def tensor_users(node: fx.Node) -> list[fx.Node]:
    """Its users, but for those that only ask for a size."""
    return [x for x in node.users if not (is_plain_value(x) and name_of(x) in _SIZE_QUERIES)]
