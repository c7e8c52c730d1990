"""A convolution in channels_last gets its NCHW weight in that layout from the call's derivation.

PyTorch would copy each such weight by a launch of its own.
"""

from torch import fx

from ..graph.derivation import Fold
from ..graph.layouts import is_contiguous, is_like_channels_last
from ..graph.nodes import set_argument
from ..graph.notes import device_of, dtype_of, floats, is_steady, layout_of, notes, shape_of
from ..graph.op_table import op_of, read
from ..graph.vectors import as_vector
from .fusion import Lowering

# All copies last for the whole call, so a large model leaves the rest of them to PyTorch.
_MOST_BYTES = 2**29
_MOST_TAPS = 2**15


def must_turn(conv: fx.Node) -> bool:
    """Only where no reader can tell, since such a weight gives channels_last for any input."""
    weight = op_of(conv).options["weight"]
    shape = shape_of(weight)
    is_nchw = len(shape) == 4 and is_contiguous(layout_of(weight))
    is_turned = notes(conv).has_free_layout and is_like_channels_last(layout_of(conv))
    return is_nchw and is_turned and shape[1] > 1 and 1 < shape[2:].numel() < _MOST_TAPS


def turn_weights(graph: fx.Graph, lowering: Lowering) -> None:
    turned: dict[tuple[fx.Node, object], fx.Node] = {}
    room = _MOST_BYTES
    for conv in graph.nodes:
        op = read(conv, "conv")
        weight = op.options["weight"] if op else None
        if not (floats(conv) and floats(weight) and is_steady(weight) and must_turn(conv)):
            continue
        assert weight is not None
        key = weight, dtype = weight, dtype_of(conv)
        is_ours = lowering.target.is_on_gpu(conv) and device_of(conv) == lowering.target.device
        fits = weight.op == "placeholder" and dtype.itemsize < 8
        if key not in turned and is_ours and fits and room > 0:
            room -= shape_of(weight).numel() * dtype.itemsize
            fold = Fold(weight, as_vector(1.0), None, is_turned=True)
            (turned[key],) = lowering.derivation.add([], dtype, fold=fold)
        if key in turned:
            set_argument(conv, 1, "weight", turned[key])
