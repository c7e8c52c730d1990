"""What would make a fused model faster still, judged by the work in its graphs."""

from collections import Counter

from torch import fx

from ..graph.aliasing import launches
from ..graph.layouts import is_like_channels_last
from ..graph.notes import dtype_of, floats, layout_of, shape_of
from ..graph.op_table import name_of


def work_in(graph: fx.Graph) -> Counter[str]:
    work: Counter[str] = Counter()
    for node in filter(floats, filter(launches, graph.nodes)):
        size = shape_of(node).numel() * dtype_of(node).itemsize
        if (
            name_of(node) in ("conv2d", "packed_conv2d", "cudnn_epilogue", "convolution")
            and len(shape_of(node)) == 4
        ):
            work["channels_last" if is_like_channels_last(layout_of(node)) else "NCHW"] += size
    return work


def advice_for(work: Counter[str]) -> list[str]:
    advice = []
    if work["NCHW"] > work["channels_last"]:
        advice.append(
            "Its convolutions run in NCHW. They are usually faster after "
            ".to(memory_format=torch.channels_last) on the model and its input."
        )
    return advice
