"""One call of a fused graph as a CUDA graph, with the copies that hide its fixed addresses."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..graph.codegen import Function
from .device_queue import queue_of
from .memory import distinct_elements, empty_in_same_order, memory_of


class CapturedCall:
    """Takes and gives the leaves that the function does, for the sizes and numbers of `leaves`."""

    def __init__(self, function: Function, leaves: list[Any], device: torch.device) -> None:
        self._queue = queue_of(device)
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
        self._inputs = {i: empty_in_same_order(x) for i, x in tensors.items()}
        self._buffers = [distinct_elements(x) for x in self._inputs.values()]
        self._queue.take_turn(partial(self._capture, function, leaves), self._buffers)

    def _capture(self, function: Function, leaves: list[Any]) -> None:
        call = partial(function, *(self._inputs.get(i, x) for i, x in enumerate(leaves)))
        self._copy_in(leaves)
        versions = {i: x._version for i, x in self._inputs.items()}
        # cuDNN and cuBLAS set themselves up on each thread, which a capture would not allow.
        rehearsed = call()
        self._graph, results = self._queue.capture(call, self)
        self._written = [i for i, x in self._inputs.items() if x._version != versions[i]]
        self._results = [(x, memory_of(x) if isinstance(x, Tensor) else None) for x in results]
        self._input_in = {memory_of(x): i for i, x in self._inputs.items()}

        views: dict[int, list[Tensor]] = {memory_of(x): [x] for x in self._inputs.values()}
        for x, memory in self._results:
            if memory is not None:
                views.setdefault(memory, []).append(x)
        pairs = ((x, xs[0]) for xs in views.values() for x in xs)
        if any(x.is_conj() or x.is_neg() or x.dtype != first.dtype for x, first in pairs):
            raise ValueError("a result is a conjugated view, or a view with another type")
        for i, x in self._inputs.items():
            if x.stride() != leaves[i].stride() and any(y is not x for y in views[memory_of(x)]):
                raise ValueError("a result is a view of an input that has wide gaps")
        # A result that lies in the same memory after both runs is a weight, or a view of one.
        lasting = {*self._input_in, *(memory_of(x) for x in rehearsed if isinstance(x, Tensor))}
        self._overwritten = {key: _whole(xs) for key, xs in views.items() if key not in lasting}

    def __call__(self, leaves: list[Any]) -> list[Any]:
        twins = self._queue.take_turn(partial(self._replay, leaves), self._buffers)
        twins |= {memory: (self._inputs[i], leaves[i]) for memory, i in self._input_in.items()}
        return [_moved(x, *twins[memory]) if memory in twins else x for x, memory in self._results]

    def _replay(self, leaves: list[Any]) -> dict[int, tuple[Tensor, Tensor]]:
        """Gives each piece of memory that the next replay will overwrite, with a copy of it."""
        self._copy_in(leaves)
        self._graph.replay()
        twins = {memory: (x, x.clone()) for memory, x in self._overwritten.items()}
        # The inputs change last, so that running out of memory leaves them as they were.
        for i in self._written:
            distinct_elements(leaves[i]).copy_(distinct_elements(self._inputs[i]))
        return twins

    def _copy_in(self, leaves: list[Any]) -> None:
        for i, buffer in zip(self._inputs, self._buffers, strict=True):
            buffer.copy_(distinct_elements(leaves[i]))


def _whole(views: list[Tensor]) -> Tensor:
    """A dense tensor that covers the memory of the views, so that its copy can stand for them."""
    memory = views[0].untyped_storage()
    for x in views:
        is_dense = torch.empty_like(x, device="meta").stride() == x.stride()
        if is_dense and x.nbytes == memory.nbytes():
            return x
    return views[0].new_empty(0).set_(memory)


def _moved(view: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """What is to `new` as `view` is to `old`, which starts its memory."""
    if view is old:
        return new
    return new.as_strided(view.shape, view.stride(), new.storage_offset() + view.storage_offset())
