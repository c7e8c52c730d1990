"""How the build finds torch and nvcc, short of compiling. Shell scripts stand in for nvcc."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import build_backend
import cuda_toolkit
import psutil
import pytest
import torch

import torch_naryeltwise as ne
from torch_naryeltwise._extension import BUILD

ROOT = Path(__file__).parents[1]
REQUIREMENT = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.*"


def fake_nvcc(folder, release="13.0", here=None, settings="", architectures=(75, 80, 90, 100)):
    folder.mkdir(parents=True)
    (folder / "nvcc").write_text(
        f"""#!/bin/sh
        case $1 in
        --version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;
        --dryrun) printf '#$ _HERE_={here or folder}\\n{settings}' >&2 ;;
        --list-gpu-arch) echo {" ".join(f"compute_{number}" for number in architectures)} ;;
        esac"""
    )
    (folder / "nvcc").chmod(0o755)
    return folder


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with a CUDA 13 torch and no GPU, whose toolkit is `tmp_path`."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    return tmp_path


def test_condas_headers_and_libraries_are_under_targets(machine):
    top = machine / "bin/../targets/x86_64-linux"
    settings = f'#$ TOP={top}\\n#$ INCLUDES="-I{top}/include"\\n#$ LIBRARIES= "-L{top}/lib"\\n'
    fake_nvcc(machine / "bin", settings=settings)
    toolkit = cuda_toolkit.find_toolkit()
    assert toolkit.nvcc == machine / "bin/nvcc"
    assert toolkit.include_dirs == [str(top.resolve() / "include")]
    assert toolkit.library_dirs[0] == str(top.resolve() / "lib")


def test_debians_nvcc_is_a_wrapper_that_reports_no_top(machine, monkeypatch):
    real = machine / "lib/nvidia-cuda-toolkit/bin"
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv("PATH", str(fake_nvcc(machine / "bin", here=real)))
    assert cuda_toolkit.find_toolkit().nvcc == real / "nvcc"


@pytest.mark.parametrize("release", [None, "12.9"])
def test_a_missing_or_older_nvcc_is_fetched_and_then_found(machine, release):
    if release:
        fake_nvcc(machine / "bin", release)
    assert build_backend.get_requires_for_build_wheel() == [REQUIREMENT]
    fetched = fake_nvcc(machine / "site/nvidia/cu13/bin")
    assert cuda_toolkit.find_toolkit().nvcc == fetched / "nvcc"
    assert build_backend.get_requires_for_build_wheel() == []


@pytest.mark.parametrize("variable", ["CUDA_HOME=None", "TORCH_CUDA_ARCH_LIST="])
def test_nothing_is_fetched_unless_the_kernels_are_expected(machine, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    assert build_backend.get_requires_for_build_wheel() == []


def test_an_architecture_that_nvcc_lacks_is_named(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0 12.0+PTX")
    fake_nvcc(machine / "bin", "12.4", architectures=(75, 90))
    with pytest.raises(cuda_toolkit.NoToolkit, match=r"12\.4, which cannot compile for sm_120"):
        cuda_toolkit.find_toolkit()
    assert "cuda-nvcc=12.8" in cuda_toolkit.cure()


def test_expected_kernels_that_cannot_be_built_stop_the_build(tmp_path):
    variables = {**os.environ, "CUDA_HOME": str(tmp_path), "TORCH_CUDA_ARCH_LIST": "99.0"}
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path]
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert run.returncode == 1
    assert "CUDA kernels cannot be built" in run.stderr and "CUDA_HOME=none" in run.stderr


def test_the_installers_search_path_is_found_from_an_isolated_process(tmp_path):
    build = "import user_environment; print(*user_environment.search_path(), sep=chr(10))"
    # Like an installer's, the isolated process has the build's requirements, and no torch.
    (requirements := tmp_path / "requirements").mkdir()
    (requirements / "psutil").symlink_to(Path(psutil.__file__).parent)
    own_variables = {"PYTHONPATH": f"tools{os.pathsep}{requirements}"}
    isolated = f"[{sys.executable!r}, '-S', '-c', {build!r}], env={own_variables}"
    installer = [sys.executable, "-c", f"import subprocess; subprocess.run({isolated})"]
    variables = {**os.environ, "PYTHONPATH": str(tmp_path)}
    found = subprocess.check_output(installer, cwd=ROOT, env=variables, text=True).splitlines()
    assert str(tmp_path) in found and str(Path(torch.__file__).parents[1]) in found


def test_the_sdist_has_the_version_and_all_that_a_build_reads(tmp_path):
    command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.iterdir())) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    patterns = ["csrc/**/*.*", "tools/*.py", "torch_naryeltwise/**/*.py", "CMakeLists.txt"]
    needed = {str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)}
    assert needed <= packed
    assert next(tmp_path.iterdir()).name == f"torch_naryeltwise-{ne.__version__}.tar.gz"


def test_cmake_lists_the_sources_and_has_the_same_default_architectures(tmp_path):
    if not (shutil.which("cmake") and BUILD["cuda"] and shutil.which("nvcc")):
        pytest.skip("needs cmake, nvcc and a build with the CUDA kernels")
    path = f"{cuda_toolkit.find_toolkit().nvcc.parent}:{os.environ['PATH']}"
    options = [f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"]
    options += ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DCMAKE_UNITY_BUILD=OFF"]
    variables = {**os.environ, "TORCH_CUDA_ARCH_LIST": "", "PATH": path}
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], env=variables, check=True)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    left_out = {*ROOT.glob("csrc/python/*"), ROOT / "csrc/backends/no_cuda.cpp"}
    kernels = list(ROOT.glob("csrc/**/*.cu"))
    assert {*ROOT.glob("csrc/**/*.cpp"), *kernels} - left_out <= commands.keys()
    if torch.__version__ >= "2.14":
        assert "-std=gnu++20" in commands[ROOT / "csrc/ops/eltwise.cpp"]
    if not torch.cuda.is_available():
        wanted = cuda_toolkit.DEFAULT_ARCHITECTURES.replace(".", "").split(";")
        assert commands[kernels[0]].count("code=sm_") == len(wanted)
        assert all(f"code=sm_{name[:2]}" in commands[kernels[0]] for name in wanted)
