"""The benchmarks' command line."""

import argparse
from collections.abc import Collection
from pathlib import Path

import torch


def parse_options(
    description: str | None, names: Collection[str], **flags: str
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=names, help=f"default: {', '.join(names)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--out", type=Path, default="build/bench", help="the folder for the JSON and the chart"
    )
    for flag, meaning in flags.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    return options
