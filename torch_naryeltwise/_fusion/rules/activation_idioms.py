"""Finds activations that models spell in several calls, and leaves one node for each."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import fx

from ..._activations import Activation
from ..analysis.node_metadata import dtype_of, floats, records_gradients
from ..analysis.nodes import condense, constant_of, is_sole_use
from ..analysis.op_table import name_of, read
from .fusion_plan import FusionPlan

# x * outer(inner(x))
_SELF_GATED: dict[tuple[Activation | str, ...], Callable[..., Any]] = {
    (Activation("sigmoid"),): F.silu,
    (Activation("hardsigmoid"),): F.hardswish,
    (Activation("tanh"), "softplus"): F.mish,
}


def recognize_hard_activations(plan: FusionPlan) -> None:
    """`relu6(x + 3) / 6` and `x * relu6(x + 3) / 6`."""
    for node in list(plan.graph.nodes):
        division = read(node, "div")
        if division is None or division.operands[1] != 6:
            continue
        top = division.operands[0]
        product = read(top, "mul")
        spellings: list[Any] = [(top, top)]
        if product and not product.in_place:
            spellings = [product.operands, product.operands[::-1]]
        for factor, clipped in spellings:
            clip = read(clipped, "activation")
            if clip is None or clip.options["activation"] != Activation("relu6"):
                continue
            add = read(clip.operands[0], "add")
            if add is None or add.in_place or (add.operands[1], add.options["alpha"]) != (3, 1):
                continue
            x, nodes = add.operands[0], [*dict.fromkeys([clip.operands[0], clipped, top, node])]
            is_chain = all(map(is_sole_use, nodes, nodes[1:])) and (not product or factor is x)
            if is_chain and can_condense(plan, x, nodes):
                condense(nodes, F.hardswish if product else F.hardsigmoid, x)
                break


def recognize_self_gating(plan: FusionPlan) -> None:
    """`x * sigmoid(x)`, `x * hardsigmoid(x)` and `x * tanh(softplus(x))`."""
    for node in list(plan.graph.nodes):
        product = read(node, "mul")
        if product is None or not floats(node):
            continue
        if product.in_place and not plan.aliasing.is_private(product.operands[0], node):
            continue
        for x, gate in (product.operands, product.operands[::-1]):
            nodes = [node]
            steps: list[Activation | str] = []
            while (
                gate is not x and len(steps) < 2 and (step := read(gate, "activation", "softplus"))
            ):
                if step.in_place or not is_sole_use(gate, nodes[0]):
                    break
                nodes.insert(0, gate)
                steps.append(step.options.get("activation", step.kind))
                (gate,) = step.operands
            function = _SELF_GATED.get(tuple(steps))
            if gate is x and function and can_condense(plan, x, nodes):
                condense(nodes, function, x)
                break


def recognize_single_slopes(plan: FusionPlan) -> None:
    """A PReLU with one constant slope is a leaky ReLU."""
    for node in plan.graph.nodes:
        if name_of(node) != "prelu" or len(node.args) != 2 or not all(map(floats, node.args)):
            continue
        x, weight = node.all_input_nodes[0], constant_of(node.args[1])
        if weight is not None and weight.numel() == 1 and can_condense(plan, x, [node]):
            condense([node], F.leaky_relu, x, float(weight.to(dtype_of(node))))


def can_condense(plan: FusionPlan, x: fx.Node, nodes: list[fx.Node]) -> bool:
    """Autocast may widen a step, which the single activation would not. And that activation's
    backward pass needs `x`, where the steps' may not."""
    return (
        floats(x) is not None
        and dtype_of(x) == dtype_of(nodes[-1])
        and plan.sensitivity.may_round_once(nodes[-1])
        and plan.aliasing.can_postpone([x], nodes[0], nodes[-1])
        and not (records_gradients(nodes[-1]) and plan.aliasing.may_change_after(x, nodes[-1]))
    )
