"""Equal padding on both sides becomes that of the convolution or the pooling behind it."""

import math
from typing import Any

from torch import fx

from ..graph.analysis import Analysis
from ..graph.nodes import calls_of, set_argument, sole_user
from ..graph.notes import floats, notes, records_gradients, shape_of
from ..graph.op_table import Op, name_of, pair, read


def merge_padding(analysis: Analysis) -> None:
    for node in list(analysis.graph.nodes):
        pad, user = read(node, "zero_pad", "pad"), sole_user(node)
        layer = read(user, "conv", "max_pool", "average_pool") if pad else None
        if not (
            pad and user and layer and floats(node) and layer.operands == (node,) == user.args[:1]
        ):
            continue
        (x,), widths = pad.operands, [*pad.options["pad"], 0, 0] if _is_fixed(pad) else []
        own = pair(layer.options.get("padding"))
        is_even = len(widths) in (4, 6) and widths[0:4:2] == widths[1:4:2] and min(widths) >= 0
        if not (is_even and own and name_of(user).endswith("2d") and len(shape_of(node)) == 4):
            continue
        total = own[0] + widths[2], own[1] + widths[0]
        # The layer would save `x` for its backward pass, where it now saves a copy.
        is_lost = records_gradients(user) and analysis.aliasing.may_change_after(x, node)
        if is_lost or not analysis.aliasing.can_postpone([x], node, user):
            continue
        if _pads_alike(layer, pad.options.get("value", 0), total, user):
            notes(user).calls = calls_of(node, user)
            set_argument(user, 4 if layer.kind == "conv" else 3, "padding", total)
            user.update_arg(0, x)
            analysis.graph.erase_node(node)


def _is_fixed(pad: Op) -> bool:
    widths = pad.options["pad"]
    return isinstance(widths, (tuple, list)) and all(type(x) is int for x in widths)


def _pads_alike(layer: Op, value: Any, total: tuple[int, int], node: fx.Node) -> bool:
    if layer.kind == "conv":
        return bool(value == 0)
    window = pair(layer.options["kernel_size"])
    fits = window and all(2 * width <= size for width, size in zip(total, window, strict=True))
    if not fits or layer.options["ceil_mode"] is not False or records_gradients(node):
        return False
    if layer.kind == "max_pool":
        return bool(value == -math.inf)
    return bool(value == 0 and layer.options["count_include_pad"] is True)
