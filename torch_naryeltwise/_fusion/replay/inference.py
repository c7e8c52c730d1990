"""Decides which calls without gradients are replayed. Both front ends use it."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..graph.derivation import confirmed
from .captured_call import CapturedCall
from .catalog import Catalog
from .conditions import kernel_settings
from .gpu import Gpu
from .pools import DEFAULT_SHARE, Pool
from .workload import Workload

_TOO_LARGE = "some sizes would hold over a twentieth of the GPU's memory"


@dataclass(slots=True)
class Request:
    """One call, as a CUDA graph sees it."""

    function: Callable[..., Sequence[Any]]  # takes the weights, and then each leaf
    leaves: Sequence[Any]  # the numbers, and the tensors that are copied in
    weights: Sequence[Tensor]  # the tensors that stay where they are
    addresses: Hashable  # of those
    key: Hashable  # from `key_of`


def key_of(sizes: Hashable, numbers: list[Any]) -> Hashable:
    return sizes, repr(numbers), kernel_settings()  # 0.0 equals -0.0, but not as text.


class InferenceReplays:
    """A size is captured right after an ordinary call on the same thread, since cuDNN and cuBLAS
    set themselves up on each thread, which a capture may not allow."""

    def __init__(
        self,
        gpu: Gpu,
        workload: Workload,
        is_requested: bool,
        most_models: int,
        draws: bool = False,
    ) -> None:
        self.catalog = Catalog(most_models)
        self._gpu, self._workload, self._is_requested = gpu, workload, is_requested
        self._draws, self._is_new = draws, True

    def replay(self, request: Request, pool: Pool | None = None) -> list[Any] | None:
        """None if the call must launch its kernels one by one."""
        found = self.catalog.find(request.addresses, request.key)
        dropped = found is None and self.catalog.entry(request.addresses, request.key)
        if dropped and dropped.thread == threading.get_ident():
            found = self.consider(request, pool)
        if type(found) is not CapturedCall:
            return None
        return confirmed(found(request.leaves, request.weights))  # type: ignore[no-any-return]

    def consider(self, request: Request, pool: Pool | None = None) -> CapturedCall | None:
        """After an ordinary call. Gives the CUDA graph, if it has now made one."""
        addresses, key, catalog = request.addresses, request.key, self.catalog
        if catalog.find(addresses, key) or not all(map(_has_elements, request.leaves)):
            return None
        with self._gpu.lock:
            # The example's sizes are taken to come back, as are those of a training loop.
            if self._is_new or pool:
                catalog.is_due(addresses, key, key)
            self._is_new = False
            if not catalog.is_due(addresses, key, key) or catalog.find(addresses, key):
                return None
            if obstacle := self._obstacle(request.leaves):
                catalog.note(obstacle)
                return None
            return catalog.add(addresses, key, partial(self._capture, request, pool))  # type: ignore[no-any-return]

    def _obstacle(self, leaves: Sequence[Any]) -> str:
        if not self._is_requested and not self._workload.gains(leaves):
            return "at some sizes its kernels are so long that launching them costs nothing"
        if not self._is_requested and self._workload.least_memory(leaves) > self._bound():
            return _TOO_LARGE
        return self._gpu.obstacle(self._is_requested)

    def _bound(self) -> float:
        return self._gpu.total_bytes * DEFAULT_SHARE

    def _capture(self, request: Request, pool: Pool | None) -> CapturedCall | str:
        gpu, function = self._gpu, partial(request.function, request.weights)
        pool = pool or (gpu.pools.requested if self._is_requested else gpu.pools.bounded)
        try:
            found = CapturedCall(function, request.leaves, request.weights, gpu, pool, self._draws)
        finally:
            # A pool never shrinks, so the other graphs must go too. They come back by themselves.
            is_too_large = pool is gpu.pools.bounded and pool.size > self._bound()
            if is_too_large:
                gpu.drop([pool])
        return _TOO_LARGE if is_too_large else found


def _has_elements(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or leaf.numel() > 0
