"""Keeps the tracing ONNX exporter from losing a write into a view, such as `out=buffer[:, :8]`.

That exporter follows a write only through slices that come from the same line of code as the write
itself. It silently drops any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_jit: Any = torch._C


@contextmanager
def followed_write(written: Tensor) -> Iterator[None]:
    """The block ends in a `copy_` into `written`."""
    base = written._base
    view = source = _jit._get_value_trace(written)
    slices = []
    while source.node().kind() in ("aten::slice", "aten::select"):
        slices.append(source.node())
        source = source.node().inputsAt(0)
    is_slice = base is not None and source.unique() == _jit._get_value_trace(base).unique()
    yield
    if is_slice:
        copy = _jit._get_value_trace(written).node()
        for node in slices:
            node.copyMetadata(copy)
        # A conversion that does nothing still gives its tensor a new place in the trace.
        copy.replaceInput(0, view)
        _jit._set_value_trace(base, source)
        # The exporter will turn the copy's result into the whole base.
        _jit._set_value_trace(written, copy.inputsAt(1))
    elif base is not None:
        # ONNX lacks this op. That is an error if the model reads the base later, and only then.
        unknown = torch.ops.torch_naryeltwise.eltwise([base])
        _jit._set_value_trace(base, _jit._get_value_trace(unknown))
