"""Decides which calls that record gradients are replayed, and keeps their memory near eager's."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .captured_step import CapturedStep, Pass, has_chosen_inputs
from .catalog import MOST_REPLAYS, Catalog
from .gpu import Gpu
from .inference import Request
from .pools import Pool

# Each of these costs the graphs that there are, and so as much credit as several captures.
_CREDIT_FOR_A_NEW_SIZE, _CREDIT_FOR_A_FAILURE = 4, 16
_ENGINE: Any = torch.autograd.Variable._execution_engine


class Room:
    """An ordinary call cannot use the memory of idle graphs. So that the two do not add up, those
    graphs go before the first call of a size. Later calls of it are captured into the same pool."""

    def __init__(self, gpu: Gpu, catalog: Catalog) -> None:
        self._gpu, self._catalog = gpu, catalog
        # For each recent size, what an ordinary call keeps for its backward pass. None is for one
        # that the next call must measure.
        self.kept_bytes: dict[Hashable, int | None] = {}

    def make_for(self, key: Hashable) -> None:
        is_known = key in self.kept_bytes
        self.kept_bytes = dict([*(self.kept_bytes | {key: None}).items()][-MOST_REPLAYS:])
        if is_known:
            return
        if self._catalog.credit < 1:  # Its sizes keep changing.
            self._catalog.clear()
        else:
            self._catalog.credit -= _CREDIT_FOR_A_NEW_SIZE
            self._gpu.drop(self._gpu.pools.for_training)

    def run_ordinarily(self, request: Request) -> Sequence[Any]:
        """Other threads can skew its measurement, but that costs nothing except memory."""
        kept_bytes, key = self.kept_bytes, request.key
        is_unmeasured = key in kept_bytes and kept_bytes[key] is None
        before = self._gpu.requested_bytes() if is_unmeasured else 0
        results = request.function(request.weights, *request.leaves)
        if is_unmeasured:
            kept_bytes[key] = self._gpu.requested_bytes() - before
        return results


class TrainingReplays:
    """A size is captured at its second call, since the first sets cuDNN up for both passes."""

    def __init__(
        self, gpu: Gpu, most_models: int, draws: bool, inner: Sequence[int], has_common_trunk: bool
    ) -> None:
        """The `inner` results are those that other results depend on."""
        self.catalog = Catalog(most_models)
        self._gpu, self._draws, self._room = gpu, draws, Room(gpu, self.catalog)
        self._inner, self._has_common_trunk = inner, has_common_trunk
        self._is_watched = False

    def call(self, request: Request) -> Sequence[Any]:
        results = None if self._is_watched else self._replay(request)
        is_replayed = results is not None
        if results is None:
            results = self._room.run_ordinarily(request)
        inner = () if self._is_watched else (results[i] for i in self._inner)
        for y in (x for x in inner if x.grad_fn):
            _when_watched(y, partial(self._note_watching, is_replayed))
        return results

    def _replay(self, request: Request) -> Sequence[Any] | None:
        gpu, catalog, loan = self._gpu, self.catalog, Pass(self._has_common_trunk)
        with gpu.lock:
            pool = gpu.pools.lend(loan)
            found = catalog.find(request.addresses, (request.key, pool))
            step = found or self._capture_if_due(request, pool)
            if type(step) is CapturedStep and step.suits(request):
                return loan.run(step, request)
            loan.has_ended = True
            if not found:
                self._room.make_for(request.key)
        return None

    def _capture_if_due(self, request: Request, pool: Pool) -> Any:
        catalog, addresses, key = self.catalog, request.addresses, (request.key, pool)
        if failure := getattr(catalog.entry(addresses, key), "failure", ""):
            catalog.credit -= _CREDIT_FOR_A_FAILURE
            catalog.note(failure)
            catalog.discard(addresses, key)
        if not catalog.is_due(addresses, key, request.key):
            return None
        if not pool.tenants:  # The ordinary calls have left as much in PyTorch's cache.
            self._gpu.empty_cache()
        kept_bytes = self._room.kept_bytes.get(request.key) or 0
        capture = partial(CapturedStep, request, self._gpu, pool, self._draws, kept_bytes)
        for weight in request.weights[:1]:
            catalog.end_with(weight, addresses)
        return catalog.add(addresses, key, capture)

    def _note_watching(self, is_replayed: bool, is_misled: bool) -> None:
        self._is_watched = True
        self.catalog.clear()
        self.catalog.note("the gradient of a result is read, and other results add to it")
        if is_replayed and is_misled:
            raise RuntimeError(
                'With mode="reduce-overhead", this call was replayed, so the gradient of a result '
                "lacks what comes through its other results. Later calls are not replayed: repeat "
                "the step, or read that gradient in the first step too."
            )


def _when_watched(y: Tensor, report: Callable[[bool], None]) -> None:
    """Reports in the backward pass if the caller may read the gradient of `y`, as Grad-CAM does,
    and whether a replay would mislead it. Nothing tells which gradients `autograd.grad` gives, but
    that call itself refuses to give a missing one."""
    result, is_passed_on = weakref.ref(y), [False]

    def look(grad: Tensor | None) -> None:
        own = result()
        is_read = len(hooks() or ()) > 1 or (own is not None and own.retains_grad)
        if is_read or has_chosen_inputs():
            report(is_read or grad is not None)
        else:  # A pass that ends at `y` shows only in that it does not go on.
            is_passed_on[0], is_given = False, grad is not None
            _ENGINE.queue_callback(lambda: None if is_passed_on[0] else report(is_given))

    node: Any = y.grad_fn
    node.register_prehook(lambda _: is_passed_on.__setitem__(0, True))
    y.register_hook(unserializable_hook(look))
    hooks = weakref.ref(y._backward_hooks)
