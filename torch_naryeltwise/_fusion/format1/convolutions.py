"""Changes the weight and the bias of one convolution node, though its module may be shared."""

import copy
from typing import Any

from torch import Tensor, fx, nn

from .nodes import constant_of
from .spellings import name_of, read


def parameter(node: fx.Node, name: str) -> Any:
    """The node's constant "weight" or "bias", if it is a convolution and has one."""
    op = read(node, "conv")
    return op and constant_of(op.options[name])


def replace_parameters(node: fx.Node, **tensors: Tensor | None) -> None:
    if node.op == "call_module":
        module = node.meta["module"] = copy.copy(node.meta["module"])
        module._parameters = dict(module._parameters)
        for name, tensor in tensors.items():
            setattr(module, name, None if tensor is None else nn.Parameter(tensor, False))
        return
    for name, tensor in tensors.items():
        value = None
        if tensor is not None:
            with node.graph.inserting_before(node):
                value = node.graph.create_node("get_attr", f"{node.meta['scope']}.{name}")
            value.meta["constant"] = tensor
        position = ("input", "weight", "bias").index(name)
        if position < len(node.args):
            node.update_arg(position, value)
        else:
            node.update_kwarg(name, value)


def rank(node: fx.Node) -> int:
    """Of the result for a batch, though the example may be a single sample."""
    if node.op == "call_module":
        return int(node.meta["module"].weight.dim())
    return int(name_of(node).removeprefix("conv").removesuffix("d")) + 2
