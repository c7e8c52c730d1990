"""Draws a benchmark's JSON as an SVG chart beside it: python -m bench.harness.chart FILE..."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .report import Table

COLOURS = {"ours": "#0072b2", "Inductor": "#e69f00", "ONNX Runtime": "#009e73", "eager": "#999999"}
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
    _save(figure, "Speed as a share of the memory ceiling", report, path)


def draw_models(path: Path) -> None:
    """A panel of speed-ups for each batch size, and one of the time that it takes to get ready."""
    report = json.loads(path.read_text())
    tables: dict[str, Table] = {
        title: table for title, table in report["tables"].items() if title.startswith("batch")
    }
    first = next(iter(tables.values()))
    contenders = [name for name in COLOURS if name in next(iter(first.values()))]
    figure = Figure((10, 4), layout="constrained")
    *panels, last = figure.subplots(1, len(tables) + 1, sharey=True)
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        leads = {who: [row["eager"] / row[who] for row in table.values()] for who in contenders}
        _draw_bars(axes, leads, f"times eager's speed, {title}", "%.2f")
    seconds = {
        who: [row.get(f"{who} ready, s", 0) for row in first.values()] for who in contenders[:-1]
    }
    _draw_bars(last, seconds, "seconds to get ready", "%.1f")
    panels[0].set_yticks(range(len(first)), list(first))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, "Inference with fuse", report, path)


def _draw_bars(axes: Axes, values: dict[str, list[float]], label: str, form: str) -> None:
    height = 0.8 / len(values)
    for i, (who, lengths) in enumerate(values.items()):
        places = [place - 0.4 + (i + 0.5) * height for place in range(len(lengths))]
        bars = axes.barh(places, lengths, height, color=COLOURS[who], label=LABELS.get(who, who))
        axes.bar_label(bars, fmt=form, fontsize=7, padding=2)
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)


def _save(figure: Figure, title: str, report: dict[str, Any], path: Path) -> None:
    figure.suptitle(f"{title} ({report['hardware']}, torch {report['torch']})")
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench"})  # small and repeatable
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
    print(f"\nwrote {path} and {path.with_suffix('.svg')}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        (draw_models if Path(argument).name.startswith("inference") else draw)(Path(argument))
