"""Convolutions and linear layers go to this package's kernels where those are faster, together
with the chain behind them and with some calls before them."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from ..graph.derivation import Fold
from ..graph.layers import Layer, layer_of
from ..graph.layouts import dense, same_order
from ..graph.nodes import sole_user
from ..graph.notes import dtype_of, floats, is_steady, layout_of, notes, shape_of
from ..graph.op_table import op_of, read
from ..graph.vectors import as_vector
from . import cudnn
from .algebra import Term
from .fusion import Call, Epilogue, Fusion, Lowering, Producer
from .layer_prologues import means_before, padding_before, sum_before, with_partial_sums
from .layer_site import NAME, LayerCall, layout_rule
from .plan import Plan
from .site import call_of_site
from .sum_sites import STRIDED, producer_of


class _Chain(NamedTuple):
    """A layer with the calls that can be its epilogue."""

    nodes: tuple[fx.Node, ...]
    epilogue: Epilogue
    saves_a_pass: bool = False  # that PyTorch's layer would need
    rest: Fusion | None = None  # what is then left of the sum that those calls were part of


class _Settings(NamedTuple):
    layer: Layer
    culprits: tuple[fx.Node, ...]  # whose rewriting may rest on the limits of the terms
    before: Fusion | None  # the sum that has become the prologue
    weights_are_settled: bool


def fuse_layers(plan: Plan) -> None:
    # A kernel may read its weights early unless it runs right behind the one that derives them.
    behind_a_layer: set[fx.Node] = set()
    for node in list(plan.graph.nodes):
        inputs = filter(floats, node.all_input_nodes)
        if any(x in behind_a_layer or read(x, "conv", "linear") for x in inputs):
            behind_a_layer.add(node)
        layer = layer_of(node, plan.target)
        if layer and op_of(node).options["bias"] is None and not notes(node).stays:
            _fuse(plan, node, layer, node in behind_a_layer)


def _fuse(plan: Plan, node: fx.Node, layer: Layer, weights_are_settled: bool) -> None:
    op = op_of(node)
    (x,), rule = op.operands, layout_rule(layer, op)
    has_rows = not layer.geometry or layout_of(x)[1][1] == 1 or plan.may_have_rows_of_channels(x)
    has_known_layout = notes(node).has_free_layout or rule(layout_of(x)) == layout_of(node)
    if not (has_known_layout and (has_rows or layer.reads_an_image())):
        return
    reader = plan.fusion_with(user) if (user := sole_user(node)) else None
    chain = _chain_behind(plan, node, reader)
    last = chain.nodes[-1]
    before, means = sum_before(plan, node, layer, last), means_before(plan, node, layer, last)
    deferred = with_partial_sums(plan, means) if means else padding_before(plan, node, last)
    earlier = before.nodes if before else (x,) if deferred else ()
    saved = layer.filters * chain.saves_a_pass + layer.channels * bool(earlier)
    if not (means or (layer.writes_vectors() and layer.is_faster(plan.target, saved))):
        return

    if earlier:
        plan.fusions.pop(x, None)
    if chain.rest:
        plan.keep(chain.rest)
    culprits = (*earlier, *(reader.nodes if reader else ()))
    engine = partial(_lower, _Settings(layer, culprits, before, weights_are_settled))
    maps = before.producer.maps if before else (x,)
    producer = Producer(
        NAME, maps, engines=(engine,), writes_any_type=True, layout_rule=rule, **STRIDED
    )
    nodes = plan.in_order((*earlier, *chain.nodes))
    plan.keep(Fusion(nodes, producer, deferred, chain.epilogue, dtype=layer.dtype))


def _chain_behind(plan: Plan, node: fx.Node, reader: Fusion | None) -> _Chain:
    alone, total = _Chain((node,), Epilogue(Term(node))), reader.producer.total if reader else None
    if not (reader and total and reader.dtype == dtype_of(node)):
        return alone
    whole = None if reader.prologue else Epilogue.of(total, node)
    saves_a_pass = not (whole and cudnn.could_finish(whole))
    if whole and _can_finish(plan, whole, reader.nodes[-1]):
        return _Chain((node, *reader.nodes), whole, saves_a_pass)

    # The layer can still take its own term, such as the first norm of `bn(conv(x)) + bn(conv(y))`.
    if any(dtype_of(x) != dtype_of(node) for x in reader.nodes):
        return alone  # The model may have more digits for that term than the layer could store.
    nodes = [node]
    while (user := sole_user(nodes[-1])) in reader.nodes[:-1]:
        if not all(x is nodes[-1] or is_steady(x) for x in user.all_input_nodes):
            break
        nodes.append(user)
    own = [term for term in total.terms if term.x is node]
    if len(own) != 1 or len(nodes) == 1 or len(total.terms) == 1:
        return alone
    is_affine = replace(own[0], activation=None).is_affine_in_weights()
    if not (is_affine and _can_finish(plan, Epilogue(own[0]), nodes[-1])):
        return alone
    left = tuple(x for x in reader.nodes if x not in nodes)
    terms = tuple(Term(nodes[-1]) if x is own[0] else x for x in total.terms)
    producer = producer_of(replace(total, terms=terms, nodes=left))
    rest = replace(reader, nodes=left, producer=producer, is_faster=True)
    return _Chain(tuple(nodes), Epilogue(own[0]), False, rest)


def _can_finish(plan: Plan, epilogue: Epilogue, last: fx.Node) -> bool:
    node: Any = epilogue.term.x
    op, shape, residual = op_of(node), shape_of(node), epilogue.residual
    axis = -1 if op.kind == "linear" and not op.layout_rule else -3
    activations = epilogue.term.activation, epilogue.sum_activation
    addend: Any = residual and residual.x
    is_plain = residual is None or (
        residual == Term(addend)
        and (shape_of(addend), dtype_of(addend)) == (shape, dtype_of(node))
        and layout_of(addend)[1][axis] == 1
        and not is_steady(addend)
    )
    return (
        is_plain
        and shape_of(last) == shape
        and epilogue.term.lies_along(axis, shape[axis])
        and all(x is None or x.name != "power" for x in activations)
        and plan.aliasing.can_postpone(node.all_input_nodes, node, last)
    )


def _lower(settings: _Settings, fusion: Fusion, lowering: Lowering) -> Call:
    layer, derivation = settings.layer, lowering.derivation
    epilogue: Any = fusion.epilogue
    op, term, maps = op_of(epilogue.term.x), epilogue.term, fusion.maps()
    arguments = {"weight": _weight_for(op.options["weight"], layer, lowering)}

    def derive(own: Term, length: int, **factors: Any) -> None:
        vectors = {name: as_vector(x) for name, x in factors.items() if x is not None}
        rows = [replace(x, shape=(length,)) for x in vectors.values()]
        if rows:
            nodes = derivation.add(rows, torch.float32, own.limits, settings.culprits)
            arguments.update(zip(vectors, nodes, strict=True))

    derive(term, layer.filters, scale=term.scale, bias=term.bias)
    places = {"residual": len(maps) - 1} if epilogue.residual else {}
    if total := settings.before and settings.before.producer.total:
        if isinstance((first := total.terms[0]).scale, fx.Node):
            places["gate"] = 1
        else:
            scale = 1.0 if first.scale is None else first.scale
            derive(first, layer.channels, x_scale=scale, x_bias=first.bias or 0.0)
    arguments.update(zip(["sums"], fusion.producer.arguments, strict=False))
    places |= {name: i for i, name in enumerate(arguments, len(maps))}
    compute = LayerCall(layer, op, epilogue, places, settings.weights_are_settled)
    producer = replace(fusion.producer, arguments=tuple(arguments.values()))
    return call_of_site(replace(fusion, producer=producer), lowering, compute)


def _weight_for(weight: fx.Node, layer: Layer, lowering: Lowering) -> fx.Node:
    """The kernels read it in the type of their result, and with its channels last."""
    is_turned = not same_order(layout_of(weight), dense(shape_of(weight), bool(layer.geometry))[1])
    if not is_turned and dtype_of(weight) == layer.dtype:
        return weight
    fold = Fold(weight, as_vector(1.0), None, is_turned)
    return lowering.derivation.add([], layer.dtype, fold=fold)[0]
