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
from ..graph.layouts import (
    Rule,
    contiguous,
    dense_like,
    has_rows_of_channels,
    is_contiguous,
    is_like_channels_last,
)
from ..graph.nodes import is_sole_use, nodes_in, sole_user
from ..graph.notes import device_of, dtype_of, floats, is_plain_value, layout_of, notes, shape_of
from ..graph.op_table import CHANNEL_NORMS, ROW_NORMS, Op, read
from .algebra import Term
from .fusion import Addition, BufferPart, Call, Epilogue, Fusion, Lowering, Producer
from .plan import Plan
from .site import call_of_site
from .splits import pieces_of
from .sum_sites import STRIDED, briefly
from .sums import batch_norm_vectors
from .wired_norm import Piece, WiredNorm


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
    is_wired = plan.target.records_gradients and plan.target.is_on_gpu(norm)
    adds, (x, *addends) = _addends_before(plan, norm, op) if is_wired else ([], list(op.operands))
    nodes, inputs = [*adds, norm], [*norm.all_input_nodes, x, *addends]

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
    if is_wired:
        engines, maps = (partial(_lower_wired, plan, _size_dim(op)),), (x, *addends)
        # A cat's buffer has the model's layout, which PyTorch's group norm may have turned.
        is_alike = is_like_channels_last(layout_of(x)) == is_like_channels_last(layout_of(norm))
        producer = replace(
            producer, maps=maps, engines=engines, records_into_out=is_alike, **STRIDED
        )
        saved += maps * bool(addends)
    plan.add(Fusion(tuple(nodes), producer, epilogue=epilogue), saved)


def _addends_before(plan: Plan, norm: fx.Node, op: Op) -> tuple[list[fx.Node], list[fx.Node]]:
    """The adds that only move the center of each map, such as a bias or a time embedding. Also
    gives what the first one starts from, followed by the addends."""
    (x,), adds, addends = op.operands, list[fx.Node](), list[fx.Node]()
    samples, channels, *sides = shape_of(x)
    ones = [1] * len(sides)
    shapes = [(channels, *ones), (1, channels, *ones)]
    shapes += [(samples, channels, *ones)] * (op.kind != "batch_norm")
    is_possible = op.options.get("training", True) and sides != ones
    while is_possible and is_sole_use(x, [norm, *adds][-1]) and (add := plan.fusible(x, "add")):
        if not (_is_residual_add(x, add, x) and plan.aliasing.can_postpone(add.operands, x, norm)):
            break
        addend, start = sorted(add.operands, key=lambda y: shape_of(y).numel())
        is_alike = (shape_of(start), dtype_of(start)) == (shape_of(x), dtype_of(x))
        if not (is_alike and shape_of(addend) in shapes):
            break
        adds.append(x)
        addends.append(addend)
        x = start
    return adds[::-1], [x, *addends]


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
    arguments, engines = tuple(op.options.values()), (partial(_lower, _size_dim(op)),)
    norm = Producer(name, (x,), None, arguments, engines, writes_any_type=True)
    return replace(norm, layout_rule=rule, keeps_own_layout=keeps_own_layout)


def _size_dim(op: Op) -> int | None:
    """The norm's op needs this size of x too, which the model's call does not give."""
    return {"instance_norm": 1, "rms_norm_of_rows": -1}.get(op.kind)


@cache
def group_norm_rule(device: torch.device) -> Rule:
    """Whether PyTorch's keeps channels_last depends on the device and on the release."""
    x = torch.zeros(1, 2, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    return contiguous if F.group_norm(x, 1).is_contiguous() else dense_like


def _options_of(fusion: Fusion) -> dict[str, Any]:
    options: dict[str, Any] = {"out_dtype": fusion.dtype}
    if fusion.epilogue:
        term, _, last = fusion.epilogue
        options |= {"activation": briefly(term.activation), "sum_activation": briefly(last)}
    return options


def _arguments_of(map_count: int, size_dim: int | None, operands: Sequence[Any]) -> Sequence[Any]:
    arguments = operands[map_count:]
    return (operands[0].shape[size_dim], *arguments) if size_dim else arguments


def _lower(size_dim: int | None, fusion: Fusion, lowering: Lowering) -> Call:
    norm = partial(getattr(_norms, fusion.producer.name), **_options_of(fusion))
    map_count, has_residual = len(fusion.maps()), fusion.epilogue and fusion.epilogue.residual

    def compute(operands: Sequence[Any], out: None) -> Any:
        maps, arguments = operands[:map_count], _arguments_of(map_count, size_dim, operands)
        if has_residual:
            return norm(maps[0], *arguments, residual=maps[1])
        return norm(*maps, *arguments)

    return call_of_site(fusion, lowering, compute)


def _lower_wired(plan: Plan, size_dim: int | None, fusion: Fusion, _: Lowering) -> Call:
    *others, last = fusion.nodes
    split = [] if floats(last) else pieces_of(last)
    writers = [plan.fusions[x] for x in split] or [fusion]
    parts = [x.destination if isinstance(x.destination, BufferPart) else None for x in writers]
    widths: list[int | None] = [shape_of(x)[1] for x in split] or [None]
    pieces = [Piece(width, part and part.place) for width, part in zip(widths, parts, strict=True)]
    arguments_of = partial(_arguments_of, len(fusion.maps()), size_dim)
    norm = replace(fusion, nodes=tuple(others)) if split else fusion
    site = WiredNorm(norm, _options_of(fusion), arguments_of, pieces)
    arguments = *fusion.maps(), *fusion.producer.arguments, *(x.buffer for x in parts if x)
    name = fusion.producer.name + " into a cat" * any(parts)
    return Call(name, site, arguments, fusion.nodes, gives_list=not split)
