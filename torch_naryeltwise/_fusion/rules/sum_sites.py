"""Decides what a finished sum becomes: part of a convolution's weights, or a site."""

from typing import Any

import torch
from torch import Tensor, fx

from ..._activations import Activation
from ..analysis.aliasing import is_read_only_by
from ..analysis.node_metadata import device_of, dtype_of, records_gradients, shape_of
from ..analysis.nodes import calls_of
from ..analysis.op_table import read
from ..runtime.sites import FusedSum, Shortcut, TermPlan
from . import convolutions
from .algebra import Sum, Term
from .fusion_plan import Fusion, FusionPlan

# Alone and on large tensors, PyTorch takes at least a seventh longer for these than we do on CUDA,
# and about twice as long or longer on the CPU.
_SLOW_ACTIVATIONS = {
    "cpu": ("tanh", "sigmoid", "silu", "mish", "gelu_tanh"),
    "cuda": ("mish", "gelu", "gelu_tanh"),
}


def settle(plan: FusionPlan, total: Sum) -> None:
    if not _fold_into_convolution(plan, total):
        plan.add(_fusion(total))


def _fold_into_convolution(plan: FusionPlan, total: Sum) -> bool:
    """Only where that saves a call. Beside an activation or an add the scale costs nothing, and
    the weights are not rounded again."""
    term, *others = total.terms
    conv, last = term.x, total.nodes[-1]
    if not read(conv, "conv") or others or total.activation or not term.is_affine_in_constants():
        return False
    assert isinstance(conv, fx.Node)
    if not is_read_only_by(conv, total.nodes[0]) or not plan.sensitivity.may_rewrite(last):
        return False
    if (shape_of(conv), dtype_of(conv)) != (shape_of(last), dtype_of(last)):
        return False
    fold = convolutions.folded(conv, term.scale, term.bias, bool(total.biased_convolutions))
    if fold is None:
        return False
    weight, bias = fold
    convolutions.replace_parameters(conv, weight=weight, bias=bias.to(weight.dtype).contiguous())
    plan.folds.append((list(total.nodes), conv))
    return True


def _fusion(total: Sum) -> Fusion:
    node, operands = total.nodes[-1], total.operands()
    dtype = torch.promote_types(dtype_of(node), torch.float32)

    def refer(factor: Any) -> Any:
        if isinstance(factor, Tensor):
            return factor.to(dtype)
        return operands.index(factor) if isinstance(factor, fx.Node) else factor

    def lay_out(term: Term) -> TermPlan:
        # The op takes a 0-D CPU tensor as a number, which has no say in the result's type.
        is_number = isinstance(term.x, float)
        x = torch.tensor(term.x, dtype=dtype, device="cpu") if is_number else refer(term.x)
        return TermPlan(
            x, refer(term.scale), refer(term.bias), briefly(term.activation), term.coeff
        )

    terms, activation = [lay_out(term) for term in total.terms], briefly(total.activation)
    site = FusedSum(terms, activation)
    if total.is_shortcut:
        site = Shortcut(terms, activation, [shape_of(term.x)[1] for term in total.terms])  # type: ignore[arg-type]
    calls = sum(len(calls_of(n)) for n in total.nodes) + len(total.biased_convolutions)
    # PyTorch's own kernels reach the speed of memory only without broadcasting.
    has_constants = any(isinstance(x, Tensor) for term in terms for x in (term.scale, term.bias))
    broadcasts = has_constants or any(shape_of(x) != shape_of(node) for x in operands)
    # On the CPU, the backward pass of a single call is no faster than PyTorch's.
    gains_alone = broadcasts and not (records_gradients(node) and device_of(node).type == "cpu")
    gains_alone |= _is_slow_in_pytorch(total.activation, node)
    nodes, biased = list(total.nodes), list(total.biased_convolutions)
    fusion = Fusion(site, operands, nodes, biased, calls > 1 or gains_alone)
    # Behind a ReLU the op saves its result. Any other activation's input is computed again.
    needs_sum = total.activation is not None and total.activation.name != "relu"
    recomputed = tuple(term for term in total.terms if needs_sum or term.activation)
    fusion.also_saves = Sum(recomputed).operands()
    return fusion


def _is_slow_in_pytorch(activation: Activation | None, node: fx.Node) -> bool:
    if activation is None or records_gradients(node) or dtype_of(node) == torch.double:
        return False
    return activation.name in _SLOW_ACTIVATIONS[device_of(node).type]


def briefly(activation: Activation | None) -> str | Activation | None:
    """The wrappers take a name fastest."""
    return activation.name if activation and not activation.parameters else activation
