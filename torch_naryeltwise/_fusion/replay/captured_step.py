"""A forward pass and its backward passes as CUDA graphs, which autograd sees as one node."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..._extension import native
from ..graph.guards import raise_if_interruption
from ..graph.modes import has_memory
from .activations import SECOND_TIME, Activations
from .captured_call import CapturedCall
from .conditions import kernel_settings, must_launch_singly
from .gpu import Gpu
from .inference import Request
from .memory import borrowed_alone, is_one_run, share_memory
from .pools import Loan, Pool

Gradients = Sequence[Tensor | None]
# For each input of a node, whether this backward pass needs its gradient. None stands for all.
Wanted = tuple[bool, ...] | None

_MOST_BACKWARD_GRAPHS = 8


class CapturedStep:
    """The backward pass is captured when it first comes, on autograd's own thread."""

    def __init__(
        self, request: Request, gpu: Gpu, pool: Pool, draws: bool, kept_bytes: int
    ) -> None:
        self.gpu, self.pool, self.failure = gpu, pool, ""
        self.activations = Activations(request.weights, gpu.device)
        # Gradients are taken for these stand-ins, so that no hook of a parameter runs too early.
        self._weights = tuple(map(_stand_in, request.weights))
        self._addresses = native.fingerprint(self._weights)
        self._backward: dict[Hashable, tuple[CapturedCall, set[int], bool]] = {}
        run = partial(self._run_forward, request, kept_bytes)
        self.forward = CapturedCall(run, request.leaves, request.weights, gpu, pool, draws)
        pool.tenants.add(self)

    def _run_forward(self, request: Request, kept_bytes: int, *leaves: Any) -> Any:
        self.gpu.grow(self.pool, kept_bytes)
        pairs = zip(leaves, request.leaves, strict=True)
        own = [x.detach().requires_grad_() if needs_gradient(real) else x for x, real in pairs]
        hooks = saved_tensors_hooks(self.activations.pack, Activations.unpack)
        with torch.enable_grad(), hooks:
            results = request.function(self._weights, *own)
            self.edges = [get_gradient_edge(y) if needs_gradient(y) else None for y in results]
        inputs = *own, *self._weights
        reached = _inputs_reached_by([x for x in self.edges if x is not None], inputs)
        self.places = sorted(set[int]().union(*reached))  # of those that get a gradient
        self.sources = [inputs[i] for i in self.places]
        self._optional = [i for i in self.places if not all(i in x for x in reached)]
        # Autograd could not follow a write through one result into another tensor.
        if share_memory(results, filter(torch.is_tensor, (*own, *self._weights))):
            raise ValueError("a result shares its memory with an input or with another result")
        if any(needs_gradient(x) and x._version for x in own):
            raise ValueError("it writes an input that requires grad")
        return [y.detach() if isinstance(y, Tensor) else y for y in results]

    def suits(self, request: Request) -> bool:
        """Autograd visits all inputs of a node. Where a loss leaves out some result, it would call
        the hooks of that one's own inputs with None, and free the graphs behind them."""
        inputs = (*request.leaves, *request.weights) if self._optional else ()
        return all(inputs[i].is_leaf and not inputs[i]._backward_hooks for i in self._optional)

    def drop(self) -> None:
        self._backward, self.edges, self.sources, self._weights = {}, [], [], ()
        self.activations = Activations((), self.gpu.device)

    def is_dropped(self) -> bool:
        return self.forward.is_dropped() or bool(self.failure)

    def replay_backward(
        self, grads: Gradients, wanted: Wanted, invalid: dict[int, str], keeps: bool
    ) -> tuple[Gradients, set[int]] | None:
        """Also says which activations it has read. None if no CUDA graph can do it."""
        # FSDP gathers a weight again for the backward pass, perhaps to another place.
        has_moved = native.fingerprint(self._weights) != self._addresses
        if has_moved or must_launch_singly(self.gpu.device) or not all(map(has_memory, grads)):
            return None
        layouts = [None if x is None else (x.shape, x.stride()) for x in grads]
        key = *layouts, wanted, kernel_settings(), torch._C._is_any_autocast_enabled()
        has_room = self.activations.are_allocated and len(self._backward) < _MOST_BACKWARD_GRAPHS
        if key not in self._backward and has_room and not invalid:
            self._capture_backward(key, grads, wanted, frees=not keeps)
        graph, read, frees = self._backward.get(key, (None, set(), False))
        if graph is None or (keeps and frees) or not read.isdisjoint(invalid):
            return None
        found = graph(grads)
        return None if found is None else (found, read)

    def _capture_backward(
        self, key: Hashable, grads: Gradients, wanted: Wanted, frees: bool
    ) -> None:
        def run(*own: Tensor | None) -> Gradients:
            found = _differentiate(self.edges, self.sources, own, wanted, create_graph=False)
            # Autograd may keep a gradient as `.grad`, so each must be copied out by itself.
            dense = [x if x is None or is_one_run(x) else x.clone() for x in found]
            return [None if x is None else borrowed_alone(x) for x in dense]

        try:
            with self.activations.reading({}, frees) as read:
                self._backward[key] = CapturedCall(run, grads, (), self.gpu, self.pool), read, frees
        except Exception as error:
            raise_if_interruption(error)
            self.failure = f"a capture of its backward pass failed: {error}".partition("\n")[0]


