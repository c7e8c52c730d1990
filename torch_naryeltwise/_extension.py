"""Loads the compiled extension, which registers the ops."""

import json
from pathlib import Path

import torch

_REBUILD = "pip install --force-reinstall --no-deps ."

try:
    BUILD: dict[str, str | None] = json.loads(Path(__file__).with_name("_build.json").read_text())
except FileNotFoundError:
    raise ImportError(
        f"{Path(__file__).parent} holds torch_naryeltwise's sources, but no build. Import it from "
        "outside the source folder, or build it in place: pip install -e ."
    ) from None

# Under another torch the library would fail on a missing symbol, or worse, load.
if BUILD["torch"] != str(torch.__version__):
    raise ImportError(
        f"torch_naryeltwise was built against torch {BUILD['torch']}, but this is torch "
        f"{torch.__version__}. Rebuild it from its source folder: {_REBUILD}\n"
        f"Add -e if this build, {Path(__file__).parent}, is inside that folder."
    )

from . import _C as native  # noqa: E402

__all__ = ["BUILD", "native"]
