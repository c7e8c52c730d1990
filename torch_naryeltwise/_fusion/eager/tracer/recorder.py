"""Writes down the tensor calls of one thread as a torch.fx graph, while they run on real tensors.

The model sees real tensors, so `isinstance`, `is` and questions about types go as they always do.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ...._extension import native
from ...graph.nodes import add_guard, add_value, pin_numbers
from ...graph.notes import note_result, notes
from ...graph.op_table import CONVERSIONS, name_of
from ...graph.writes import written_arguments
from ...replay.memory import memory_of, version_of
from . import tensor_calls
from .errors import Failed, Unreadable, Untraceable
from .host_work import HostWorkCheck
from .numbers import STAND_INS, stand_in_for
from .reach import Reach
from .structures import ATOMS, TENSORS


class Recorder(TorchFunctionMode):
    """With `is_symbolic`, the model gets stand-ins for sizes. Otherwise each is pinned."""

    def __init__(self, reach: Reach, is_symbolic: bool, check: HostWorkCheck | None) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.reach = reach
        self.is_symbolic = is_symbolic
        self._check = check
        self.has_pinned_numbers = False
        self.calls = 0
        self.scope: tuple[str, type | None] = "", None  # a module's path, and a layer's class
        self.weights: list[Tensor] = []  # the graph's inputs after the call's own
        self.written: set[int] = set()  # the storages
        self._grad_mode = torch.is_grad_enabled()
        self._last_input: fx.Node = self.graph._root
        self.failure: Untraceable | None = None
        # The references are weak, so that a trace needs no more memory than a call.
        self._nodes: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}

    def add_input(self, value: Any) -> Any:
        node = self._add_placeholder(value)
        if not isinstance(value, Tensor):
            return self._number(node)
        self._bind(value, node)
        return value

    def _add_placeholder(self, value: Any) -> fx.Node:
        with self.graph.inserting_after(self._last_input):
            self._last_input = self.graph.placeholder(f"input{len(self.graph.nodes)}")
        note_result(self._last_input, value)
        return self._last_input

    def lower(self, value: Any, tensors: list[Tensor]) -> tuple[Any, Any]:
        """The value as a node's argument, and without stand-ins. Its tensors join the list."""
        kind = type(value)
        if kind in TENSORS:
            tensors.append(value)
            return self._node_of(value), value
        if kind in STAND_INS:
            return value.source, value.value
        if issubclass(kind, (*ATOMS, type)):
            return value, value
        if kind is slice:
            arguments, values = self.lower((value.start, value.stop, value.step), tensors)
            return slice(*arguments), slice(*values)
        if kind not in (tuple, list, torch.Size):
            raise Unreadable(f"it hands PyTorch an object of type {kind.__name__}")
        pairs = [self.lower(item, tensors) for item in value]
        arguments = [pair[0] for pair in pairs]
        return arguments if kind is list else tuple(arguments), kind([pair[1] for pair in pairs])

    def tagged_tensors(self) -> bool:
        """Whether the model has set a Python attribute on a tensor of this call."""
        live = (tensor() for tensor, node in self._nodes.values() if not notes(node).is_weight)
        return any(tensor is not None and vars(tensor) for tensor in live)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.calls += 1
        try:
            return native.call_unwatched(self._record, func, args, kwargs or {})
        except Untraceable as refusal:
            self.failure = refusal
            raise
        except Exception as error:
            # The model may swallow the error, and go on in a way that suits this call alone.
            self.failure = Failed(f"the call raised {type(error).__name__}")
            raise

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = tensor_calls.name_of_function(function)
        self.reach.use(name)
        if name == "_set_grad_enabled":
            if args[0] and not self._grad_mode:
                raise Untraceable("it switches gradients on")
            return function(*args)
        tensors: list[Tensor] = []
        node_args, args = self.lower(tuple(args), tensors)
        if name == "new" and type(args[-1]) is torch.Size:  # It would read a tuple as data.
            node_args = node_args[0], add_value(self.graph, torch.Size, node_args[1])
        lowered = {key: self.lower(value, tensors) for key, value in kwargs.items()}
        node_kwargs = {key: pair[0] for key, pair in lowered.items()}
        kwargs = {key: pair[1] for key, pair in lowered.items()}

        tensor_calls.refuse_effects(name, args, kwargs)
        written: list[Tensor] = []
        self.lower(written_arguments(function, name, args, kwargs), written)
        self._note_writes(written, name)
        versions = list(map(version_of, tensors))
        check = self._check
        result = check.run(name, function, args, kwargs) if check else function(*args, **kwargs)
        written += [x for x, old in zip(tensors, versions, strict=True) if version_of(x) != old]
        self._note_writes(written, name)
        writes = bool(written)

        def add_node() -> fx.Node:
            node = self._add_call(function, name, node_args, node_kwargs)
            notes(node).writes = writes
            note_result(node, result)
            return node

        count = len(self.graph.nodes)
        is_input = any(tensor is result for tensor in tensors)
        if not (writes or _holds_tensors(result) or name.startswith("_assert")):
            result = self._answer(name, result, tensors, add_node)
        elif not writes and (is_input or name == "contiguous"):  # Its layout decides that.
            # Dropout and a plain conversion give their input back in every call of this kind.
            if not ("dropout" in name or (name in CONVERSIONS and "memory_format" not in kwargs)):
                self._bind_unless_same(result, add_node(), result if is_input else tensors[0])
        else:
            self._bind(result, add_node())
        # A call that leaves no node cannot follow its numbers, such as a dropout rate of 0.
        if len(self.graph.nodes) == count:
            pin_numbers((node_args, node_kwargs))
        return result

    def _note_writes(self, tensors: list[Tensor], name: str) -> None:
        if any(map(self.reach.shares_memory, tensors)):
            raise Untraceable(f"it writes into a parameter or a buffer by {name}")
        self.written.update(memory_of(x) for x in tensors if x.layout is torch.strided)

    def _add_call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> fx.Node:
        if function.__name__ == "__get__":
            node = self.graph.create_node("call_function", getattr, (*args, name), name=name)
        elif getattr(Tensor, name, None) is function:
            node = self.graph.create_node("call_method", name, args, kwargs)
        else:
            node = self.graph.create_node("call_function", function, args, kwargs, name=name)
        notes(node).scope, notes(node).layer = self.scope
        return node

    def _answer(
        self, name: str, result: Any, tensors: list[Tensor], add_node: Callable[[], fx.Node]
    ) -> Any:
        """For a call that tells Python something about a tensor."""
        is_geometry = name in tensor_calls.SIZE_QUERIES or name in tensor_calls.LAYOUT_QUERIES
        if name in tensor_calls.FIXED_QUERIES:
            return result
        if name in tensor_calls.VALUE_QUERIES:
            raise Untraceable("it reads a tensor's values")
        if not is_geometry:
            raise Untraceable(f"it reads a tensor by {name.strip('_')}")
        if name != "requires_grad" and all(id(x) in self.reach.tensors for x in tensors):
            return result  # The snapshot notices any change to the layout of the model's own.
        if name in tensor_calls.SIZE_QUERIES:
            return self._number(add_node())
        add_guard(add_node())
        return result

    def _number(self, node: fx.Node) -> Any:
        if self.is_symbolic:
            return stand_in_for(node)
        self.has_pinned_numbers = True
        add_guard(node)
        return notes(node).value

    def _bind_unless_same(self, result: Tensor, node: fx.Node, source: Tensor) -> None:
        """Python code can tell the two apart, and a later use of `source` does not mean `node`."""
        pair = node, self._node_of(source)
        is_same = self.graph.create_node("call_function", operator.is_, pair)
        note_result(is_same, result is source)
        add_guard(is_same)
        if result is not source:
            self._bind(result, node)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = weakref.ref(result), node
            if node.op != "placeholder" and name_of(node) in tensor_calls.MAY_VARY_IN_RANK:
                rank = self.graph.create_node("call_method", "dim", (node,))
                note_result(rank, result.dim())
                add_guard(rank)
        elif isinstance(result, (tuple, list)):
            add_guard(add_value(self.graph, len, node, value=len(result)))
            for index, item in enumerate(result):
                part = self.graph.create_node("call_function", operator.getitem, (node, index))
                notes(part).scope = notes(node).scope
                note_result(part, item)
                if self._known_node(item) is None:
                    self._bind(item, part)
                else:
                    self._bind_unless_same(item, part, item)
        elif result is not None:
            raise Untraceable(f"it gets an object of type {type(result).__name__} from PyTorch")

    def _known_node(self, value: object) -> fx.Node | None:
        tensor, node = self._nodes.get(id(value), (None, None))
        return node if tensor is not None and tensor() is value else None

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if node := self._known_node(tensor):
            return node
        if id(tensor) not in self.reach.tensors:
            raise Unreadable("it uses a tensor of unknown origin")
        node = self._add_placeholder(tensor)
        notes(node).is_weight = notes(node).is_steady = True
        self.weights.append(tensor)
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        return node


def _holds_tensors(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor)
