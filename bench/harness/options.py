"""The benchmarks' command line."""

import argparse
from collections.abc import Collection
from pathlib import Path

import torch


def parse_options(
    description: str | None,
    names: Collection[str],
    *,
    extras: Collection[str] = (),
    has_jobs: bool = False,
    **flags: str,
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    choices = f"default: {', '.join(names)}" + "".join(f"; also {name}" for name in extras)
    parser.add_argument("cases", nargs="*", default=names, help=choices)
    if has_jobs:
        parser.add_argument("--jobs", type=int, default=1, help="cases that compile at once")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--out", type=Path, default="build/bench", help="the folder for the JSON and the chart"
    )
    for flag, meaning in flags.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.cases) - {*names, *extras}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    return options
