"""A norm, with the activations and the add around it, becomes one of this package's norms.

Batch, group and instance norm take what follows them as their epilogue. Layer and RMS norm take the
add before them as their prologue. A batch norm with steady statistics is left to the sums, where it
is only a scale and a bias.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ... import _norms
from ..._activations import Activation
from ..graph.aliasing import allocates
from ..graph.layouts import Rule, contiguous, dense_like, has_rows_of_channels, is_contiguous
from ..graph.nodes import is_sole_use, nodes_in, sole_user
from ..graph.notes import device_of, dtype_of, floats, is_plain_value, layout_of, notes, shape_of
from ..graph.op_table import CHANNEL_NORMS, ROW_NORMS, Op, read
from .algebra import Term
from .fusion import Addition, Call, Epilogue, Fusion, Lowering, Producer
from .plan import Plan
from .site import call_of_site
from .sum_sites import briefly
from .sums import batch_norm_vectors


def fuse_norms(plan: Plan) -> None:
    # Where two norms meet in an add, the later one takes it, so that they keep their order.
    for node in reversed(plan.graph.nodes):
        op = plan.fusible(node, *CHANNEL_NORMS, *ROW_NORMS, "layer_norm_along")
        if op is None or (op.kind == "batch_norm" and batch_norm_vectors(plan, node, op)):
            continue
        parameters = [x for x in nodes_in(tuple(op.options.values())) if not is_plain_value(x)]
        if not _fit_together([node, *op.operands, *parameters]):
            plan.skips[node] = "its parameters are not ordinary tensors of a matching type"
        elif op.kind == "layer_norm_along":
            compute = partial(_layer_norm_along, plan.readers.type_needed(node))
            norm = Producer("layer_norm", op.operands, compute, tuple(op.options.values()))
            is_free = plan.readers.take_any_layout(node)
            norm = replace(norm, writes_any_type=True, keeps_own_layout=is_free)
            plan.add(Fusion((node,), norm), op.operands)
        elif op.kind in ROW_NORMS:
            _fuse_row_norm(plan, node, op)
        else:
            _fuse_channel_norm(plan, node, op)


def _layer_norm_along(dtype: torch.dtype, operands: Sequence[Any], out: None) -> Any:
    x, dim, *vectors, eps = operands
    weight, bias = (None if y is None else y.flatten() for y in vectors)
    rows = _norms.layer_norm(
        x.movedim(dim, -1), (x.shape[dim],), weight, bias, eps, out_dtype=dtype
    )
    return rows.movedim(-1, dim)


def _fit_together(nodes: list[fx.Node]) -> bool:
    """One device, and float64 for all or for none."""
    facts = [floats(node) for node in nodes]
    return len({x and (x.device, x.dtype == torch.double) for x in facts}) == 1


def _fuse_channel_norm(plan: Plan, norm: fx.Node, op: Op) -> None:
    (x,), nodes, inputs = op.operands, [norm], list(norm.all_input_nodes)

    def next_call(kind: str) -> tuple[Any, Op | None]:
        user = sole_user(nodes[-1])
        can_join = (
            user is not None
            and plan.aliasing.can_postpone(inputs, nodes[-1], user)
            and not any(_may_be_read(plan, statistic, norm, user) for statistic in op.updates)
        )
        return user, plan.fusible(user, kind) if can_join else None

    def take_activation() -> Activation | None:
        user, step = next_call("activation")
        nodes.extend([user] if step else [])
        return step.options["activation"] if step else None

    epilogue, saved = Epilogue(Term(norm, activation=take_activation())), _saved_input(norm, op)
    user, add = next_call("add")
    if add and _is_residual_add(user, add, nodes[-1]):
        residual = add.operands[add.operands[0] is nodes[-1]]
        inputs.append(residual)
        nodes.append(user)
        epilogue = Epilogue(epilogue.term, Term(residual), take_activation())
        saved += [residual] * (briefly(epilogue.sum_activation) not in (None, "relu"))
    is_free = plan.readers.take_any_layout(nodes[-1])
    plan.has_kept_channels_last |= is_free and has_rows_of_channels(layout_of(x))
    producer = _producer(x, op, op.kind.replace("instance", "group"), is_free)
    plan.add(Fusion(tuple(nodes), producer, epilogue=epilogue), saved)


def _saved_input(norm: fx.Node, op: Op) -> list[fx.Node]:
    """Where a norm's input is widened, as under autocast, PyTorch saves that copy instead."""
    (x,) = op.operands
    return [x] if dtype_of(x) != dtype_of(norm) or op.kind == "rms_norm_of_rows" else []


