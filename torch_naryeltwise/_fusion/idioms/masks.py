"""Drops an attention mask that hides nothing.

While it is compiled, transformers spells one out as `arange(n) >= 0`, where it would otherwise pass
none. PyTorch then leaves its fast attention kernels, and a ViT takes twice as long.
"""

from typing import Any

from torch import fx

from ..graph.aliasing import writes
from ..graph.analysis import Analysis
from ..graph.nodes import set_argument
from ..graph.notes import notes
from ..graph.op_table import is_number, name_of, read
from ..graph.writes import argument_of

_REARRANGING = ("getitem", "expand", "view", "reshape", "unsqueeze", "contiguous")


def drop_open_masks(analysis: Analysis) -> None:
    for node in list(analysis.graph.nodes):
        if name_of(node) != "scaled_dot_product_attention":
            continue
        mask = argument_of(node.args, node.kwargs, "attn_mask", 3)
        steps = _steps_to(mask, may_add=False)
        test = steps[-1] if steps else None
        if not (test and name_of(test) == "ge" and test.args[1:] == (0,)):
            continue
        steps += _steps_to(test.args[0], may_add=True)
        if _is_count(steps[-1]) and not any(map(analysis.aliasing.is_written, steps)):
            set_argument(node, 3, "attn_mask", None)
            for step in (x for x in steps if not x.users):
                analysis.graph.erase_node(step)
    # The counts along the mask's other dimensions are never read.
    for node in reversed(analysis.graph.nodes):
        steps = [] if node.users or writes(node) else _steps_to(node, may_add=True)
        if steps and _is_count(steps[-1]):
            analysis.graph.erase_node(node)


def _steps_to(node: Any, may_add: bool) -> list[fx.Node]:
    """The node, and its sources for as long as it only rearranges them or adds a count."""
    if not (isinstance(node, fx.Node) and notes(node).is_discrete):
        return []
    add = read(node, "add") if may_add else None
    adds_count = add and add.options["alpha"] == 1 and _is_small_count(add.operands[1])
    is_step = node.op != "placeholder" and (adds_count or name_of(node) in _REARRANGING)
    return [node, *(_steps_to(node.args[0], may_add) if is_step else [])]


def _is_small_count(value: Any) -> bool:
    return is_number(value) and 0 <= value < 2**31


def _is_count(node: fx.Node) -> bool:
    """Whether it is `arange(n)`, in a type that cannot overflow."""
    is_arange = node.op == "call_function" and name_of(node) == "arange"
    return is_arange and len(node.args) == 1 and node.kwargs.keys() <= {"device"}
