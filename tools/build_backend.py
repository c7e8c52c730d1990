"""setuptools' build back end, with the user's own torch visible in pip's isolated environment.

As a build requirement, torch would be downloaded again, perhaps in a release that the user lacks.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# pip hides the user's packages by environment variables, which -E ignores.
_SHOW_PATH = [sys.executable, "-E", "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
sys.path += json.loads(subprocess.check_output(_SHOW_PATH).splitlines()[-1])


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if find_spec("torch") else ["torch>=2.11,<2.15", "numpy"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
