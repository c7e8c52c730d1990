"""Draws a benchmark's JSON as an SVG chart beside it: python -m bench.chart FILE..."""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .report import Table

COLOURS = {"ours": "#0072b2", "Inductor": "#e69f00", "eager": "#999999"}
LABELS = {"ours": "torch_naryeltwise", "Inductor": "torch.compile", "eager": "eager PyTorch"}


def draw_shares(axes: Axes, table: Table) -> None:
    contenders = [name for name in COLOURS if name in next(iter(table.values()))]
    width = 0.8 / len(contenders)
    for i, name in enumerate(contenders):
        places = [place - 0.4 + (i + 0.5) * width for place in range(len(table))]
        shares = [figures["ceiling"] / figures[name] for figures in table.values()]
        axes.bar(places, shares, width, color=COLOURS[name], label=LABELS[name])
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(table)), list(table), rotation=40, ha="right", fontsize=8)
    axes.set_xlim(-0.6, len(table) - 0.4)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)


def draw(path: Path) -> None:
    """One panel for each table that has a ceiling."""
    report = json.loads(path.read_text())
    tables: dict[str, Table] = {
        title: table
        for title, table in report["tables"].items()
        if any("ceiling" in figures for figures in table.values())
    }
    figure = Figure((10, 1 + 2.6 * len(tables)), layout="constrained")
    for place, (title, table) in enumerate(tables.items(), 1):
        axes = figure.add_subplot(len(tables), 1, place)
        draw_shares(axes, table)
        axes.set_ylabel(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(
        f"Speed as a share of the memory ceiling ({report['hardware']}, torch {report['torch']})"
    )
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench"})  # small and repeatable
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
    print(f"\nwrote {path} and {path.with_suffix('.svg')}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        draw(Path(argument))
