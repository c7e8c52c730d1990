"""The `fuse` of release 0.1."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import _arguments
from .copying import copy_of
from .examples import Example, run
from .pieces import fuse_module
from .report import Report
from .state import restored_state
from .wrappers import FusedModel


def fuse(model: nn.Module, example_inputs: tuple[Any, ...]) -> nn.Module:
    """A faster copy of `model` for inference, with its elementwise chains in this package's ops.

    `model` is in eval mode and stays as it is. `model(*example_inputs)` shows what it computes, and
    checks the copy, which then takes other batch and image sizes too.
    """
    if not isinstance(model, nn.Module):
        raise _arguments.wrong_type("fuse", "model", "an nn.Module", model)
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    example = Example(tuple(_arguments.sequence("fuse", "example_inputs", example_inputs)), {})
    for name, module in model.named_modules():
        if module.training:
            culprit = f"its submodule {name}" if name else "the model"
            raise ValueError(f"fuse: {culprit} is in training mode; call model.eval() first")

    report = Report()
    # Inference tensors have no version counters, by which writes are found.
    with torch.inference_mode(False), torch.no_grad():
        own = copy_of(model)
        with restored_state(model) as reached:
            expected = run(own, example, own)
        if reached:
            raise ValueError(
                f"fuse: a copy of the model would change {reached[0]} in the original, perhaps "
                "through a global name in a hook"
            )
        return FusedModel(fuse_module(own, "", [example], [expected], report), str(report))
