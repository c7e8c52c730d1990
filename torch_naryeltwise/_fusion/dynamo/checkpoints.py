"""Turns Dynamo's tag for activation checkpointing back into a call of `checkpoint`.

The tag is meant for AOTAutograd. Run as it is, it would keep all activations, and would update a
batch norm's statistics once where eager PyTorch does so twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from ..graph.notes import notes
from ..replay.gpu import is_capturing_privately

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
        node.target = partial(_checkpoint, function, weights, options)
        node.target.__name__, node.args, node.kwargs = "checkpoint", tuple(inputs), {}
        if not attribute.users:
            graph.erase_node(attribute)


def _checkpoint(function: Any, weights: list[bool], options: dict[str, Any], *inputs: Any) -> Any:
    """Dynamo has made arguments of the weights that the body uses.

    `checkpoint` checks the versions of its arguments, which a batch norm's counter would fail. So
    the weights go around it again, except where the reentrant kind must pass their gradients on.
    """
    is_reentrant, count = options.get("use_reentrant") is not False, len(inputs)
    bypassing = {
        i: x for i, x in enumerate(inputs) if weights[i] and not (is_reentrant and x.requires_grad)
    }

    if is_capturing_privately():  # The generator's state can be neither used nor read there.
        options = options | {"preserve_rng_state": False}

    def run(*others: Any) -> Any:
        rest = iter(others)
        return function(*[bypassing[i] if i in bypassing else next(rest) for i in range(count)])

    return checkpoint(run, *[x for i, x in enumerate(inputs) if i not in bypassing], **options)
