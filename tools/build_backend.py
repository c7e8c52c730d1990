"""setuptools' build back end, with the user's own torch visible in an isolated build.

As a build requirement, torch would be downloaded again, perhaps in a release that the user lacks.
"""

import os
import shutil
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

_TORCH = ["torch>=2.11,<2.15", "numpy"]

# A build without isolation sees torch already, and may lack the psutil that this needs.
if not find_spec("torch"):
    import user_environment

    sys.path += user_environment.search_path()


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    return [] if find_spec("torch") else _TORCH


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if not find_spec("torch"):
        # PyPI's torch requires cuda-toolkit at its own version, so the installer matches the two.
        may_need_nvcc = os.environ.get("TORCH_CUDA_ARCH_LIST") or shutil.which("nvidia-smi")
        return _TORCH + (["cuda-toolkit[nvcc,nvvm,crt,cccl]"] if may_need_nvcc else [])
    import cuda_toolkit

    if cuda_toolkit.kernels_are_expected() and (requirement := cuda_toolkit.nvcc_requirement()):
        try:
            cuda_toolkit.find_toolkit()
        except cuda_toolkit.NoToolkit:
            return [requirement]
    return []


get_requires_for_build_editable = get_requires_for_build_wheel
