"""Gives a Dynamo graph its notes, from the fake value of each node."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor

from ..graph.aliasing import Aliasing
from ..graph.modes import is_plain_autograd
from ..graph.notes import FLOATS, TensorFacts, floats, is_plain_value, notes, records_gradients
from ..graph.op_table import CONVERSIONS, name_of, read
from ..graph.writes import CHANGES_LAYOUT, written_arguments

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_SYMBOLIC = object()  # the value of a number that varies; it equals no other
_KNOWN_MODULES = re.compile(r"(torch|_?operator|builtins|math)(\.|$)")
# These have no result, as the calls that switch a mode do, but change nothing.
LOGGING_OR_CHECKING = re.compile(r"_(log_api_usage|check|assert)")
# These give their input back where it needs no change. Any other call that does so has written it.
_MAY_RETURN_INPUT = {*CONVERSIONS, "cpu", "cuda", "contiguous", "flatten"}
# `dynamic=True` makes inputs of these calls' floats, though it guards their values all the same.
_READ_FLOATS = ("leaky_relu", "hardtanh", "dropout", "batch_norm", "group_norm", "layer_norm")


def add_notes(graph: fx.Graph, weights: Sequence[bool] | None) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and name_of(node) in _READ_FLOATS:
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _guarded_float)
    # After `x.unsqueeze_(0)`, the fake value no longer shows what earlier calls saw.
    calls = (x for x in graph.nodes if x.op.startswith("call") and x.args)
    reshaped = {id(value_of(x.args[0])) for x in calls if name_of(x) in CHANGES_LAYOUT}
    for node in graph.nodes:
        if id(value_of(node)) not in reshaped:
            _note_value(node)
        _note_scope(node)
        if node.op.startswith("call"):
            _note_effects(node)
    for i, node in enumerate(graph.find_nodes(op="placeholder")):
        notes(node).is_weight = _is_weight(node) if weights is None else weights[i]
    _name_results_of_writes(graph)
    _hoist_size_queries(graph)


def may_differentiate(graph: fx.Graph) -> bool:
    """In either direction. Under `no_grad`, a view of a parameter still claims to need it."""
    switches = [name_of(node) for node in graph.nodes if notes(node).switches_mode]
    may_be_on = torch.is_grad_enabled() or any("grad" in name for name in switches)
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    has_tangents = not is_plain_autograd() or any("dual" in name_of(node) for node in calls)
    return has_tangents or (may_be_on and any(map(records_gradients, calls)))


def note_inference(graph: fx.Graph) -> None:
    """For a graph that records no gradients. Any of its inputs may share memory with a weight."""
    aliasing = Aliasing(graph)
    are_steady = not (aliasing.may_write_inputs() or aliasing.updates)
    for node in graph.nodes:
        notes(node).records_gradients = False
        notes(node).is_steady = are_steady and notes(node).is_weight


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _guarded_float(node: fx.Node) -> Any:
    """Reading the value makes Dynamo guard it."""
    value = value_of(node)
    return float(value) if isinstance(value, torch.SymFloat) and value.node.has_hint() else node


def _is_weight(node: fx.Node) -> bool:
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    return is_static or isinstance(value_of(node), nn.Parameter)


def _fixed(number: Any) -> Any:
    """Its value, if Dynamo has fixed that. `int()` would fix it by a new guard."""
    if isinstance(number, torch.SymInt) and number.node.expr.is_number:
        return int(number.node.expr)
    return number if isinstance(number, (int, float)) else _SYMBOLIC


def _note_value(node: fx.Node) -> None:
    value, own = value_of(node), notes(node)
    if isinstance(value, _NUMBERS):
        own.value = _fixed(value)
    elif isinstance(value, tuple) and value and all(isinstance(x, _NUMBERS) for x in value):
        own.value = tuple(map(_fixed, value))
    elif isinstance(value, Tensor):
        own.records_gradients = value.requires_grad
        if not (value.is_floating_point() or value.is_complex()):
            own.is_discrete = True
        elif _is_ordinary(value):
            shape, strides = _example_sizes(value.shape), _example_sizes(value.stride())
            if None not in shape + strides:
                own.floats = TensorFacts(torch.Size(shape), strides, value.dtype, value.device)
            own.has_symbolic_width = value.dim() > 1 and _fixed(value.shape[1]) is _SYMBOLIC


def _is_ordinary(value: Tensor) -> bool:
    return (
        type(value) is FakeTensor
        and value.dtype in FLOATS
        and value.layout is torch.strided
        and value.device.type in ("cpu", "cuda")
        and not (value.is_nested or torch.version.hip)
    )


def _example_sizes(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """A size that depends on the data has no example, and gives None."""
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)


def _note_scope(node: fx.Node) -> None:
    path, kind = [("", object), *node.meta.get("nn_module_stack", {}).values()][-1]
    # Dynamo's paths are expressions, such as L['self'].layer1[0].
    names = re.findall(
        r"\w+", re.sub(r"^.*?L\['\w+'\]|_modules|__dict__|forward.__self__", "", path)
    )
    notes(node).scope = ".".join(names)
    if isinstance(kind, type) and issubclass(kind, nn.SyncBatchNorm):
        notes(node).stays = "SyncBatchNorm stays PyTorch's"


def _note_effects(node: fx.Node) -> None:
    if node.target is operator.imatmul:  # It is not in place, but its code would rebind a name.
        node.target = operator.matmul
    name, value = name_of(node), value_of(node)
    if read(node) or is_plain_value(node) or LOGGING_OR_CHECKING.match(name):
        return
    inputs = [x for x in map(value_of, node.all_input_nodes) if isinstance(x, Tensor)]
    returns_input = any(x is value for x in inputs) and name not in _MAY_RETURN_INPUT
    declares_write = any(written_arguments(node.target, name, node.args, node.kwargs))  # type: ignore[arg-type]
    notes(node).writes = returns_input or declares_write or is_opaque(node)
    notes(node).switches_mode = value is None and not inputs


def is_opaque(node: fx.Node) -> bool:
    """Whether it runs code that may do anything to its arguments."""
    if node.op != "call_function":
        return node.op == "call_module"
    module = getattr(node.target, "__module__", None) or "torch"
    is_op = isinstance(node.target, torch._ops.OperatorBase) or module.startswith("torch._ops")
    return is_op or not _KNOWN_MODULES.match(module)


def _name_results_of_writes(graph: fx.Graph) -> None:
    """After `x.relu_()` Dynamo goes on with `x`, where the rules expect the call's result."""
    latest: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        for source in node.all_input_nodes:
            newest = source
            while newest in latest:
                newest = latest[newest]
            if newest is not source:
                node.replace_input_with(source, newest)
        op = read(node, "activation", "add", "mul", "div")
        if op and op.in_place and floats(node) and floats(op.operands[0]):
            latest[op.operands[0]] = node


def _hoist_size_queries(graph: fx.Graph) -> None:
    """Drop-path asks its input for a size and for `new_empty`, and so would split a chain."""
    for node in list(graph.nodes):
        x: Any = node.args[0] if node.op == "call_method" else None
        facts = floats(x)
        if facts and node.target == "new_empty" and len(node.args) == 2 and not node.kwargs:
            node.op, node.target, node.args = "call_function", torch.empty, node.args[1:]
            node.kwargs = {"dtype": facts.dtype, "device": facts.device}
        elif facts and node.target == "size" and node.all_input_nodes == [x]:
            while source := _source_of_same_size(x):
                x = source
            if x.op != "placeholder":
                x.append(node)
            node.update_arg(0, x)


def _source_of_same_size(node: fx.Node) -> fx.Node | None:
    op, sizes = read(node), str(value_of(node).shape)
    operands = op.operands if op and op.kind not in ("getitem", "setitem") else ()
    return next((x for x in operands if floats(x) and str(value_of(x).shape) == sizes), None)
