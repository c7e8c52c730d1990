"""A fusion whose result is padded next writes into the middle of the padded tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._activations import Activation
from ..graph.layouts import dense, in_layout, is_like_channels_last
from ..graph.nodes import first_after_inputs, value_of
from ..graph.notes import device_of, dtype_of, floats, layout_of, shape_of
from ..graph.op_table import is_number, read
from ..graph.readers import tensor_users
from .fusion import BufferPart, Call, Compute, Fusion, Lowering, Memory, Producer
from .plan import Plan

# Up to here one launch for the whole tensor is faster than one for each border.
_MOST_FILLED_AT_ONCE = 2**21


def assign_padded_buffers(plan: Plan) -> None:
    for node in [] if plan.target.records_gradients else list(plan.graph.nodes):
        op = read(node, "zero_pad", "pad")
        x: Any = op and op.operands[0]
        fusion = plan.fusions.get(x) if floats(node) and not plan.fusion_with(node) else None
        if op is None or fusion is None or tensor_users(x) != [node] or len(shape_of(x)) != 4:
            continue
        widths, value = tuple(value_of(op.options["pad"])), op.options.get("value", 0)
        is_known = len(widths) == 4 and all(type(y) is int and y >= 0 for y in widths)
        # cuDNN's epilogue saves as much, and cannot write with gaps.
        has_relu = fusion.epilogue and fusion.epilogue.sum_activation == Activation("relu")
        can_write = fusion.producer.writes_strided and fusion.destination is Memory.FRESH
        if not (
            is_known and is_number(value) and can_write and fusion.natural_type() == dtype_of(x)
        ):
            continue
        if has_relu and plan.target.is_on_gpu(x) and is_like_channels_last(layout_of(x)):
            continue
        with plan.graph.inserting_before(first_after_inputs(plan.graph)):
            settings = widths, value, dtype_of(x), device_of(x)
            buffer = plan.graph.call_function(PaddedBuffer, settings)
        plan.keep(replace(fusion, destination=BufferPart(buffer, 0, "padding"), is_faster=True))
        arguments = buffer, x, op.options["pad"]
        producer = Producer("a padded buffer", (), arguments=arguments, engines=(_finish,))
        plan.keep(Fusion((node,), producer, dtype=dtype_of(node)))


def _finish(fusion: Fusion, _: Lowering) -> Call:
    return Call(fusion.producer.name, PaddedBuffer.finish, fusion.producer.arguments, fusion.nodes)


class PaddedBuffer:
    """Each call has its own. The widths are the example's, since the model may work them out from
    the size of the very map that they pad."""

    def __init__(self, widths: tuple[int, ...], value: float, *kind: Any) -> None:
        self._widths, self._value, (self._dtype, self._device) = widths, value, kind
        self._whole: Tensor | None = None
        self._layout: Any = None

    def fill(self, _: int, layout: Any, compute: Compute, operands: Sequence[Any]) -> Any:
        if layout is None:
            return compute(operands, None)
        (left, right, top, bottom), (batch, channels, height, width) = self._widths, layout[0]
        sizes = batch, channels, top + height + bottom, left + width + right
        padded = dense(sizes, is_like_channels_last(layout))
        whole = torch.empty_strided(*padded, dtype=self._dtype, device=self._device)
        self._whole, self._layout = whole, layout
        rows, columns = slice(top, top + height), slice(left, left + width)
        borders = [whole] if any(self._widths) else []
        if whole.numel() > _MOST_FILLED_AT_ONCE:
            borders = [whole[:, :, :top], whole[:, :, rows.stop :]]
            borders += [whole[..., :left], whole[..., columns.stop :]]
        for border in borders:
            border.fill_(self._value)
        return compute(operands, whole[:, :, rows, columns])

    def finish(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        whole, self._whole = self._whole, None
        if whole is not None and tuple(widths) == self._widths:
            return whole
        return F.pad(in_layout(x, self._layout), list(widths), value=self._value)
