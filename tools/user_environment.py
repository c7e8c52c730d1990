"""Finds the environment that the package is being installed into, from inside an isolated build.

Installers hide it on purpose: they replace PYTHONPATH, and may run the build in a virtual
environment of their own. But the installer is this process's parent, and psutil shows how it was
started.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

_SHOW_PATH = "import json, sys; print(json.dumps([sys.implementation.cache_tag, sys.path[1:]]))"


def search_path() -> list[str]:
    """The sys.path that the user's Python has."""
    installer = psutil.Process(os.getppid())
    variables, folder = installer.environ(), installer.cwd()

    def run(*command: str) -> str:
        answer = subprocess.check_output(command, env=variables, cwd=folder, text=True)
        return answer.splitlines()[-1]

    program, *arguments = installer.cmdline()
    name = Path(program).name
    if name == "uv":
        python = run(program, "python", "find", *_interpreter_options(arguments))
    else:
        python = program if name.startswith("python") else sys.executable
    version, path = json.loads(run(python, "-c", _SHOW_PATH))
    return list(path) if version == sys.implementation.cache_tag else []


def _interpreter_options(arguments: list[str]) -> list[str]:
    """Restates uv's options that choose an environment, for `uv python find`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", default=os.environ.get("UV_PYTHON"))
    parser.add_argument("--system", action="store_true")
    options, _ = parser.parse_known_args(arguments)
    return [*filter(None, [options.python]), *["--system"] * options.system]
