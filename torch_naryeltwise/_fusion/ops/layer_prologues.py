"""Finds the calls before a layer that its kernel can do as it reads its input.

`last` is the call at which the layer will run."""

from dataclasses import replace
from typing import Any

from torch import fx

from ..._activations import Activation
from ..graph.layers import Layer, layer_of
from ..graph.nodes import first_after_inputs, is_sole_use, sole_user, value_of
from ..graph.notes import dtype_of, floats, is_steady, layout_of, shape_of
from ..graph.op_table import averages_whole_maps, op_of, read
from . import cudnn
from .algebra import Term
from .fusion import Deferred, Epilogue, Fusion
from .layer_site import NAME, Means, PartialSums, pad_in_reader
from .plan import Plan
from .pooling import MeansForm


def sum_before(plan: Plan, node: fx.Node, layer: Layer, last: fx.Node) -> Fusion | None:
    """A squeeze-and-excite block's gate, or a batch norm with its ReLU, as in DenseNet."""
    (x,) = op_of(node).operands
    fusion = plan.fusions.get(x)
    total = fusion.producer.total if fusion and not fusion.prologue else None
    term: Any = total and total.lone_term()
    can_read = layer.geometry and layer.is_pointwise() and layer.reads_vectors()
    if not (fusion and total and term and can_read and is_sole_use(x, node)):
        return None
    maps = fusion.maps()
    if isinstance(term.scale, fx.Node):
        is_known = term == Term(term.x, term.scale) and len(maps) == 2
        is_known &= shape_of(term.scale) == (*shape_of(x)[:2], 1, 1)
    else:
        is_known = replace(term, activation=None).is_affine_in_weights() and len(maps) == 1
        is_known &= term.activation == Activation("relu") and term.lies_along(-3, layer.channels)
        # Behind another convolution, it would cost nothing at all.
        epilogue = Epilogue.of(total, term.x) if is_known and sole_user(term.x) else None
        is_known &= not (epilogue and cudnn.could_finish(epilogue))
    fits = (
        is_known
        and (shape_of(term.x), layout_of(term.x)[1][1:2]) == (shape_of(x), (1,))
        and all(dtype_of(y) == layer.dtype for y in (x, *maps))
        and plan.aliasing.can_postpone(maps, x, last)
    )
    return fusion if fits else None


def means_before(plan: Plan, node: fx.Node, layer: Layer, last: fx.Node) -> Deferred | None:
    """Those of a depthwise convolution's result, in a squeeze-and-excite block."""
    (x,) = op_of(node).operands
    pooling = plan.fusions.get(x) if averages_whole_maps(x) and is_sole_use(x, node) else None
    source: Any = pooling and pooling.producer.maps[0]
    maker: Any = plan.fusions.get(source)
    if not (maker and maker.producer.name == NAME and not maker.producer.arguments):
        return None
    made_by = layer_of(maker.epilogue.term.x, plan.target)
    fits = (
        made_by is not None
        and (made_by.is_depthwise(), made_by.dtype) == (True, layer.dtype)
        and (layer.is_pointwise(), layer.channels) == (True, made_by.filters)
        and plan.aliasing.can_postpone([source], source, last)
    )
    return Deferred(x, Means, (source, *MeansForm.of(x))) if fits else None


def with_partial_sums(plan: Plan, means: Deferred) -> Deferred:
    """Has the depthwise convolution leave them."""
    source, *others = means.arguments
    with plan.graph.inserting_before(first_after_inputs(plan.graph)):
        sums = plan.graph.call_function(PartialSums)
    maker = plan.fusions[source]
    plan.keep(replace(maker, producer=replace(maker.producer, arguments=(sums,))))
    return means._replace(arguments=(source, sums, *others))


def padding_before(plan: Plan, node: fx.Node, last: fx.Node) -> Deferred | None:
    """TensorFlow's "same" padding may have a pixel more on one side."""
    (x,) = op_of(node).operands
    pad = read(x, "zero_pad") if read(node, "conv") and is_sole_use(x, node) else None
    if pad is None or not floats(pad.operands[0]) or len(value_of(pad.options["pad"])) != 4:
        return None
    can_wait = plan.aliasing.can_postpone(pad.operands, x, last) and not is_steady(x)
    return Deferred(x, pad_in_reader, (*pad.operands, pad.options["pad"])) if can_wait else None
