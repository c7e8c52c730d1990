"""Runs measurements, and reports them as Markdown tables and as JSON."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch

# Microseconds by contender, "ours" first. Any other figure has its unit after a comma.
Figures = dict[str, float]
Table = Mapping[str, Figures]


def leads(figures: Figures) -> Figures:
    """Each other contender's time over ours."""
    others = (name for name in figures if name != "ours" and "," not in name)
    return {name: figures[name] / figures["ours"] for name in others}


def mean_leads(table: Table) -> Figures:
    rows = [leads(figures) for figures in table.values()]
    return {name: statistics.geometric_mean(row[name] for row in rows) for name in rows[0]}


def _lead_cells(ratios: Figures) -> list[str]:
    return [f"{lead:.0%}" if name == "ceiling" else f"{lead:.2f}" for name, lead in ratios.items()]


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_header(title: str, figures: Figures) -> None:
    columns = [name if "," in name else f"{name}, us" for name in figures]
    columns += ["of the ceiling" if n == "ceiling" else f"times {n}" for n in leads(figures)]
    print()
    _print_row(title, *columns)
    print("|---|" + "--:|" * len(columns))


class Report:
    def __init__(self, options: argparse.Namespace, name: str) -> None:
        device = torch.device(options.device)
        cpu = f"{torch.get_num_threads()} threads of {torch.backends.cpu.get_cpu_capability()}"
        self.setting = {
            "hardware": cpu if device.type == "cpu" else torch.cuda.get_device_name(device),
            "host": f"{platform.machine()}, {cpu}",
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }
        self.path: Path = options.out / f"{name}-{device.type}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.tables: dict[str, Table] = {}
        print(f"{self.setting['hardware']}, torch {self.setting['torch']}")

    def add_table(
        self, title: str, names: Collection[str], measure: Callable[[str], Figures]
    ) -> None:
        table: dict[str, Figures] = {}
        self.tables[title] = table
        for place, name in enumerate(names, 1):
            if sys.stderr.isatty():
                print(f"{title} {place}/{len(names)}: {name}\033[K", end="\r", file=sys.stderr)
            figures = table[name] = {key: round(x, 2) for key, x in measure(name).items()}
            if place == 1:
                _print_header(title, figures)
            _print_row(name, *(f"{x:.1f}" for x in figures.values()), *_lead_cells(leads(figures)))
            self.path.write_text(json.dumps({**self.setting, "tables": self.tables}) + "\n")
        if table and mean_leads(table):
            means = (f"**{cell}**" for cell in _lead_cells(mean_leads(table)))
            _print_row("**geometric mean**", *[""] * len(figures), *means)
