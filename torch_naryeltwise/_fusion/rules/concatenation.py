"""Sites whose results only go into a `cat` write straight into its buffer."""

from torch import fx

from ..analysis.node_metadata import dtype_of, floats, records_gradients, shape_of
from ..analysis.nodes import is_sole_use
from ..analysis.op_table import read
from ..runtime.norm_sites import Norm
from ..runtime.sites import Concatenation, Site
from .fusion_plan import Fusion, FusionPlan


def fuse_concatenations(plan: FusionPlan) -> None:
    for node in plan.graph.nodes:
        cat = read(node, "cat")
        if cat is None or records_gradients(node) or not all(map(floats, (node, *cat.operands))):
            continue
        if any(len(shape_of(x)) != len(shape_of(node)) for x in cat.operands):
            continue  # cat ignores an empty vector
        writers = {x: plan.fusions[x] for x in cat.operands if _can_write(plan, x, node)}
        # Each of the other parts costs a call of its own.
        written = sum(shape_of(x).numel() for x in writers)
        if len(cat.operands) > 2 * len(writers) or 4 * written < shape_of(node).numel():
            continue
        operands: list[fx.Node] = []
        parts: list[tuple[Site | None, slice]] = []
        for x in cat.operands:
            site, own = (writers[x].site, writers[x].operands) if x in writers else (None, [x])
            parts.append((site, slice(len(operands), len(operands) + len(own))))
            operands += own
        fusions = [plan.fusions.pop(x) for x in writers]
        nodes = [replaced for fusion in fusions for replaced in fusion.nodes]
        biased = [conv for fusion in fusions for conv in fusion.biased_convolutions]
        joined = Concatenation(parts, cat.options["dim"], dtype_of(node))
        plan.keep(Fusion(joined, operands, [*nodes, node], biased))


def _can_write(plan: FusionPlan, part: fx.Node, cat: fx.Node) -> bool:
    fusion = plan.fusions.get(part)
    return (
        fusion is not None
        and not isinstance(fusion.site, (Concatenation, Norm))
        and fusion.site.has_natural_type
        and dtype_of(part) == dtype_of(cat)
        and is_sole_use(part, cat)
        and plan.aliasing.can_postpone(fusion.operands, part, cat)
    )
