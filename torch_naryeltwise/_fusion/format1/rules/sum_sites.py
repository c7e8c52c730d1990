"""Decides what a finished sum becomes: part of a convolution's weights, or a site."""

from typing import Any

import torch
from torch import Tensor, fx

from ...._activations import Activation
from .. import convolutions
from ..algebra import Sum, Term
from ..aliasing import readers
from ..draft import Draft, Fusion
from ..facts import shape_of
from ..nodes import calls_of, site_types
from ..sites import FusedSum, Reference, Shortcut, TermLayout
from ..spellings import read

# For a weight's largest element, so that the model can still be converted by `.half()`.
_FLOAT16_SAFE = (2**-10, 2**15)


def settle(draft: Draft, total: Sum) -> None:
    if not _fold_into_convolution(draft, total):
        draft.add(_fusion(total))


def _fold_into_convolution(draft: Draft, total: Sum) -> bool:
    """Only where that saves a call. Beside an activation or an add the scale costs nothing, and
    the weights are not rounded again."""
    term, *others = total.terms
    conv, weight = term.x, convolutions.parameter(term.x, "weight")
    if weight is None or others or total.activation or not term.is_affine_in_constants():
        return False
    op = read(conv, "conv")
    has_other_bias = op and op.options["bias"] is not None and not total.biased_convolutions
    if has_other_bias or readers(conv) != [total.nodes[0]] or total.types != (conv,):
        return False
    channels = (weight.shape[0], *[1] * (weight.dim() - 2))
    term = term.times(1.0)
    factors: Any = term.scale, 0.0 if term.bias is None else term.bias
    scale, bias = (torch.as_tensor(x, dtype=torch.double, device=weight.device) for x in factors)
    if any(
        torch.broadcast_shapes(x.shape, channels)[-len(channels) :] != channels
        or x.numel() > channels[0]
        for x in (scale, bias)
    ):
        return False
    if shape_of(conv) != shape_of(total.nodes[-1]):
        return False
    scale, bias = (x.flatten().expand(channels[0]) for x in (scale, bias))
    folded = torch.empty_like(weight).copy_(weight * scale.view(*channels, 1))
    if not _FLOAT16_SAFE[0] < folded.abs().max() < _FLOAT16_SAFE[1]:
        return False
    convolutions.replace_parameters(conv, weight=folded, bias=bias.to(weight.dtype).contiguous())
    draft.folds.append((list(total.nodes), conv))
    return True


def _fusion(total: Sum) -> Fusion:
    node, operands = total.nodes[-1], total.operands()
    dtype = torch.promote_types(node.meta["floats"].dtype, torch.float32)
    constants: dict[str, Tensor] = {}

    def refer(factor: Any, name: str) -> Reference:
        if isinstance(factor, Tensor):
            constants[name] = factor.to(dtype, copy=True)
            return name
        return operands.index(factor) if isinstance(factor, fx.Node) else factor

    def lay_out(i: int, term: Term) -> TermLayout:
        if term.is_affine_in_constants() and term.scale is not None:
            term = term.times(1.0)
        scale, bias = refer(term.scale, f"scale{i}"), refer(term.bias, f"bias{i}")
        return TermLayout(
            operands.index(term.x), scale, bias, _briefly(term.activation), term.coeff
        )

    terms = [lay_out(i, term) for i, term in enumerate(total.terms)]
    site = (Shortcut if total.is_shortcut else FusedSum)(
        terms, _briefly(total.activation), constants, *site_types(total.types, operands)
    )
    calls = sum(len(calls_of(n)) for n in total.nodes) + len(total.biased_convolutions)
    # PyTorch's own kernels reach the speed of memory only without broadcasting.
    broadcasts = bool(constants) or any(shape_of(x) != shape_of(node) for x in operands)
    return Fusion(
        site, operands, list(total.nodes), list(total.biased_convolutions), calls > 1 or broadcasts
    )


def _briefly(activation: Activation | None) -> str | Activation | None:
    """The wrappers take a name fastest."""
    return activation.name if activation and not activation.parameters else activation
