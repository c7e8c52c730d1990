"""A convolution that `layers.py` has left to PyTorch takes the sum that reads it as its epilogue.
It runs on the first engine that accepts it, with that epilogue and its destination."""

from dataclasses import replace

from torch import fx

from ..graph.layouts import has_bias_in_kernel
from ..graph.nodes import set_argument, sole_user
from ..graph.notes import floats, layout_of, notes, shape_of
from ..graph.op_table import op_of, read
from . import cudnn
from .fusion import BufferPart, Call, Epilogue, Fusion, Lowering, Producer
from .plan import Plan
from .sum_sites import STRIDED, lower_epilogue


def attach_convolutions(plan: Plan) -> None:
    """Only the last engine has a backward pass, and that one is the plain sum."""
    for fusion in [] if plan.target.records_gradients else list(plan.fusions.values()):
        total = None if fusion.prologue else fusion.producer.total
        convolutions = [x for x in fusion.maps() if total and _can_join(plan, x, fusion)]
        # Of two, the engines gain more on the one whose groups are wider.
        conv = max(convolutions, key=lambda x: _weight_shape(x)[1], default=None)
        if total and conv and (epilogue := Epilogue.of(total, conv)):
            may_fold = plan.sensitivity.may_rewrite(fusion.nodes[-1])
            engines = (*[cudnn.lower] * may_fold, _with_its_own_bias, lower_epilogue)
            # Its map is its own result, with which the epilogue starts.
            producer = Producer("PyTorch's convolution", (conv,), engines=engines, **STRIDED)
            nodes = plan.in_order((conv, *fusion.nodes))
            plan.keep(replace(fusion, nodes=nodes, producer=producer, epilogue=epilogue))


def _weight_shape(conv: fx.Node) -> tuple[int, ...]:
    return shape_of(op_of(conv).options["weight"])


def _can_join(plan: Plan, node: fx.Node, fusion: Fusion) -> bool:
    op, last = read(node, "conv"), fusion.nodes[-1]
    return (
        op is not None
        and plan.fusion_with(node) is None
        and all(map(floats, (*op.operands, op.options["weight"])))
        and sole_user(node) in fusion.nodes
        and shape_of(node) == shape_of(last)
        and plan.aliasing.can_postpone(node.all_input_nodes, node, last)
    )


def _with_its_own_bias(fusion: Fusion, lowering: Lowering) -> Call | None:
    """Where PyTorch adds a lone bias for free, or to a map of one pixel."""
    conv, add, *others = fusion.nodes
    if others or not notes(add).is_layer_bias or isinstance(fusion.destination, BufferPart):
        return None
    is_one_pixel = shape_of(conv)[2 - len(_weight_shape(conv)) :].numel() == 1
    is_free = is_one_pixel or has_bias_in_kernel(_weight_shape(conv), layout_of(conv))
    if lowering.target.is_on_gpu(conv) and not is_free:
        return None
    set_argument(conv, 2, "bias", op_of(add).operands[1].args[0])  # The add has a view of it.
    return Call("", None, (), fusion.nodes)
