"""Convolutions and linear layers go to this package's kernels where those are faster, together
with the chain behind them and with some calls before them."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._activations import Activation
from ..graph.derivation import Fold
from ..graph.layers import Layer, layer_of
from ..graph.layouts import dense, same_order
from ..graph.nodes import first_after_inputs, is_sole_use, sole_user, value_of
from ..graph.notes import dtype_of, floats, is_steady, layout_of, notes, shape_of
from ..graph.op_table import averages_whole_maps, op_of, read
from ..graph.vectors import as_vector
from . import cudnn
from .algebra import Term
from .fusion import Call, Deferred, Epilogue, Fusion, Lowering, Producer
from .layer_site import LayerCall, Means, Operands, PartialSums, layout_rule, pad_in_reader
from .plan import Plan
from .pooling import MeansForm
from .site import call_of_site
from .sum_sites import STRIDED, producer_of

NAME = "convolution"


class _Settings(NamedTuple):
    layer: Layer
    culprits: tuple[fx.Node, ...]  # whose rewriting may rest on the limits of the terms
    input_term: Term | None  # that the prologue works out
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
    rule = layout_rule(layer, layout_of(op.options["weight"]), bool(op.layout_rule))
    if not notes(node).has_free_layout and rule(layout_of(op.operands[0])) != layout_of(node):
        return
    reader = plan.fusion_with(user) if (user := sole_user(node)) else None
    chain, epilogue, rest = _chain_behind(plan, node, reader)
    before = _sum_before(plan, node, layer, chain[-1])
    deferred = _means_before(plan, node, layer, chain[-1]) or _padding_before(plan, node, chain[-1])
    is_squeeze = deferred is not None and deferred.function is Means
    takes_a_pass = len(chain) > 1 and not cudnn.could_finish(epilogue)
    saved = layer.filters * takes_a_pass + layer.channels * bool(before or deferred)
    if not (is_squeeze or (layer.writes_vectors() and layer.is_faster(plan.target, saved))):
        return

    earlier = before.nodes if before else (deferred.node,) if deferred else ()
    input_term = before and before.producer.total and before.producer.total.terms[0]
    culprits = (*earlier, *(reader.nodes if reader else ()))
    engine = partial(_lower, _Settings(layer, culprits, input_term, weights_are_settled))
    maps = before.producer.maps if before else op.operands
    producer = Producer(NAME, maps, None, (), (engine,), writes_any_type=True, **STRIDED)
    for taken in earlier[-1:]:
        plan.fusions.pop(taken, None)
    if rest:
        plan.keep(rest)
    if deferred and is_squeeze:
        deferred = _with_partial_sums(plan, deferred)
    nodes, producer = plan.in_order((*earlier, *chain)), replace(producer, layout_rule=rule)
    plan.keep(Fusion(nodes, producer, deferred, epilogue, dtype=layer.dtype))


def _chain_behind(
    plan: Plan, node: fx.Node, reader: Fusion | None
) -> tuple[list[fx.Node], Epilogue, Fusion | None]:
    """The layer with the calls that can be its epilogue, and what is then left of their sum."""
    alone, total = ([node], Epilogue(Term(node)), None), reader and reader.producer.total
    if not (reader and total and reader.dtype == dtype_of(node)):
        return alone
    epilogue = None if reader.prologue else Epilogue.of(total, node)
    if epilogue and _can_finish(plan, epilogue, reader.nodes[-1]):
        return [node, *reader.nodes], epilogue, None

    # The layer can still take its own term, such as the first norm of `bn(conv(x)) + bn(conv(y))`.
    chain = [node]
    while (user := sole_user(chain[-1])) in reader.nodes[:-1] and dtype_of(user) == dtype_of(node):
        if not all(x is chain[-1] or is_steady(x) for x in user.all_input_nodes):
            break
        chain.append(user)
    term, *others = [term for term in total.terms if term.x is node] or [None]
    if others or term is None or len(chain) == 1 or len(total.terms) == 1:
        return alone
    is_linear = replace(term, activation=None).is_affine_in_weights()
    if not (is_linear and _can_finish(plan, Epilogue(term), chain[-1])):
        return alone
    nodes = tuple(x for x in reader.nodes if x not in chain)
    terms = tuple(Term(chain[-1]) if x is term else x for x in total.terms)
    producer = producer_of(replace(total, terms=terms, nodes=nodes))
    return chain, Epilogue(term), replace(reader, nodes=nodes, producer=producer, is_faster=True)


def _can_finish(plan: Plan, epilogue: Epilogue, last: fx.Node) -> bool:
    node: Any = epilogue.term.x
    op, shape, residual = op_of(node), shape_of(node), epilogue.residual
    axis = -1 if op.kind == "linear" and not op.layout_rule else -3
    activations = epilogue.term.activation, epilogue.sum_activation
    addend: Any = residual and residual.x
    return (
        shape_of(last) == shape
        and _lies_along(epilogue.term, axis, shape[axis])
        and all(x is None or x.name != "power" for x in activations)
        and plan.aliasing.can_postpone(node.all_input_nodes, node, last)
        and (
            residual is None
            or (
                residual == Term(addend)
                and (shape_of(addend), dtype_of(addend)) == (shape, dtype_of(node))
                and layout_of(addend)[1][axis] == 1
                and not is_steady(addend)
            )
        )
    )


def _lies_along(term: Term, axis: int, length: int) -> bool:
    return all((x.axis, x.length) in ((axis, length), (None, 1)) for x in term.vectors())


def _sum_before(plan: Plan, node: fx.Node, layer: Layer, last: fx.Node) -> Fusion | None:
    """A squeeze-and-excite block's gate, or a batch norm with its ReLU, as in DenseNet."""
    (x,) = op_of(node).operands
    fusion = plan.fusions.get(x)
    total = fusion and not fusion.prologue and fusion.producer.total
    term: Any = total and total.lone_term()
    if not (fusion and term and layer.geometry and layer.is_pointwise() and layer.reads_vectors()):
        return None
    maps = fusion.maps()
    if isinstance(term.scale, fx.Node):
        is_known = term == Term(term.x, term.scale) and len(maps) == 2
        is_known = is_known and shape_of(term.scale) == (*shape_of(x)[:2], 1, 1)
    else:
        is_known = replace(term, activation=None).is_affine_in_weights() and len(maps) == 1
        is_known &= term.activation == Activation("relu") and _lies_along(term, -3, layer.channels)
    fits = (
        is_known
        and is_sole_use(x, node)
        and shape_of(term.x) == shape_of(x)
        and layout_of(term.x)[1][1] == 1
        and all(dtype_of(y) == layer.dtype for y in (x, *maps))
        and plan.aliasing.can_postpone(maps, x, last)
    )
    return fusion if fits else None


