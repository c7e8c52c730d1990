"""Builds the extension against the installed torch, with the CUDA kernels if it can."""

import copy
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import torch
from setuptools import Extension, setup

if torch.__version__ < "2.11.0.dev0":
    sys.exit(f"torch_naryeltwise needs torch 2.11 or later, but this is torch {torch.__version__}")

ROOT = Path(__file__).resolve().parent


def find_cuda_home() -> str | None:
    """The toolkit's root, as nvcc reports it: torch guesses wrongly if nvcc is a wrapper script."""
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        return None
    report = subprocess.run([nvcc, "--dryrun", "-c", "probe.cu"], capture_output=True, text=True)
    top = re.search(r"^#\$ TOP=(.+)$", report.stderr, re.MULTILINE)
    return home or (os.path.normpath(top[1]) if top else None)


CUDA_HOME = find_cuda_home() if torch.version.cuda else None
if CUDA_HOME:
    os.environ["CUDA_HOME"] = CUDA_HOME
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0+PTX")
else:
    reason = "nvcc was not found" if torch.version.cuda else "this torch has no CUDA"
    print(f"torch_naryeltwise: building for the CPU only, since {reason}", file=sys.stderr)

# This reads CUDA_HOME on import.
from torch.utils import cpp_extension  # noqa: E402

# Warnings that only the headers of ATen and of the intrinsics raise.
QUIET = ["-Wno-psabi", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized", "-Wno-uninitialized"]
# at::parallel_for is serial without OpenMP. Python's own flags ask for debug information, which
# doubles the build's time.
CXX_FLAGS = ["-O2", "-ftree-vectorize", "-g0", "-fopenmp", "-fvisibility=hidden", *QUIET]
CXX_FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))
NVCC_FLAGS = ["-O3", "-Xcompiler=-fvisibility=hidden"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mno-avx256-split-unaligned-load"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
# In link order: of an inline function that several of them hold, the linker keeps the first.
INSTRUCTION_SETS = {"AVX2": AVX2_FLAGS, "AVX512": AVX512_FLAGS}


def files(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in (ROOT / "csrc").glob(pattern))
    return sorted(path.relative_to(ROOT).as_posix() for path in found)


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        # A folder's C++ files are compiled as one, since torch's headers cost 10 s each time.
        folders: dict[str, list[str]] = {}
        for source in map(str, extension.sources):
            folder = Path(source).parts[1]
            unit = folder if folder in ("cpu", "cuda", "python") else "ops"
            folders.setdefault(unit, []).append(source)
        units = {name: self.unit(name, sources) for name, sources in folders.items()}
        cuda_kernels = [source for source in folders.get("cuda", []) if source.endswith(".cu")]
        whole = copy.copy(extension)
        whole.sources = [*units.values(), *cuda_kernels]
        whole.depends = [*extension.depends, *map(str, extension.sources)]
        if platform.machine() == "x86_64":
            with ThreadPoolExecutor() as pool:
                objects = pool.map(self.compile_for, INSTRUCTION_SETS, repeat(units["cpu"]))
                whole.extra_objects = list(objects)
        super().build_extension(whole)

    def unit(self, name: str, sources: list[str]) -> str:
        path = Path(self.build_temp, f"{name}.cpp")
        text = "".join(f'#include "{ROOT / file}"\n' for file in sources if file.endswith(".cpp"))
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return str(path)

    def compile_for(self, instruction_set: str, source: str) -> str:
        defines = [f"-DCPU_CAPABILITY={instruction_set}", f"-DCPU_CAPABILITY_{instruction_set}"]
        (compiled,) = self.compiler.compile(
            [source],
            output_dir=os.path.join(self.build_temp, instruction_set),
            include_dirs=self.extensions[0].include_dirs,
            extra_postargs=CXX_FLAGS + INSTRUCTION_SETS[instruction_set] + defines,
        )
        return str(compiled)

    def run(self) -> None:
        super().run()
        record = {
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if CUDA_HOME else None,
        }
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        library.with_name("_build.json").write_text(json.dumps(record))


def extension() -> Extension:
    stand_in = files("backends/no_cuda.cpp")
    cuda_sources = files("backends/cuda_*.cpp", "cuda/**/*.cpp", "cuda/**/*.cu")
    sources = [path for path in files("**/*.cpp") if path not in stand_in + cuda_sources]
    make = cpp_extension.CUDAExtension if CUDA_HOME else cpp_extension.CppExtension
    result: Extension = make(
        "torch_naryeltwise._C",
        sources + (cuda_sources if CUDA_HOME else stand_in),
        include_dirs=[str(ROOT / "csrc")],
        depends=files("**/*.h", "**/*.cuh"),
        define_macros=[("CPU_CAPABILITY", "DEFAULT")],
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        extra_link_args=["-fopenmp"],
    )
    return result


setup(
    ext_modules=[extension()],
    # A build works with this release alone.
    install_requires=[f"torch=={torch.__version__.partition('+')[0]}", "numpy"],
    cmdclass={"build_ext": Build},
    # Objects that were compiled against another torch must not be reused.
    options={"build": {"build_base": f"build/torch-{torch.__version__}"}},
)
