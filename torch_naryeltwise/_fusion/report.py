"""The tables that `explain` gives."""

from collections import Counter
from dataclasses import dataclass, field

Row = tuple[str, str, str]


@dataclass
class Report:
    """Each row is (where, which calls or which module, what became of it or why)."""

    fused: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)
    fallen_back: list[Row] = field(default_factory=list)
    replayed: list[Row] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)  # on which advice.py bases its advice
    advice: list[str] = field(default_factory=list)

    def extend(self, other: "Report", path: str) -> None:
        """`other` is about the submodule at `path`."""
        for table in ("fused", "skipped", "fallen_back", "replayed"):
            rows, more = getattr(self, table), getattr(other, table)
            rows += [(f"{path}.{where}".strip("."), *rest) for where, *rest in more]
        self.work += other.work

    def __str__(self) -> str:
        totals = Counter(outcome for _, _, outcome in self.fused)
        details = ", ".join(f"{count} {outcome}" for outcome, count in totals.most_common())
        fused = f"{len(self.fused)} fused{details and f' ({details})'}"
        tables = (
            _table(("fused in", "calls", "into"), self.fused),
            _table(("skipped in", "call", "because"), self.skipped),
            _table(("fell back in", "to", "because"), self.fallen_back),
            _table(("replayed in", "CUDA graphs", "remark"), self.replayed),
            "\n".join(self.advice),
        )
        return "\n\n".join([*filter(None, tables), f"{fused}, {len(self.skipped)} skipped"])


def _table(titles: Row, rows: list[Row]) -> str:
    if not rows:
        return ""
    cells = [titles, *((where or "(the model)", *rest) for where, *rest in rows)]
    first, second = (max(len(row[column]) for row in cells) for column in (0, 1))
    cells.insert(1, ("-" * first, "-" * second, "-" * len(titles[2])))
    return "\n".join(f"{a:{first}}  {b:{second}}  {c}" for a, b, c in cells)
