"""Runs a graph on an example, and notes on each node what it gave and whether it wrote."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from .nodes import TensorFacts
from .tracing import AUGMENTED

_PLAIN_VALUES = (int, float, str, type(None), torch.Size, torch.dtype, torch.device)


class Observer(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "get_attr":
            return _note_result(n, n.meta["constant"])
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if n.op == "call_function" and n.target in AUGMENTED:
            _spell_out_augmented(n, args[0])
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        versions = [x._version for x in inputs]
        result = n.meta["module"](*args, **kwargs) if n.op == "call_module" else super().run_node(n)
        n.meta["writes"] = versions != [x._version for x in inputs]
        return _note_result(n, result)


def _spell_out_augmented(node: fx.Node, target: object) -> None:
    """torch.fx would write `a += b` as it is, which changes the variable of an integer too."""
    name = AUGMENTED[node.target]
    if hasattr(type(target), f"__i{name}__"):
        node.op, node.target = "call_method", f"__i{name}__"
    else:
        node.target = getattr(operator, f"__{name}__")


def _note_result(node: fx.Node, result: Any) -> Any:
    if type(result) in (Tensor, nn.Parameter):
        is_ordinary = result.layout == torch.strided and not result.is_nested
        if is_ordinary and result.is_floating_point() and result.element_size() > 1:
            dims = (d for d, size in enumerate(result.shape) if size > 1)
            order = tuple(sorted(dims, key=result.stride().__getitem__))
            node.meta["floats"] = TensorFacts(result.shape, result.dtype, result.device, order)
    elif node.op != "output" and all(isinstance(x, _PLAIN_VALUES) for x in tree_leaves(result)):
        node.meta["value"] = result
    return result
