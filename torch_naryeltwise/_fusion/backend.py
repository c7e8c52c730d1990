"""The `torch.compile` back end. pyproject.toml and pickles of compiled models name it here."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import fx

from .dynamo.compiling import Compiled
from .dynamo.replaying import LOGGER
from .graph.codegen import Function


def naryeltwise(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Function:
    is_requested = str(settings.get("mode")).lower() == "reduce-overhead"
    if ignored := [name for name in settings if name != "mode" or not is_requested]:
        hint = 'its only setting is mode="reduce-overhead"'
        names = " and ".join(ignored)
        warnings.warn(f"the naryeltwise back end ignores {names}; {hint}", stacklevel=2)
    compiled = Compiled(module, cuda_graphs=is_requested or None, has_unseen_readers=True)
    compiled.report.replayed += [] if compiled.is_replayed() else compiled.describe_replays()
    LOGGER.info("%s", compiled.report)
    function = compiled.function
    return lambda *inputs: function(*inputs)  # Dynamo wants a plain function.
