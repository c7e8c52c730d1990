"""A peer of `fuse`: eager PyTorch with batch norms folded into the convolutions before them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from .zoo import batch_norms


@torch.no_grad()
def fold_batch_norms(model: nn.Module, images: Tensor) -> nn.Module:
    """Takes each batch norm for its convolution's only reader, so the result needs checking."""
    folded = copy.deepcopy(model)
    makers: dict[Tensor, Any] = {}
    pairs: dict[Any, Any] = {}
    convolutions = [module for module in folded.modules() if type(module) is nn.Conv2d]
    hooks = [m.register_forward_hook(lambda m, _, y: makers.update({y: m})) for m in convolutions]
    for norm in batch_norms(folded):
        hooks.append(
            norm.register_forward_hook(lambda m, x, _: pairs.update({m: makers.get(x[0])}))
        )
    folded(images)
    for hook in hooks:
        hook.remove()
    for name, norm in list(folded.named_modules()):
        if conv := pairs.get(norm):
            statistics = norm.running_mean, norm.running_var, norm.eps
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, *statistics, norm.weight, norm.bias
            )
            folded.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's have one
    return folded
