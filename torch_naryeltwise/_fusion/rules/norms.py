"""A norm, with the activations and the add around it, becomes one of this package's norms.

Batch, group and instance norm take in what follows them: an activation, an add, and another
activation. Layer and RMS norm take in the add before them. A batch norm whose statistics are
constant is left to the sums, where it is only a scale and a bias.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..._activations import ActivationLike
from ..analysis.aliasing import allocates
from ..analysis.node_metadata import (
    device_of,
    dtype_of,
    floats,
    is_plain_value,
    layout_of,
    shape_of,
)
from ..analysis.nodes import is_sole_use, nodes_in
from ..analysis.op_table import CHANNEL_NORMS, ROW_NORMS, Op, read
from ..runtime.layouts import Step, has_rows_of_channels, is_contiguous
from ..runtime.norm_sites import BiasedRowNorm, ChannelNorm, RowNorm, SpelledRmsNorm
from .biases import permuted_convolution_with_bias
from .convolutions import constant_bias_of
from .frozen_norm_idiom import read_frozen_batch_norm
from .fusion_plan import Fusion, FusionPlan
from .rms_norm_idiom import read_rms_norm
from .sum_sites import briefly
from .sums import folded_batch_norm


def fuse_norms(plan: FusionPlan) -> None:
    # Where two norms meet in an add, the later one takes it, so that they keep their order.
    for node in reversed(plan.graph.nodes):
        if op := plan.fusible(node, *CHANNEL_NORMS, *ROW_NORMS):
            if not _has_plain_arguments(node, op):
                plan.skips[node] = "its parameters are not ordinary tensors of a matching type"
            elif op.kind in ROW_NORMS:
                _fuse_row_norm(plan, node, op)
            elif op.kind != "batch_norm" or folded_batch_norm(op) is None:
                _fuse_channel_norm(plan, [node], op, _layout_rule(node, op))
        elif frozen := read_frozen_batch_norm(plan, node):
            parts, op = frozen
            is_plain = _has_plain_arguments(node, op)
            if is_plain and _fuse_channel_norm(plan, parts, op, layout_rule="elementwise"):
                _report_as(parts, "frozen batch norm")
        elif spelled := read_rms_norm(plan, node):
            parts, op = spelled
            if _has_plain_arguments(parts[-1], op) and _fuse_spelled_rms_norm(plan, parts, op):
                _report_as(parts, "spelled-out RMS norm")


def _report_as(parts: list[fx.Node], name: str) -> None:
    for part in parts:
        part.meta["calls"] = [name] if part is parts[-1] else []


def _has_plain_arguments(node: fx.Node, op: Op) -> bool:
    tensors = [x for x in nodes_in(tuple(op.options.values())) if not is_plain_value(x)]
    return _fit_together([node, *op.operands, *tensors])


def _fit_together(nodes: list[fx.Node]) -> bool:
    """One device, and float64 for all or for none."""
    facts = [floats(node) for node in nodes]
    return len({x and (x.device, x.dtype == torch.double) for x in facts}) == 1


def _layout_rule(node: fx.Node, op: Op) -> str:
    if op.kind != "group_norm":
        return op.kind
    return "keeps_format" if _keeps_channels_last(device_of(node)) else "gives_contiguous"


@cache
def _keeps_channels_last(device: torch.device) -> bool:
    """Whether PyTorch's group norm does, which depends on the device and on the release."""
    x = torch.zeros(1, 2, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    return not F.group_norm(x, 1).is_contiguous()


def _fuse_channel_norm(plan: FusionPlan, head: list[fx.Node], op: Op, layout_rule: str) -> bool:
    nodes, operands = list(head), list(op.operands)
    arguments = tuple(op.options.values())

    def next_call(kind: str) -> tuple[fx.Node, Op | None]:
        last = nodes[-1]
        user = next(iter(last.users), last)
        can_join = (
            is_sole_use(last, user)
            and plan.aliasing.can_postpone([*operands, *nodes_in(arguments)], last, user)
            and not any(_may_be_read(plan, x, head[-1], user) for x in op.updates)
        )
        return user, plan.fusible(user, kind) if can_join else None

    def take_activation() -> ActivationLike:
        user, step = next_call("activation")
        if step is None:
            return None
        nodes.append(user)
        return briefly(step.options["activation"])

    activation, sum_activation = take_activation(), None
    steps = [Step(layout_rule, (0,), False, ())]
    user, add = next_call("add")
    if add and _is_residual_add(user, add, nodes[-1]):
        is_first = add.operands[0] is nodes[-1]
        operands.append(add.operands[is_first])
        # The site's values are x, the residual, and then the norm.
        steps.append(Step("add", (2, 1) if is_first else (1, 2), add.in_place, ()))
        nodes.append(user)
        sum_activation = take_activation()
    site = ChannelNorm(op.kind, activation, len(operands) > 1, sum_activation)
    site.steps, site.keeps_own_layout = steps, plan.readers.take_any_layout(nodes[-1])
    if site.keeps_own_layout and has_rows_of_channels(layout_of(operands[0])):
        plan.has_kept_channels_last = True
    saved = _saved_beyond_pytorch(operands[0], head[-1])
    saved += [] if sum_activation in (None, "relu") else operands[1:]
    return plan.add(Fusion(site, operands, nodes, arguments=arguments, also_saves=saved))


def _saved_beyond_pytorch(x: fx.Node, norm: fx.Node) -> list[fx.Node]:
    """Where a norm's input is widened, as under autocast, PyTorch saves that copy instead."""
    return [] if dtype_of(x) == dtype_of(norm) else [x]


def _may_be_read(plan: FusionPlan, statistic: fx.Node, norm: fx.Node, end: fx.Node) -> bool:
    """Whether another call could see that the norm's update has been put off until `end`."""
    place = plan.aliasing.place
    return statistic.op != "placeholder" or any(
        user is not norm and (place[norm] < place[user] < place[end] or not allocates(user))
        for user in statistic.users
    )


def _is_residual_add(node: fx.Node, add: Op, x: fx.Node) -> bool:
    return (
        add.options == {"alpha": 1}
        and all(map(floats, add.operands))
        and _fit_together([node, *add.operands])
        and shape_of(node) == shape_of(x)
    )


def _fuse_row_norm(plan: FusionPlan, node: fx.Node, op: Op) -> None:
    (x,), arguments = op.operands, tuple(op.options.values())
    add, saved = plan.fusible(x, "add"), _saved_beyond_pytorch(x, node)
    if add and _can_add_first(plan, x, add, node):
        site = RowNorm(f"add_{op.kind}", has_residual=True)
        fusion = Fusion(site, list(add.operands), [x, node], second_result=x)
    elif conv := permuted_convolution_with_bias(x, node):
        bias: Any = constant_bias_of(conv)
        site = BiasedRowNorm(op.kind, bias.flatten().to(dtype_of(conv)))
        fusion = Fusion(site, [x], [node], biased_convolutions=[conv])
    else:
        fusion = Fusion(RowNorm(op.kind, has_residual=False), [x], [node])
    plan.add(replace(fusion, arguments=arguments, also_saves=saved))


def _can_add_first(plan: FusionPlan, total: fx.Node, add: Op, norm: fx.Node) -> bool:
    if add.in_place or not _is_residual_add(total, add, add.operands[0]):
        return False
    # A sum that can also take in a scale or an activation saves more than the norm would.
    is_longer_sum = any(
        read(x, "mul", "add", "activation") and is_sole_use(x, total) for x in add.operands
    )
    place = plan.aliasing.place
    return (
        not is_longer_sum
        and all(shape_of(x) for x in add.operands)
        and is_contiguous(layout_of(total))
        and all(place[user] >= place[norm] for user in total.users)
        and nodes_in((norm.args, norm.kwargs)).count(total) == 1
        and plan.aliasing.can_postpone(add.operands, total, norm)
    )


def _fuse_spelled_rms_norm(plan: FusionPlan, parts: list[fx.Node], op: Op) -> bool:
    site, operands = SpelledRmsNorm(), list(op.operands)
    site.steps = [Step("keeps_contiguous", (0,), False, ())]
    saved = _saved_beyond_pytorch(operands[0], parts[0])
    arguments = tuple(op.options.values())
    return plan.add(Fusion(site, operands, parts, arguments=arguments, also_saves=saved))
