"""The text that `explain` gives."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

Row = tuple[str, str, str]

_KINDS = ("norms", "activations", "adds")
# What a user can do about an obstacle, by a pattern in its reason.
_REMEDIES = {
    "has hooks": "Remove a hook when you no longer need it, and the graph comes back.",
    "reads a tensor's values|[Dd]ata.dependent": (
        "Choose by torch.where, or move the test of a tensor's value out of forward."
    ),
    "waits for the device": "Move that call behind the model, and all before it is replayed.",
    "copies between devices|several devices": (
        "Keep constants in buffers, and give the model its inputs on the GPU."
    ),
    "training": "Call eval().",
    "requires grad": "Call it under torch.no_grad().",
    "draws random numbers": "Draw outside the model, and pass the noise in.",
    "calls print|Failed to trace builtin": "Take printing and logging out of forward.",
    "too often|new size needs|compiled it": "Resize or pad the inputs to a few sizes.",
    "twentieth|needs a request": "cuda_graphs=True replays these too.",
}


@dataclass
class Report:
    """Each row is (where, which calls or which module, what became of it or why)."""

    fused: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)
    fallen_back: list[Row] = field(default_factory=list)
    replayed: list[Row] = field(default_factory=list)
    graphs: Counter[str] = field(default_factory=Counter)  # by what has traced them
    calls: Counter[tuple[str, bool]] = field(default_factory=Counter)  # by kind, and if fused
    work: Counter[str] = field(default_factory=Counter)  # on which advice.py bases its advice
    advice: list[str] = field(default_factory=list)

    def extend(self, other: "Report", path: str) -> None:
        """`other` is about the submodule at `path`."""
        for table in ("fused", "skipped", "fallen_back", "replayed"):
            rows, more = getattr(self, table), getattr(other, table)
            rows += [(f"{path}.{where}".strip("."), *rest) for where, *rest in more]
        self.graphs, self.calls = self.graphs + other.graphs, self.calls + other.calls
        self.work += other.work

    def __str__(self) -> str:
        totals = Counter(outcome for _, _, outcome in self.fused)
        details = ", ".join(f"{count} {outcome}" for outcome, count in totals.most_common())
        fused = f"{len(self.fused)} fused{details and f' ({details})'}"
        reasons = "\n".join(row[2] for row in self.skipped + self.fallen_back + self.replayed)
        remedies = [text for pattern, text in _REMEDIES.items() if re.search(pattern, reasons)]
        parts = (
            self._summary(),
            _table(("fused in", "calls", "into"), self.fused),
            _table(("skipped in", "call", "because"), self.skipped),
            _table(("fell back in", "to", "because"), self.fallen_back),
            _table(("replayed in", "CUDA graphs", "remark"), self.replayed),
            "\n".join([*remedies, *self.advice]),
        )
        return "\n\n".join([*filter(None, parts), f"{fused}, {len(self.skipped)} skipped"])

    def _summary(self) -> str:
        tracers = ", ".join(f"{count} traced by {who}" for who, count in self.graphs.items())
        replays = sum(int(count) for _, count, _ in self.replayed)
        lines = {
            "graphs": tracers or ("none" if self.advice or self.skipped else ""),
            "replayed": f"{replays} captured" if self.replayed else "",
            **{
                x: f"{self.calls[x, True]} in our kernels, {self.calls[x, False]} left"
                for x in _KINDS
            },
        }
        return "\n".join(f"{title + ':':13}{text}" for title, text in lines.items() if text)


def _table(titles: Row, rows: list[Row]) -> str:
    """Rows that differ only in their place become one."""
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for where, what, outcome in rows:
        places[what, outcome].append(where or "(the model)")
    cells = [(_first_of(wheres), *rest) for rest, wheres in places.items()]
    first, second = (max(len(row[column]) for row in (titles, *cells)) for column in (0, 1))
    lines = titles, ("-" * first, "-" * second, "-" * len(titles[2])), *cells
    return "\n".join(f"{a:{first}}  {b:{second}}  {c}" for a, b, c in lines) if rows else ""


def _first_of(places: list[str]) -> str:
    return places[0] if len(places) == 1 else f"{places[0]} and {len(places) - 1} more"
