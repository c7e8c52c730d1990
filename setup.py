"""Builds the extension against the installed torch, with the CUDA kernels if it can."""

import copy
import json
import os
import platform
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup

if torch.__version__ < "2.11.0.dev0":
    sys.exit(f"torch_naryeltwise needs torch 2.11 or later, but this is torch {torch.__version__}")

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "csrc"
# Objects that were compiled against another torch must not be reused.
BUILD = f"build/torch-{torch.__version__}"

sys.path.insert(0, str(ROOT / "tools"))
import cuda_toolkit  # noqa: E402


def say(message: str) -> None:
    print(f"torch_naryeltwise: {message}", file=sys.stderr, flush=True)


try:
    TOOLKIT, OBSTACLE = cuda_toolkit.find_toolkit(), ""
    os.environ["CUDA_HOME"] = str(TOOLKIT.nvcc.parents[1])
    if not cuda_toolkit.kernels_are_expected():
        os.environ["TORCH_CUDA_ARCH_LIST"] = cuda_toolkit.DEFAULT_ARCHITECTURES
except cuda_toolkit.NoToolkit as obstacle:
    OBSTACLE = str(obstacle)

# This reads CUDA_HOME on import.
from torch.utils import cpp_extension  # noqa: E402

# The warnings are those of ATen's headers. Python's own flags ask for debug information, which
# doubles the build's time.
CXX_FLAGS = ["-O2", "-ftree-vectorize", "-fopenmp-simd", "-g0", "-fvisibility=hidden", "-Wno-psabi"]
CXX_FLAGS += ["-Wno-unknown-pragmas", "-Wno-uninitialized", "-Wno-maybe-uninitialized"]
CXX_FLAGS += ["-Wno-unknown-warning-option"]
NVCC_FLAGS = ["-O3", "-Xcompiler=-fvisibility=hidden"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]


@dataclass
class Unit:
    """Files that are compiled as one, since torch's headers cost several seconds each time."""

    name: str
    files: list[Path]
    flags: list[str] = field(default_factory=list)


def files(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in SOURCES.glob(pattern))


def cpu_unit(instruction_set: str, flags: list[str]) -> Unit:
    defines = [f"-DCPU_CAPABILITY={instruction_set}", f"-DCPU_CAPABILITY_{instruction_set}"]
    return Unit(f"cpu_{instruction_set.lower()}", files("cpu/**/*.cpp"), flags + defines)


def units() -> list[Unit]:
    """In link order: of an inline function that several units hold, the linker keeps the first."""
    ops = [path for path in files("*/*.cpp") if path.parent.name not in ("backends", "plan")]
    ops += files("backends/no_cuda.cpp" if OBSTACLE else "backends/cuda_*.cpp")
    plans = files("plan/*.cpp") + ([] if OBSTACLE else files("cuda/**/*.cpp"))
    kernels = [] if OBSTACLE else files("cuda/**/*.cu")
    # The ops have no loops over elements, and -O2 would take half as long again to compile them.
    result = [Unit("ops", ops, ["-O1"]), Unit("plans", plans)]
    result += [Unit(f"cuda_{path.parents[1].name}_{path.stem}", [path]) for path in kernels]
    result.append(cpu_unit("DEFAULT", []))
    if platform.machine() == "x86_64":
        result += [cpu_unit("AVX2", AVX2_FLAGS), cpu_unit("AVX512", AVX512_FLAGS)]
    return result


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        if OBSTACLE and cuda_toolkit.kernels_are_expected():
            say(f"the CUDA kernels cannot be built, since {OBSTACLE}. {cuda_toolkit.cure()}")
            sys.exit(1)
        if OBSTACLE:
            say(f"building for the CPU only, since {OBSTACLE}")
        else:
            architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or "the visible GPUs"
            say(f"building the CUDA kernels for {architectures} with {TOOLKIT.nvcc}")
        super().run()
        record = {"torch": str(torch.__version__), "cuda": None if OBSTACLE else torch.version.cuda}
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        library.with_name("_build.json").write_text(json.dumps(record))

    def build_extension(self, extension: Extension) -> None:
        self.compiler.link_shared_object(
            self.compile_all(units(), extension),
            self.get_ext_fullpath(extension.name),
            libraries=extension.libraries,
            library_dirs=extension.library_dirs,
            target_lang="c++",
        )

    def finalize_options(self) -> None:
        super().finalize_options()
        # ninja knows which objects are current. setuptools would miss a change of flags.
        self.force = True

    def compile_all(self, units: list[Unit], extension: Extension) -> list[str]:
        start = time.monotonic()
        # Unlike os.cpu_count, torch leaves out the cores that this process may not use.
        workers = int(os.environ.get("MAX_JOBS") or torch.get_num_threads())
        # The longest jobs go first, so that no core is left waiting at the end.
        queue = sorted(units[::-1], key=lambda unit: not unit.name.startswith(("ops", "cpu_avx")))
        with ThreadPoolExecutor(workers) as pool:
            jobs = {pool.submit(self.compile_unit, unit, extension): unit.name for unit in queue}
            for done, job in enumerate(as_completed(jobs), 1):
                if job.exception():
                    pool.shutdown(cancel_futures=True)
                    cure = f" {cuda_toolkit.cure()}" if jobs[job].startswith("cuda") else ""
                    say(f"{jobs[job]} did not compile; the compiler's message is above.{cure}")
                    job.result()
                say(f"[{done}/{len(jobs)}] compiled {jobs[job]}, {time.monotonic() - start:.0f} s")
        objects = {name: job.result() for job, name in jobs.items()}
        return [objects[unit.name] for unit in units]

    def compile_unit(self, unit: Unit, extension: Extension) -> str:
        # An editable install would put its objects in a temporary folder, and compile all anew.
        folder = ROOT / BUILD / str(sys.implementation.cache_tag) / unit.name
        folder.mkdir(parents=True, exist_ok=True)
        source = folder / f"{unit.name}{unit.files[0].suffix}"
        text = "".join(f'#include "{file}"\n' for file in unit.files)
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        flags: Any = copy.deepcopy(extension.extra_compile_args)
        flags["cxx"] += [*unit.flags, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        # The CPU kernels need not be compiled again when the CUDA toolkit changes.
        own_headers = [str(SOURCES), *cpp_extension.include_paths()]
        (compiled,) = self.compiler.compile(
            [os.path.relpath(source, ROOT)],
            output_dir=str(folder),
            include_dirs=own_headers if unit.name.startswith("cpu") else extension.include_dirs,
            extra_postargs=flags,
        )
        return str(compiled)


def extension() -> Extension:
    make = cpp_extension.CppExtension if OBSTACLE else cpp_extension.CUDAExtension
    sources = {str(file.relative_to(ROOT)) for unit in units() for file in unit.files}
    result: Extension = make(
        "torch_naryeltwise._C",
        sorted(sources),
        include_dirs=[str(SOURCES), *([] if OBSTACLE else TOOLKIT.include_dirs)],
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
    )
    if not OBSTACLE:
        # PyPI's runtime has no libcudart.so without a version in its name.
        result.libraries[result.libraries.index("cudart")] = f":libcudart.so.{TOOLKIT.version[0]}"
        result.library_dirs += TOOLKIT.library_dirs
    return result


setup(
    ext_modules=[extension()],
    # A build works with this release alone.
    install_requires=[f"torch=={torch.__version__.partition('+')[0]}", "numpy"],
    cmdclass={"build_ext": Build},
    options={"build": {"build_base": BUILD}},
)
