"""Sites whose results only go into a `cat` write straight into its buffer."""

from torch import fx

from ..draft import Draft, Fusion
from ..facts import floats, shape_of
from ..nodes import is_sole_use
from ..sites import Concatenation, Site
from ..spellings import read


def fuse_concatenations(draft: Draft) -> None:
    for node in draft.graph.nodes:
        cat = read(node, "cat")
        if cat is None or not all(map(floats, (node, *cat.operands))):
            continue
        if any(len(shape_of(x)) != len(shape_of(node)) for x in cat.operands):
            continue  # cat ignores an empty vector
        writers = {x: draft.fusions[x] for x in cat.operands if _can_write(draft, x, node)}
        # Each of the other parts costs a call of its own.
        written = sum(shape_of(x).numel() for x in writers)
        if len(cat.operands) > 2 * len(writers) or 4 * written < shape_of(node).numel():
            continue
        operands: list[fx.Node] = []
        parts: list[tuple[Site | None, list[int]]] = []
        for x in cat.operands:
            own = writers[x].operands if x in writers else [x]
            indices = list(range(len(operands), len(operands) + len(own)))
            parts.append((writers[x].module if x in writers else None, indices))  # type: ignore[arg-type]
            operands += own
        fusions = [draft.fusions.pop(x) for x in writers]
        nodes = [replaced for fusion in fusions for replaced in fusion.nodes]
        biased = [conv for fusion in fusions for conv in fusion.biased_convolutions]
        draft.add(
            Fusion(Concatenation(parts, cat.options["dim"]), operands, [*nodes, node], biased)
        )


def _can_write(draft: Draft, part: fx.Node, cat: fx.Node) -> bool:
    fusion = draft.fusions.get(part)
    return (
        fusion is not None
        and isinstance(fusion.module, Site)
        and is_sole_use(part, cat)
        and draft.aliasing.can_postpone(fusion.operands, part, cat)
    )
