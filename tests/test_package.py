"""What only a fresh process shows."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_naryeltwise import _fusion

LEVELS = ["DEFAULT", "AVX2", "AVX512"]


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("level", LEVELS[:-1])
def test_the_cpu_kernels_of_a_lower_instruction_set(level):
    if torch.backends.cpu.get_cpu_capability() not in LEVELS[LEVELS.index(level) + 1 :]:
        pytest.skip("the other tests run at this level, or the CPU lacks it")
    variables = {"ATEN_CPU_CAPABILITY": level.lower(), "CUDA_VISIBLE_DEVICES": ""}
    script = "from torch_naryeltwise import _C; print(_C.cpu_instruction_set())"
    assert python("-c", script, **variables).stdout.strip() == level
    chosen = "-m", "kernels and not huge", "--draws=280", Path(__file__).with_name("ops")
    run = python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *chosen, **variables)
    assert run.returncode == 0, run.stdout


def test_another_torch_gets_both_versions_and_the_command():
    run = python("-c", "import torch; torch.__version__ = '2.99.0'; import torch_naryeltwise")
    assert f"built against torch {torch.__version__}, but this is torch 2.99.0" in run.stderr
    assert "pip install" in run.stderr


def test_the_demo_covers_every_family():
    run = python("-m", "torch_naryeltwise")
    assert run.returncode == 0, run.stderr
    families = ["eltwise", "shortcut", "activation_sum", "fused_sum", "normalize_bbox"]
    for family in [*families, "group_norm", "fuse"]:
        assert f"\n{family}: " in run.stdout


# Each part of _fusion may import only those before it.
LAYERS = ["report", "graph", "idioms", "ops", "passes", "program", "replay", "dynamo", "eager"]


def test_the_imports_of_fusion_go_one_way():
    root, arrows = Path(_fusion.__file__).parent, set()
    for file in root.rglob("*.py"):
        path = file.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path) and node.module:
                arrows.add((path[0], node.module.partition(".")[0]))
    ranks = {name: rank for rank, name in enumerate([*LAYERS, "backend", "__init__"])}
    assert len(arrows) > len(LAYERS)
    assert not [(user, used) for user, used in arrows if ranks[user] < ranks[used]]
