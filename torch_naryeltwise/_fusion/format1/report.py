"""The table that `explain` gives."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """Each row is (where, which calls, what became of them or why nothing did)."""

    fused: list[tuple[str, str, str]] = field(default_factory=list)
    skipped: list[tuple[str, str, str]] = field(default_factory=list)

    def extend(self, other: "Report") -> None:
        self.fused += other.fused
        self.skipped += other.skipped

    def __str__(self) -> str:
        totals = Counter(outcome for _, _, outcome in self.fused)
        details = ", ".join(f"{count} {outcome}" for outcome, count in totals.most_common())
        summary = (
            f"{len(self.fused)} fused{details and f' ({details})'}, {len(self.skipped)} skipped"
        )
        tables = (
            _table(("fused in", "calls", "into"), self.fused),
            _table(("skipped in", "call", "because"), self.skipped),
        )
        return "\n\n".join([*filter(None, tables), summary])


def _table(titles: tuple[str, str, str], rows: list[tuple[str, str, str]]) -> str:
    if not rows:
        return ""
    cells = [titles, *((where or "(the model)", *rest) for where, *rest in rows)]
    first, second = (max(len(row[column]) for row in cells) for column in (0, 1))
    cells.insert(1, ("-" * first, "-" * second, "-" * len(titles[2])))
    return "\n".join(f"{a:{first}}  {b:{second}}  {c}" for a, b, c in cells)
