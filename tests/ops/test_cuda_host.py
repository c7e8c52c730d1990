"""Runs the CUDA back end's tiling and dispatch against the fake runtime in tests/native."""

import os
import re
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[1] / "native"
SOURCES = NATIVE.parents[1] / "csrc"
TEST_FILES = sorted(NATIVE.glob("*.cpp"))
NAMES = [name for file in TEST_FILES for name in re.findall(r"\nTEST\((\w+)\)", file.read_text())]

pytestmark = pytest.mark.xdist_group("cuda_host")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "tests"
    files = [*SOURCES.glob("plan/*.cpp"), *SOURCES.glob("cuda/**/*.cpp"), *TEST_FILES]
    flags = ["-std=c++17", "-D_GLIBCXX_ASSERTIONS", f"-I{NATIVE}", f"-I{SOURCES}"]
    command = [os.environ.get("CXX", "c++"), *flags, "-x", "c++", "-", "-o", path]
    unit = "".join(f'#include "{file}"\n' for file in files)
    subprocess.run(command, input=unit, text=True, check=True)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_host_code(program, name):
    run = subprocess.run([program, name], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("folder", ["plan", "math", "cuda"])
def test_a_folder_knows_nothing_of_torch(folder):
    for file in (SOURCES / folder).rglob("*.*"):
        for header in re.findall(r'#include [<"](\w+)/', file.read_text()):
            assert header in ("plan", "math", folder), file
