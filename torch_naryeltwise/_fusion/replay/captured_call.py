"""One call of a function as a CUDA graph, with the copies that hide its fixed addresses."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .gpu import Gpu, Graph
from .memory import (
    borrowed,
    distinct_elements,
    empty_in_same_order,
    is_dense,
    memory_of,
    version_of,
)
from .pools import Pool

# More results than these are copied out in a few launches for all.
_MOST_SINGLE_COPIES = 8


class CapturedCall:
    """Stands for `function(*leaves)`, with the sizes and numbers of these leaves. The function may
    also read and write the `weights`, which stay where they are."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        leaves: Sequence[Any],
        weights: Sequence[Tensor],
        gpu: Gpu,
        pool: Pool,
        draws: bool = False,
    ) -> None:
        self._gpu, self.thread = gpu, threading.get_ident()
        # Autocast's copies of the weights end with its region, and the CUDA graph would not.
        had_cache = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            # Later calls could not write the buffers if they were inference tensors.
            with torch._C._InferenceMode(False):
                torch._C._set_grad_enabled(False)
                gpu.take_turn(self._capture, function, leaves, weights, pool, draws)
        finally:
            torch.set_autocast_cache_enabled(had_cache)
            torch.clear_autocast_cache()

    def _capture(
        self, function: Any, leaves: Sequence[Any], weights: Any, pool: Pool, draws: bool
    ) -> None:
        def call() -> Any:
            inputs = {i: empty_in_same_order(x) for i, x in enumerate(leaves) if torch.is_tensor(x)}
            return inputs, function(*(inputs.get(i, x) for i, x in enumerate(leaves)))

        versions = list(map(version_of, weights))
        graph, (inputs, results) = self._gpu.capture(call, pool, draws)
        self._written = [i for i, x in inputs.items() if x._version]
        now = list(map(version_of, weights))
        self._written_weights = [i for i, version in enumerate(versions) if version != now[i]]
        self._buffers = [(i, borrowed(distinct_elements(x))) for i, x in inputs.items()]
        self._plan_results(results, inputs, leaves, set(map(memory_of, weights)))
        self._graph: Graph | None = graph
        pool.tenants.add(self)

    def _plan_results(
        self, results: Any, inputs: dict[int, Tensor], leaves: Sequence[Any], lasting: set[int]
    ) -> None:
        views: dict[int, list[Tensor]] = {memory_of(x): [x] for x in inputs.values()}
        for x in filter(torch.is_tensor, results):
            views.setdefault(memory_of(x), []).append(x)
        pairs = ((x, xs[0]) for xs in views.values() for x in xs)
        if any(x.is_conj() or x.is_neg() or x.dtype != first.dtype for x, first in pairs):
            raise ValueError("a result is a conjugated view, or a view with another type")
        for i, x in inputs.items():
            if x.stride() != leaves[i].stride() and any(y is not x for y in views[memory_of(x)]):
                raise ValueError("a result is a view of an input that has wide gaps")
        lasting = lasting | set(map(memory_of, inputs.values()))
        wholes = [_whole(xs) for memory, xs in views.items() if memory not in lasting]
        # A call's results are taken from its leaves, followed by its copies of the wholes.
        sources = {**inputs, **dict(enumerate(wholes, len(leaves)))}
        places = {memory_of(x): (i, x) for i, x in sources.items()}
        self._results = [_way_to(x, places) for x in results]
        self._wholes = list(map(borrowed, wholes))
        types = {x.dtype for x in wholes}
        is_many = len(wholes) > _MOST_SINGLE_COPIES
        self._copies_at_once = is_many and len(types) == 1 and types.pop().is_floating_point

    def drop(self) -> None:
        self._graph = None

    def is_dropped(self) -> bool:
        return self._graph is None

    def __call__(self, leaves: Sequence[Any], weights: Sequence[Tensor] = ()) -> list[Any] | None:
        """None if it has been dropped."""
        copies = self._gpu.take_turn(self._replay, leaves)
        if copies is None:
            return None
        if self._written_weights:
            torch.autograd.graph.increment_version([weights[i] for i in self._written_weights])
        sources = (*leaves, *copies)
        return [sources[way] if type(way) is int else way(sources) for way in self._results]

    def _replay(self, leaves: Sequence[Any]) -> Sequence[Tensor] | None:
        if self._graph is None:
            return None
        for i, buffer in self._buffers:
            x = leaves[i]
            buffer.copy_(distinct_elements(x.detach() if x.requires_grad else x))
        self._graph.replay()
        if self._copies_at_once:
            copies: Sequence[Tensor] = torch._foreach_mul(self._wholes, 1)
        else:
            copies = [x.clone() for x in self._wholes]
        # The inputs change last, so that running out of memory leaves them as they were.
        for i, buffer in self._buffers if self._written else ():
            if i in self._written:
                with torch.no_grad():
                    distinct_elements(leaves[i]).copy_(buffer)
        return copies


def _whole(views: list[Tensor]) -> Tensor:
    """A dense tensor that covers the memory of the views, so that its copy can stand for them."""
    dense = next(filter(is_dense, views), None)
    return views[0].new_empty(0).set_(views[0].untyped_storage()) if dense is None else dense


def _way_to(result: Any, places: dict[int, tuple[int, Tensor]]) -> Any:
    """The result's index among a call's sources, or a function that makes it of them."""
    if not (torch.is_tensor(result) and memory_of(result) in places):
        return lambda sources: result  # It is a number, or a view of a weight.
    index, source = places[memory_of(result)]
    layout = result.shape, result.stride(), result.storage_offset()
    return index if result is source else partial(_view_of, index, *layout)


def _view_of(index: int, shape: Any, strides: Any, offset: Any, sources: Sequence[Any]) -> Any:
    return sources[index].as_strided(shape, strides, sources[index].storage_offset() + offset)
