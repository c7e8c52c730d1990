"""Nearest upsampling becomes the prologue of the sum that reads it, or else of a copy.

PyTorch's CUDA kernels for upsampling and pooling move single elements. Its CPU kernels move
vectors, and on maps that fit the cache they mostly take half of our time or less.
"""

from dataclasses import replace

from torch import fx

from ..graph.nodes import nodes_in, sole_user
from ..graph.notes import dtype_of, floats, is_plain_value, shape_of
from ..graph.op_table import read
from .fusion import Deferred, Fusion, Producer
from .plan import Plan
from .sum_sites import STRIDED
from .upsampled import copy_map, upsample_in_reader


def fuse_upsamplings(plan: Plan) -> None:
    for node in [] if plan.target.records_gradients else plan.graph.nodes:
        op = read(node, "upsample")
        if op is None or not is_resampled_map(plan, node, x := op.operands[0]):
            continue
        if not all(map(is_plain_value, nodes_in(op.options["sizes"]))):
            continue
        user = sole_user(node)
        prologue = Deferred(node, upsample_in_reader, (x, *op.options["sizes"]))
        reader = plan.fusion_with(user) if user else None
        if reader and _can_read(plan, reader, node, x):
            nodes = plan.in_order((node, *reader.nodes))
            plan.keep(replace(reader, nodes=nodes, prologue=prologue, is_faster=True))
            plan.borrowed.add(node)
        else:
            is_faster = plan.may_have_rows_of_channels(x)
            copy = Producer("eltwise", (node,), copy_map, **STRIDED)
            plan.add(Fusion((node,), copy, prologue, is_faster=is_faster))


def is_resampled_map(plan: Plan, node: fx.Node, x: fx.Node) -> bool:
    return (
        all(map(floats, (node, x)))
        and (dtype_of(x), len(shape_of(x))) == (dtype_of(node), 4)
        and plan.target.is_on_gpu(x)
    )


def _can_read(plan: Plan, reader: Fusion, node: fx.Node, source: fx.Node) -> bool:
    total, last = reader.producer.total, reader.nodes[-1]
    if total is None or total.is_shortcut or total.slopes or reader.prologue:
        return False
    return (
        not any(x.axis in (-1, -2) for term in total.terms for x in term.vectors())
        and reader.natural_type() == reader.dtype
        and shape_of(node) == shape_of(last)
        and plan.aliasing.can_postpone([source], node, last)
    )
