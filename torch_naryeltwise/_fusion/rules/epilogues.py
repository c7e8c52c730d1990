"""`relu(norm(conv(x)) + residual)` becomes one call of cuDNN, where that is faster.

It is so in channels_last with channels in whole vectors. On an H200, depthwise convolutions took up
to 15 times as long that way, NCHW up to 2.7 times, and 18 or 36 channels up to 1.6 times.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..analysis.node_metadata import device_of, dtype_of, layout_of, shape_of
from ..analysis.op_table import read
from ..runtime.epilogue import ConvolutionEpilogue, Geometry
from ..runtime.layouts import is_like_channels_last
from ..runtime.sites import FusedSum, TermPlan
from . import convolutions
from .fusion_plan import Fusion, FusionPlan

# PyTorch for ROCm calls its GPUs CUDA devices too.
EPILOGUE_DEVICES = () if torch.version.hip else ("cuda",)
_VECTOR, _NARROWEST_GROUP, _IMAGE_CHANNELS = 8, 4, 3


def fuse_epilogues(plan: FusionPlan) -> None:
    for fusion in list(plan.fusions.values()):
        for place in range(len(fusion.operands)) if _is_rectified_sum(fusion) else ():
            if _take_convolution(plan, fusion, place):
                break


def _is_rectified_sum(fusion: Fusion) -> bool:
    """Of one or two whole maps, whose scales and biases are constants."""
    site, last = fusion.site, fusion.nodes[-1]
    if type(site) is not FusedSum or site.activation != "relu" or site.upsampled is not None:
        return False
    facts = {(shape_of(x), dtype_of(x)) for x in fusion.operands}
    return (
        device_of(last).type in EPILOGUE_DEVICES
        and facts == {(shape_of(last), site.dtype)}
        and site.dtype != torch.double
        and len(site.terms) == len(fusion.operands) <= 2
        and all(_is_affine_operand(term, place) for place, term in enumerate(site.terms))
    )


def _is_affine_operand(term: TermPlan, place: int) -> bool:
    """An int in a term is the index of an operand, and anything else is a constant."""
    has_constant_factors = type(term.scale) is not int and type(term.bias) is not int
    is_operand = type(term.x) is int and term.x == place
    return is_operand and has_constant_factors and term.activation is None and term.coeff == 1


def _take_convolution(plan: FusionPlan, fusion: Fusion, place: int) -> bool:
    conv, last = fusion.operands[place], fusion.nodes[-1]
    site: Any = fusion.site
    geometry = _geometry_of(conv, has_residual=len(site.terms) > 1)
    if geometry is None:
        return False
    (x,) = read(conv).operands  # type: ignore[union-attr]
    if not plan.aliasing.can_postpone([x], conv, last):
        return False
    # A residual's own scale and bias must be those of a second convolution, as in a projection.
    folds = {
        i: _fold(plan, fusion, i)
        for i, term in enumerate(site.terms)
        if i == place or term.scale is not None or term.bias is not None
    }
    found = {i: fold for i, fold in folds.items() if fold}
    if found.keys() != folds.keys():
        return False
    bias = torch.stack([bias for _, bias in found.values()]).sum(0).to(site.dtype)
    if not bias.isfinite().all():
        return False
    for i, (weight, _) in found.items():
        convolutions.replace_parameters(fusion.operands[i], weight=weight)
        site.terms[i] = site.terms[i]._replace(scale=None)
    site.overwrites_input = place == 0
    epilogue = ConvolutionEpilogue(found[place][0], bias, geometry, site, place)
    operands = [x if operand is conv else operand for operand in fusion.operands]
    nodes = [conv, *fusion.nodes]
    plan.keep(replace(fusion, site=epilogue, operands=operands, nodes=nodes, is_faster=True))
    return True


def _fold(plan: FusionPlan, fusion: Fusion, place: int) -> tuple[Tensor, Tensor] | None:
    conv = fusion.operands[place]
    term: TermPlan = fusion.site.terms[place]  # type: ignore[attr-defined]
    if len(conv.users) > 1 or not plan.sensitivity.may_rewrite(fusion.nodes[-1]):
        return None
    has_taken_bias = conv in fusion.biased_convolutions
    return convolutions.folded(conv, term.scale, term.bias, has_taken_bias, dtype_of(conv))


def _geometry_of(node: fx.Node, has_residual: bool) -> Geometry | None:
    """None unless the node is a convolution that gains by an epilogue."""
    conv = read(node, "conv")
    if conv is None or conv.options["geometry"] is None:
        return None
    geometry = Geometry(*conv.options["geometry"])
    width, group_width = shape_of(conv.options["weight"])[:2]
    has_vectors = group_width % (_VECTOR if geometry.groups == 1 else _NARROWEST_GROUP) == 0
    reads_image = (group_width, geometry.groups, has_residual) == (_IMAGE_CHANNELS, 1, False)
    is_fast = (has_vectors or reads_image) and width % _VECTOR == 0
    return geometry if is_fast and is_like_channels_last(layout_of(node)) else None