def _means_before(plan: Plan, node: fx.Node, layer: Layer, last: fx.Node) -> Deferred | None:
    """Those of a depthwise convolution's result, in a squeeze-and-excite block."""
    (x,) = op_of(node).operands
    pooling = plan.fusions.get(x) if averages_whole_maps(x) and is_sole_use(x, node) else None
    source: Any = pooling and pooling.producer.maps[0]
    maker: Any = plan.fusions.get(source)
    if not (pooling and maker and maker.producer.name == NAME and not maker.producer.arguments):
        return None
    made_by = layer_of(maker.epilogue.term.x, plan.target)
    fits = (
        made_by is not None
        and (made_by.is_depthwise(), made_by.dtype) == (True, layer.dtype)
        and (layer.is_pointwise(), layer.channels) == (True, made_by.filters)
        and plan.aliasing.can_postpone([source], source, last)
    )
    return Deferred(x, Means, (source, *MeansForm.of(x))) if fits else None


def _with_partial_sums(plan: Plan, means: Deferred) -> Deferred:
    source, *others = means.arguments
    with plan.graph.inserting_before(first_after_inputs(plan.graph)):
        sums = plan.graph.call_function(PartialSums)
    maker = plan.fusions[source]
    plan.keep(replace(maker, producer=replace(maker.producer, arguments=(sums,))))
    return means._replace(arguments=(source, sums, *others))


def _padding_before(plan: Plan, node: fx.Node, last: fx.Node) -> Deferred | None:
    """TensorFlow's "same" padding may have a pixel more on one side."""
    (x,) = op_of(node).operands
    pad = read(x, "zero_pad") if read(node, "conv") and is_sole_use(x, node) else None
    if pad is None or not floats(pad.operands[0]) or len(value_of(pad.options["pad"])) != 4:
        return None
    can_wait = plan.aliasing.can_postpone(pad.operands, x, last) and not is_steady(x)
    return Deferred(x, pad_in_reader, (*pad.operands, pad.options["pad"])) if can_wait else None


def _lower(settings: _Settings, fusion: Fusion, lowering: Lowering) -> Call:
    layer, input_term, derivation = settings.layer, settings.input_term, lowering.derivation
    epilogue: Any = fusion.epilogue
    op, term, maps = op_of(epilogue.term.x), epilogue.term, fusion.maps()
    weight = op.options["weight"]
    is_turned = not same_order(layout_of(weight), dense(shape_of(weight), bool(layer.geometry))[1])
    if is_turned or dtype_of(weight) != layer.dtype:
        (weight,) = derivation.add([], layer.dtype, fold=Fold(weight, as_vector(1.0), None, is_turned))

    def derive(factors: dict[str, Any], length: int, own: Term) -> dict[str, fx.Node]:
        vectors = [replace(as_vector(x), shape=(length,)) for x in factors.values()]
        nodes = vectors and derivation.add(vectors, torch.float32, own.limits, settings.culprits)
        return dict(zip(factors, nodes, strict=True))  # type: ignore[arg-type]

    given = {name: x for name in ("scale", "bias") if (x := getattr(term, name)) is not None}
    arguments = {"weight": weight} | derive(given, layer.filters, term)
    if input_term and not isinstance(input_term.scale, fx.Node):
        scale, bias = input_term.scale, input_term.bias
        given = {"x_scale": 1.0 if scale is None else scale, "x_bias": 0.0 if bias is None else bias}
        arguments |= derive(given, layer.channels, input_term)
    arguments |= {"sums": sums for sums in fusion.producer.arguments}
    places = {name: i for i, name in enumerate(arguments, len(maps))}
    places |= {"gate": 1} if len(fusion.producer.maps) > 1 else {}
    places |= {"residual": len(maps) - 1} if epilogue.residual else {}
    rule: Any = fusion.producer.layout_rule
    permutes, is_settled = bool(op.layout_rule), settings.weights_are_settled
    compute = LayerCall(layer, epilogue, Operands(**places), rule, permutes, is_settled)
    producer = replace(fusion.producer, arguments=tuple(arguments.values()))
    return call_of_site(replace(fusion, producer=producer), lowering, compute)
