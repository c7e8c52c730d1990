"""The benchmarks' command line and their Markdown tables."""

import argparse

import torch


def parse_options(description: str | None, names: list[str], **flags: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=names, help=f"default: {', '.join(names)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for flag, meaning in flags.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    return options


class Table:
    def __init__(self, device: str, columns: list[str]) -> None:
        cpu = f"{torch.get_num_threads()} threads of {torch.backends.cpu.get_cpu_capability()}"
        hardware = cpu if device == "cpu" else torch.cuda.get_device_name()
        print(f"{hardware}, torch {torch.__version__}\n")
        self.row(*columns)
        print("|---|" + "--:|" * (len(columns) - 1))

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)