def _may_be_read(plan: Plan, statistic: fx.Node, norm: fx.Node, end: fx.Node) -> bool:
    """Whether another call could see that the norm's update has been put off until `end`."""
    place = plan.aliasing.place
    return statistic.op != "placeholder" or any(
        user is not norm and (place[norm] < place[user] < place[end] or not allocates(user))
        for user in statistic.users
    )


def _is_residual_add(node: fx.Node, add: Op, x: fx.Node) -> bool:
    return (
        add.options == {"alpha": 1}
        and not add.layout_rule
        and all(map(floats, add.operands))
        and _fit_together([node, *add.operands])
        and shape_of(node) == shape_of(x)
    )


def _fuse_row_norm(plan: Plan, norm: fx.Node, op: Op) -> None:
    (x,), name = op.operands, op.kind.removesuffix("_of_rows")
    add = plan.fusible(x, "add")
    if add and _can_add_first(plan, x, add, norm):
        first, addend = add.operands
        fusion = Fusion((x, norm), _producer(first, op, f"add_{name}", True), Addition(x, addend))
    else:
        fusion = Fusion((norm,), _producer(x, op, name, True))
    plan.add(fusion, _saved_input(norm, op))


def _can_add_first(plan: Plan, total: fx.Node, add: Op, norm: fx.Node) -> bool:
    is_write = add.in_place and not notes(total).is_layer_bias
    if is_write or not _is_residual_add(total, add, add.operands[0]):
        return False
    # A sum that can also take in a scale or an activation saves more than the norm would.
    steps = (x for x in add.operands if read(x, "mul", "add", "activation"))
    place = plan.aliasing.place
    return (
        not any(is_sole_use(x, total) for x in steps)
        and all(shape_of(x) for x in add.operands)
        and is_contiguous(layout_of(total))
        and all(place[user] >= place[norm] for user in total.users)
        and nodes_in((norm.args, norm.kwargs)).count(total) == 1
        and plan.aliasing.can_postpone(add.operands, total, norm)
    )


def _producer(x: fx.Node, op: Op, name: str, keeps_own_layout: bool) -> Producer:
    """Its site takes the maps, and then the arguments of the model's own norm."""
    rule = group_norm_rule(device_of(x)) if op.kind == "group_norm" else None
    # The norm's op needs this size of x too, which the model's call does not give.
    size_dim = {"instance_norm": 1, "rms_norm_of_rows": -1}.get(op.kind)
    arguments, engines = tuple(op.options.values()), (partial(_lower, size_dim),)
    norm = Producer(name, (x,), None, arguments, engines, writes_any_type=True)
    return replace(norm, layout_rule=rule, keeps_own_layout=keeps_own_layout)


@cache
def group_norm_rule(device: torch.device) -> Rule:
    """Whether PyTorch's keeps channels_last depends on the device and on the release."""
    x = torch.zeros(1, 2, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    return contiguous if F.group_norm(x, 1).is_contiguous() else dense_like


def _lower(size_dim: int | None, fusion: Fusion, lowering: Lowering) -> Call:
    norm = partial(getattr(_norms, fusion.producer.name), out_dtype=fusion.dtype)
    map_count, has_residual = len(fusion.maps()), False
    if fusion.epilogue:
        term, residual, last = fusion.epilogue
        norm = partial(norm, activation=briefly(term.activation), sum_activation=briefly(last))
        has_residual = residual is not None

    def compute(operands: Sequence[Any], out: None) -> Any:
        maps, arguments = operands[:map_count], operands[map_count:]
        if size_dim:
            arguments = (maps[0].shape[size_dim], *arguments)
        if has_residual:
            return norm(maps[0], *arguments, residual=maps[1])
        return norm(*maps, *arguments)

    return call_of_site(fusion, lowering, compute)