class Pass(Loan):
    """One replayed forward pass. The pool is lent to it until its activations are used up."""

    def __init__(self, has_common_trunk: bool) -> None:
        self._has_common_trunk = has_common_trunk  # Then any backward pass uses them up.
        self._freed: dict[int, str] = {}
        self._is_differentiated_again = False

    def run(self, step: CapturedStep, request: Request) -> tuple[Any, ...] | None:
        results = step.forward(request.leaves, request.weights)
        if results is None:
            return None
        self._step, self._versions = step, step.activations.versions()
        self._waiting = {i for i, edge in enumerate(step.edges) if edge is not None}
        given = *request.leaves, *request.weights
        inputs = [given[i] for i in step.places]
        self._inputs, self._input_versions = inputs, native.sum_versions(tuple(inputs))
        return _attach(self._backward, results, self._waiting, inputs)

    def _backward(self, grads: Gradients, wanted: Wanted) -> Gradients:
        step, keeps = self._step, torch._C._autograd._get_current_graph_task_keep_graph()
        with step.gpu.lock:
            if step.pool.last_loan() is not self:
                raise RuntimeError(SECOND_TIME)
            invalid = self._freed | step.activations.overwritten_since(self._versions)
            is_plain = not (torch.is_grad_enabled() or torch.is_anomaly_enabled())
            waiting = self._waiting - {i for i, x in enumerate(grads) if x is not None}
            must_last = keeps or self._is_differentiated_again or bool(wanted and waiting)
            found, read = (
                is_plain and step.replay_backward(grads, wanted, invalid, must_last)
            ) or self._run_singly(step.edges, step.sources, self._inputs, grads, wanted)
            self._waiting = self._waiting if keeps else waiting
            if not must_last:
                self._freed |= dict.fromkeys(read, SECOND_TIME)
                self.has_ended = self._has_common_trunk or not self._waiting
                self._inputs = [] if self.has_ended else self._inputs
        return found

    def _run_singly(
        self,
        edges: list[Any],
        sources: list[Tensor],
        inputs: list[Tensor],
        grads: Gradients,
        wanted: Wanted,
    ) -> tuple[Gradients, set[int]]:
        """Through the capture's autograd graph, whose `sources` stand for the `inputs`."""
        step, create_graph = self._step, torch.is_grad_enabled()
        if create_graph and native.sum_versions(tuple(self._inputs)) != self._input_versions:
            raise RuntimeError("create_graph=True needs a replayed call's inputs as they were")
        own = [_stand_in(x) if create_graph and x is not None else x for x in grads]
        invalid = self._freed | step.activations.overwritten_since(self._versions)

        def run() -> tuple[Gradients, Gradients, set[int]]:
            # The captured nodes run on the stream of their capture.
            with step.gpu.own_stream(), step.activations.reading(invalid, frees=False) as read:
                found = _differentiate(edges, sources, own, wanted, create_graph)
            return found, [None if x is None else x.detach().clone() for x in found], read

        found, copies, read = step.gpu.take_turn(run)
        if not create_graph:
            return copies, read
        self._is_differentiated_again = True
        edges = [get_gradient_edge(x) if needs_gradient(x) else None for x in found]
        sources = [*sources, *filter(needs_gradient, own)]
        inputs = [*inputs, *filter(needs_gradient, grads)]
        backward = partial(self._backward_again, edges, sources, inputs)
        return _attach(backward, copies, {i for i, x in enumerate(edges) if x}, inputs), read

    def _backward_again(self, *graph_and_grads: Any) -> Gradients:
        return self._run_singly(*graph_and_grads)[0]


def _attach(
    backward: Callable[[Gradients, Wanted], Gradients],
    results: Sequence[Any],
    differentiable: set[int],
    inputs: Sequence[Tensor],
) -> tuple[Any, ...]:
    """The results, as functions of the inputs with that backward pass."""
    chosen, count = sorted(differentiable), len(results)
    # Autograd refuses writes into a view that a custom function gives.
    tensors = [results[i].detach() for i in chosen]

    def backward_of_chosen(grads: Gradients, wanted: Wanted) -> Gradients:
        by_place = dict(zip(chosen, grads, strict=True))
        return backward([by_place.get(i) for i in range(count)], wanted)

    attached = Replay.apply((backward_of_chosen, tensors), *inputs) if chosen else ()
    by_place = dict(zip(chosen, attached, strict=True))
    return tuple([by_place.get(i, y) for i, y in enumerate(results)])


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, work: tuple[Any, list[Tensor]], *inputs: Tensor) -> Any:
        context.differentiate, results = work
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        nodes = context.next_functions if has_chosen_inputs() else ()
        wanted = tuple([_is_wanted(node) for node, _ in nodes])
        return None, *context.differentiate(grads, None if all(wanted) else wanted)


def has_chosen_inputs() -> bool:
    """Whether this backward pass is one of `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def _is_wanted(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` gives.
        return True


def _inputs_reached_by(edges: Sequence[Any], inputs: Sequence[Any]) -> list[set[int]]:
    """For each result, the indices of those on which it depends."""
    places, reached = {id(x): i for i, x in enumerate(inputs)}, []
    for edge in edges:
        seen, pending = {edge.node}, [edge.node]
        while pending:
            following = {node for node, _ in pending.pop().next_functions if node} - seen
            seen |= following
            pending += following
        leaves = (id(node.variable) for node in seen if hasattr(node, "variable"))
        reached.append({places[leaf] for leaf in leaves if leaf in places})
    return reached


def needs_gradient(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.requires_grad


def _stand_in(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _differentiate(
    edges: Sequence[Any],
    sources: Sequence[Tensor],
    grads: Gradients,
    wanted: Wanted,
    create_graph: bool,
) -> Gradients:
    given = [(edge, x) for edge, x in zip(edges, grads, strict=True) if x is not None]
    wanted = wanted or (True,) * len(sources)
    if not (given and any(wanted)):
        return [None] * len(sources)
    roots, seeds = zip(*given, strict=True)
    options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    found = iter(torch.autograd.grad(roots, list(compress(sources, wanted)), seeds, **options))
    return [next(found) if is_wanted else None for is_wanted in wanted]
