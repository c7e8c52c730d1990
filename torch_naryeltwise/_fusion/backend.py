"""The `torch.compile` back end. pyproject.toml and pickles of compiled models name it here."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .dynamo.compiling import compile_module
from .report import Report

_LOGGER = logging.getLogger("torch_naryeltwise")


def naryeltwise(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    if settings:
        warnings.warn(f"the naryeltwise back end ignores {' and '.join(settings)}", stacklevel=2)
    report = Report()
    function = compile_module(module, report, weights=None)
    _LOGGER.info("%s", report)
    return function
