"""Finds an nvcc that fits the installed torch, or says how to get one.

Run as a script, it succeeds if the CUDA kernels are expected on this machine.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

# CMakeLists.txt has the same list. Later GPUs compile the PTX when they first load it.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
# Earlier releases limit a kernel's arguments to 4 KB.
OLDEST_NVCC = (12, 1)
CPU_BUILD = "To build for the CPU only, set CUDA_HOME=none."


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, ...]
    include_dirs: list[str]
    library_dirs: list[str]
    architectures: list[str]  # such as "90"


class NoToolkit(Exception):
    """The CUDA kernels cannot be built. The message says why."""


def kernels_are_refused() -> bool:
    return os.environ.get("CUDA_HOME", "").lower() == "none"


def kernels_are_expected() -> bool:
    """Whether a build without the CUDA kernels would be a surprise."""
    asked = bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    return not kernels_are_refused() and (asked or torch.cuda.is_available())


def nvcc_requirement() -> str | None:
    """NVIDIA's nvcc on PyPI, at torch's CUDA version. The wheels of CUDA 12 have none."""
    if torch.version.cuda is None or torch.version.cuda.startswith("12."):
        return None
    # nvcc's own requirements name no versions, and a newer nvvm writes PTX that it cannot read.
    return f"cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={torch.version.cuda}.*"


def find_toolkit() -> Toolkit:
    if kernels_are_refused():
        raise NoToolkit("CUDA_HOME is none")
    if torch.version.cuda is None:
        raise NoToolkit(f"torch {torch.__version__} has no CUDA")
    objections = []
    for nvcc in _candidates():
        try:
            return _checked(_describe(nvcc), torch.version.cuda)
        except NoToolkit as objection:
            objections.append(f"{nvcc} {objection}")
    raise NoToolkit(", and ".join(objections) or "nvcc was not found")


def cure() -> str:
    if torch.version.cuda is None:
        return f"Install a CUDA build of torch. {CPU_BUILD}"
    if requirement := nvcc_requirement():
        return f'Install nvcc with: pip install "{requirement}". {CPU_BUILD}'
    return (
        f"Install nvcc {torch.version.cuda} and put it on PATH, for example with: conda install "
        f"-c conda-forge cuda-nvcc={torch.version.cuda}. {CPU_BUILD}"
    )


def _candidates() -> Iterator[str]:
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    folders += [str(folder) for path in sys.path for folder in Path(path).glob("nvidia/cu*/bin")]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    # nvcc finds its other parts only if it is not called through a link. ccache needs its link.
    real = (path if (path := os.path.realpath(nvcc)).endswith("/nvcc") else nvcc for nvcc in found)
    yield from dict.fromkeys(real)


def _describe(nvcc: str) -> Toolkit:
    """Asks nvcc itself, since NVIDIA, PyPI, conda and Debian each lay a toolkit out differently."""

    def ask(*options: str) -> str:
        answer = subprocess.run([nvcc, *options], capture_output=True, text=True)
        return answer.stdout + answer.stderr

    version = re.search(r"release (\d+)\.(\d+)", ask("--version"))
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", ask("--dryrun", "-c", "probe.cu"), re.M))
    if version is None or "_HERE_" not in settings:
        raise NoToolkit("does not run")

    def folders(setting: str, flag: str) -> list[str]:
        words = shlex.split(settings.get(setting, ""))
        return [os.path.normpath(word[2:]) for word in words if word.startswith(flag)]

    programs = Path(settings["_HERE_"])
    return Toolkit(
        programs / "nvcc",
        tuple(map(int, version.groups())),
        folders("INCLUDES", "-I"),
        [*folders("LIBRARIES", "-L"), str(programs.parent / "lib")],
        re.findall(r"compute_(\d+)", ask("--list-gpu-arch")),
    )


def _checked(toolkit: Toolkit, torch_cuda: str) -> Toolkit:
    release = ".".join(map(str, toolkit.version))
    if toolkit.version[0] != int(torch_cuda.partition(".")[0]) or toolkit.version < OLDEST_NVCC:
        raise NoToolkit(f"is release {release}, which does not fit torch's CUDA {torch_cuda}")
    for major, minor in _wanted_architectures():
        if f"{major}{minor}" not in toolkit.architectures:
            raise NoToolkit(f"is release {release}, which cannot compile for sm_{major}{minor}")
    return toolkit


def _wanted_architectures() -> list[tuple[int, int]]:
    if asked := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", asked)]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_capability(device) for device in range(count)]


if __name__ == "__main__":
    sys.exit(not kernels_are_expected())
