"""An engine: cuDNN adds a bias and a residual, and applies ReLU, as it writes a convolution.

That is faster in channels_last with channels in whole vectors. On an H200, depthwise convolutions
took up to 15 times as long that way, NCHW up to 2.7 times, and 18 or 36 channels up to 1.6 times.
It has no scale, so a batch norm is folded into a copy of the weights at the start of each call.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..._activations import Activation
from ..._extension import native
from ..graph.derivation import Fold
from ..graph.layers import geometry_of, is_stored_weight
from ..graph.layouts import is_like_channels_last
from ..graph.nodes import set_argument, sole_user
from ..graph.notes import device_of, dtype_of, layout_of, notes, shape_of
from ..graph.op_table import op_of, read
from ..graph.vectors import Vector, as_vector, vector_of
from .algebra import Term
from .cudnn_site import CudnnSite, notices_new_engines
from .fusion import BufferPart, Call, Epilogue, Fusion, Lowering
from .sum_sites import lower_epilogue
from .turned_weights import must_turn

_VECTOR, _NARROWEST_GROUP, _IMAGE_CHANNELS = 8, 4, 3
_FLOAT16_STEP, _FLOAT16_SMALLEST, _FLOAT16_LARGE = 2**-10, 2**-24, 2**15
_STEPS_OF_THE_CHECKS = 20


def lower(fusion: Fusion, lowering: Lowering) -> Call | None:
    epilogue: Any = fusion.epilogue
    conv, residual = epilogue.term.x, epilogue.residual
    # A residual's own scale and bias must be those of a second convolution, as in a projection.
    terms = [epilogue.term] + [residual] * bool(residual and residual != Term(residual.x))
    if not (
        could_finish(epilogue)
        and {(shape_of(x), dtype_of(x)) for x in fusion.maps()} == {(shape_of(conv), fusion.dtype)}
        and fusion.dtype != torch.double
        and not isinstance(fusion.destination, BufferPart)
        and lowering.target.is_on_gpu(conv)
        and all(_can_fold(term, lowering) for term in terms)
        and _STEPS_OF_THE_CHECKS + sum(x.steps() for x in terms) <= native.MOST_DERIVATION_STEPS
        and notices_new_engines(device_of(conv).type)
    ):
        return None
    weight, bias = _derive(terms, lowering)
    biased = Term(conv, bias=Vector(("load", bias), (*shape_of(bias), 1, 1)))
    plain = Epilogue(biased, residual and Term(residual.x), epilogue.sum_activation)
    rest: Any = lower_epilogue(replace(fusion, epilogue=plain, is_faster=True), lowering)
    arguments = *op_of(conv).operands, weight, *rest.arguments[1:]
    site = CudnnSite(geometry_of(op_of(conv)), rest.function, fusion.dtype)
    return Call("cuDNN's epilogue", site, arguments, fusion.nodes)


def could_finish(epilogue: Epilogue) -> bool:
    conv: Any = epilogue.term.x
    op = read(conv, "conv")
    has_relu = (epilogue.term.activation, epilogue.sum_activation) == (None, Activation("relu"))
    geometry = geometry_of(op) if op and has_relu else None
    if op is None or geometry is None or not is_like_channels_last(layout_of(conv)):
        return False
    (width, group_width, *_), groups = shape_of(op.options["weight"]), geometry.groups
    has_vectors = group_width % (_VECTOR if groups == 1 else _NARROWEST_GROUP) == 0
    reads_image = (group_width, groups) == (_IMAGE_CHANNELS, 1) and not epilogue.residual
    return (has_vectors or reads_image) and width % _VECTOR == 0


def _can_fold(term: Any, lowering: Lowering) -> bool:
    conv, op = term.x, read(term.x, "conv")
    if op is None or "groups" not in op.options or op.options["bias"] is not None:
        return False  # A transposed convolution's options have no groups.
    weight = op.options["weight"]
    return (
        (is_stored_weight(weight) or not _fold_of(term))
        and term.lies_along(-3, shape_of(conv)[1])
        and len(shape_of(weight)) == len(shape_of(conv)) == 4
        and device_of(conv) == lowering.target.device
        and sole_user(conv) is not None
        and conv.name not in lowering.doubted
    )


def _derive(terms: list[Any], lowering: Lowering) -> tuple[fx.Node, fx.Node]:
    """The first convolution's weight, and the sum of the biases. A second one gets its own now."""
    conv, derivation, culprits = terms[0].x, lowering.derivation, [term.x for term in terms]
    weight, dtype, shape = op_of(conv).options["weight"], dtype_of(conv), shape_of(conv)[1:2]
    first, *others = [term.bias for term in terms if term.bias is not None] or [0.0]
    bias = replace(as_vector(sum(others, first)), shape=tuple(shape))
    limits = [limit for term in terms for limit in term.limits]
    if fold := terms[1:] and _fold_of(terms[1]):
        set_argument(terms[1].x, 1, "weight", *derivation.add([], dtype, [], culprits, fold))
    own, fold = bias.source, _fold_of(terms[0])
    if own and not (fold or limits) and (layout_of(own), dtype_of(own)) == ((shape, (1,)), dtype):
        return weight, own
    if dtype == torch.float16 and bias.formula != ("number", 0):
        limits.append((bias, _FLOAT16_LARGE))
    *folded, derived_bias = derivation.add([bias], dtype, limits, culprits, fold)
    return (*folded, weight)[0], derived_bias


def _fold_of(term: Any) -> Fold | None:
    """None if the model's own weight will do. Under autocast it must at least be converted."""
    weight, dtype = op_of(term.x).options["weight"], dtype_of(term.x)
    is_turned = must_turn(term.x)
    if term.scale is None:
        is_ready = dtype_of(weight) == dtype and not is_turned
        return None if is_ready else Fold(weight, as_vector(1.0), None, is_turned)
    faintest = _faintest(term) if dtype == torch.float16 else None
    return Fold(weight, as_vector(term.scale), faintest, is_turned)


def _faintest(term: Any) -> Vector:
    """A channel with a small scale gets subnormal weights, which have few digits.

    That does no harm where the result's own rounding is as large, as in the nearly dead channels of
    trained networks. Only a batch norm's statistics tell how large that result is.
    """
    error = _FLOAT16_SMALLEST / math.sqrt(12)  # of a subnormal weight, as a root mean square
    reader = next(iter(term.x.users))
    norm = read(sole_user(reader) if notes(reader).is_layer_bias else reader, "batch_norm")
    statistics = (norm and norm.options[name] for name in ("running_mean", "running_var"))
    mean, variance = (vector_of(x, with_arithmetic=False) for x in statistics)
    if mean is None or variance is None or term.bias is None:
        return as_vector(error / _FLOAT16_STEP)
    size = abs(as_vector(term.scale)) * (variance + mean * mean).root()
    rounding = (size + abs(as_vector(term.bias))) * _FLOAT16_STEP + _FLOAT16_SMALLEST
    return (size / rounding - 1) * error
