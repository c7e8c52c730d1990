"""Finds what in a Dynamo graph a replay would leave out, or would fix for good."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from ... import _routing
from ..graph.op_table import name_of, read
from ..graph.writes import CHANGES_LAYOUT, argument_of
from .notes import LOGGING_OR_CHECKING, is_opaque, value_of

_HIGHER_ORDER = torch.ops.higher_order
_WITHOUT_HIDDEN_STATE = ("aten", "prims", "torchvision", "torch_naryeltwise")
# A replay works on copies of the inputs, and has an autograd graph of its own.
_REACHING_AROUND = re.compile(
    r"(_get_)?data(_attr|_ptr)?|as_strided_?|set_|resize_|\w*storage\w*|record_stream"
    r"|grad|backward|re\w+_grad_?|\w*hook\w*"
)
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_MAY_DRAW = re.compile(r"dropout|gumbel|rrelu|fractional")


class HostWork(NamedTuple):
    reason: str
    stack: str = ""  # the model's frames, as text


def find_host_work(
    module: fx.GraphModule, graph: fx.Graph, device: torch.device
) -> HostWork | None:
    """Why no CUDA graph can stand for this copy of the module's graph, if none can."""
    results = graph.output_node().args[0]
    if not isinstance(results, (tuple, list)) or any(
        isinstance(value_of(x), (tuple, list, dict)) for x in results
    ):
        return HostWork("its results are nested")
    modes = [x.args[0] for x in graph.nodes if name_of(x) == "_set_grad_enabled"]
    regions = [sum(name_of(x) == name for x in graph.nodes) for name in _SWITCHES[1:]]
    if modes[-1:] not in ([], [torch.is_grad_enabled()]) or regions[0] != regions[1]:
        return HostWork("it leaves a mode switched")
    may_draw = draws(module)
    for node in (*graph.nodes, *(x for body in module.children() for x in _nodes_of(body))):
        if reason := _host_work_of(node, device, may_draw):
            return HostWork(reason, node.meta.get("stack_trace") or "")
    return None


def draws(module: fx.GraphModule) -> bool:
    """Whether it draws random numbers. A draw that this misses makes the capture fail."""
    return any(map(draws_at, _nodes_of(module)))


def is_host_number(node: fx.Node) -> bool:
    """A 0-D CPU tensor whose value kernels get as a number. Dynamo passes floats that way."""
    value = value_of(node)
    is_number = (
        isinstance(value, Tensor) and value.is_cpu and not (value.ndim or value.requires_grad)
    )
    return is_number and all(
        name_of(x) == "item" or read(x, "add", "mul", "div") for x in node.users
    )


def _nodes_of(module: nn.Module) -> Iterator[fx.Node]:
    parts = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    return (node for part in parts for node in part.graph.nodes)


def _host_work_of(node: fx.Node, device: torch.device, graph_draws: bool) -> str:
    name, value = name_of(node), value_of(node)
    for x in filter(torch.is_tensor, tree_leaves(value)):
        if type(x) is not FakeTensor or x.layout is not torch.strided or x.is_nested:
            return "it has a sparse or nested tensor, or one of a subclass"
        if x.device != device and not (node.op == "placeholder" and is_host_number(node)):
            return "it has tensors on several devices"
    if not node.op.startswith("call") or read(node):
        return ""
    if node.target is _HIGHER_ORDER.tag_activation_checkpoint:
        if node.kwargs.get("use_reentrant") is not False:
            return "it has a reentrant checkpoint"
        return "it has a checkpoint, and draws random numbers" if graph_draws else ""
    if _waits(node, device):
        return f"it waits for the device in {name}, which a CUDA graph cannot"
    if _drops_attention(node):  # Its backward pass would have to be captured in every case.
        return "it has dropout inside attention"
    reshapes_input = name in CHANGES_LAYOUT and getattr(node.args[0], "op", "") == "placeholder"
    has_no_result = value is None and not node.all_input_nodes
    switches = has_no_result and not (name in _SWITCHES or LOGGING_OR_CHECKING.match(name))
    is_unknown = is_opaque(node) and not _is_known_op(node)
    if reshapes_input or switches or is_unknown or _REACHING_AROUND.fullmatch(name):
        return f"a replay could miss an effect of {name}"
    return ""


def _waits(node: fx.Node, device: torch.device) -> bool:
    """For a number or a size. Other waits only make the capture fail."""
    reads_device = any(getattr(value_of(x), "device", None) == device for x in node.all_input_nodes)
    return reads_device and bool(node.meta.get("unbacked_bindings") or name_of(node) == "item")


def _is_known_op(node: fx.Node) -> bool:
    target: Any = node.target
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).partition(".")[0] in _WITHOUT_HIDDEN_STATE
    is_own = _routing.op_behind_formula(target, node.kwargs) is not None
    return is_own or target is _HIGHER_ORDER.autograd_function_apply


def _drops_attention(node: fx.Node) -> bool:
    if name_of(node) == "multi_head_attention_forward":
        is_training = argument_of(node.args, node.kwargs, "training", 13) is not False
        return is_training and bool(argument_of(node.args, node.kwargs, "dropout_p", 10))
    is_attention = name_of(node) == "scaled_dot_product_attention"
    return is_attention and bool(argument_of(node.args, node.kwargs, "dropout_p", 4))


def draws_at(node: fx.Node) -> bool:
    name = name_of(node)
    if not node.op.startswith("call") or read(node) or "attention" in name:
        return False
    if _MAY_DRAW.search(name):
        return argument_of(node.args, node.kwargs, "training", 2) is not False
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()[:1]] if callable(packet) else []
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
