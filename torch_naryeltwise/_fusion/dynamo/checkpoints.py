"""Turns Dynamo's tag for activation checkpointing back into a call of `checkpoint`.

The tag is meant for AOTAutograd. Run as it is, it would keep all activations, and would update a
batch norm's statistics once where eager PyTorch does so twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from ..graph.notes import notes

Rewrite = Callable[[fx.GraphModule, Sequence[bool]], Callable[..., Any]]


def restore_checkpoints(module: fx.GraphModule, graph: fx.Graph, rewrite: Rewrite) -> None:
    tag = torch.ops.higher_order.tag_activation_checkpoint
    for node in graph.find_nodes(op="call_function", target=tag):
        attribute, *inputs = node.args
        body = getattr(module, attribute.target)
        weights = [isinstance(x, fx.Node) and notes(x).is_weight for x in inputs]
        # A selective policy names PyTorch's ops, so it must go on seeing those.
        policy = body.meta.get("_checkpoint_context_fn")
        function = body.forward if policy else rewrite(body, weights)
        options = {**node.kwargs, "context_fn": policy} if policy else dict(node.kwargs)
        node.target, node.args, node.kwargs = (
            _Checkpoint(function, weights, options),
            tuple(inputs),
            {},
        )
        if not attribute.users:
            graph.erase_node(attribute)


class _Checkpoint:
    """Dynamo has made arguments of the weights that the body uses.

    `checkpoint` checks the versions of its arguments, which a batch norm's counter would fail. So
    the weights go around it again, except where the reentrant kind must pass their gradients on.
    """

    __name__ = "checkpoint"

    def __init__(
        self, function: Callable[..., Any], weights: Sequence[bool], options: dict[str, Any]
    ) -> None:
        self._function, self._weights, self._options = function, weights, options

    def __call__(self, *inputs: Any) -> Any:
        is_reentrant = self._options.get("use_reentrant") is not False
        bypassing = {
            i: x
            for i, x in enumerate(inputs)
            if self._weights[i] and not (is_reentrant and x.requires_grad)
        }
        count = len(inputs)

        def run(*others: Any) -> Any:
            rest = iter(others)
            return self._function(
                *[bypassing[i] if i in bypassing else next(rest) for i in range(count)]
            )

        return checkpoint(
            run, *[x for i, x in enumerate(inputs) if i not in bypassing], **self._options
        )
