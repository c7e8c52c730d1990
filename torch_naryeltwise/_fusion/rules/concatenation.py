"""Sites whose results only go into a `cat` write straight into its buffer."""

from torch import fx

from ..analysis.node_metadata import dtype_of, floats, records_gradients, shape_of
from ..analysis.nodes import is_sole_use
from ..analysis.op_table import read
from ..runtime.cat_sites import Concatenation
from ..runtime.pooling import WindowPool
from ..runtime.sites import Eltwise, FusedSum, Normalize, Site, TermPlan
from .convolutions import constant_bias_of
from .fusion_plan import Fusion, FusionPlan
from .resampling import can_defer, defer


def fuse_concatenations(plan: FusionPlan) -> None:
    for node in plan.graph.nodes:
        cat = read(node, "cat")
        if cat is None or records_gradients(node) or not all(map(floats, (node, *cat.operands))):
            continue
        if plan.is_taken(node):
            continue
        if any(len(shape_of(x)) != len(shape_of(node)) for x in cat.operands):
            continue  # cat ignores an empty vector
        writers = {x: fusion for x in cat.operands if (fusion := _late_writer(plan, x, node))}
        upsampled = [
            x for x in cat.operands if dtype_of(x) == dtype_of(node) and can_defer(plan, x)
        ]
        copied = [x for x in cat.operands if x not in writers and x not in upsampled]
        if not is_worth_slices([node], len(cat.operands), copied):
            continue
        for x in dict.fromkeys(upsampled):
            defer(plan, x)
        operands: list[fx.Node] = []
        parts: list[tuple[Site | None, slice]] = []
        for x in cat.operands:
            site, own = (writers[x].site, writers[x].operands) if x in writers else (None, [x])
            parts.append((site, slice(len(operands), len(operands) + len(own))))
            operands += own
        fusions = [plan.fusions.pop(x, fusion) for x, fusion in writers.items()]
        nodes = [replaced for fusion in fusions for replaced in fusion.nodes]
        biased = [conv for fusion in fusions for conv in fusion.biased_convolutions]
        joined = Concatenation(parts, cat.options["dim"], dtype_of(node))
        plan.keep(Fusion(joined, operands, [*nodes, node], biased))


def is_worth_slices(cats: list[fx.Node], part_count: int, copied: list[fx.Node]) -> bool:
    """Each part that must be copied costs a call of its own, where a cat takes one for all."""
    allowed_calls = part_count - len(copied) + (len(cats) + 1 if len(cats) > 1 else 0)
    before, after = (sum(shape_of(x).numel() for x in nodes) for nodes in (cats, copied))
    return len(copied) <= allowed_calls and 4 * after <= 3 * before


def writer_of(plan: FusionPlan, part: fx.Node, cat: fx.Node) -> Fusion | None:
    """The part's fusion, if that can write into a slice of the cat's result."""
    fusion = plan.fusions.get(part)
    has_out = fusion and isinstance(fusion.site, (FusedSum, Eltwise, Normalize, WindowPool))
    fits = fusion and fusion.site.has_natural_type and fusion.site.dtype == dtype_of(cat)
    return fusion if has_out and fits else None


def _late_writer(plan: FusionPlan, part: fx.Node, cat: fx.Node) -> Fusion | None:
    """What can make the part only once the cat's result is there: its fusion, or its bias's add."""
    if not is_sole_use(part, cat):
        return None
    if fusion := writer_of(plan, part, cat):
        return fusion if plan.aliasing.can_postpone(fusion.operands, part, cat) else None
    bias = constant_bias_of(part)
    if bias is None or dtype_of(part) != dtype_of(cat):
        return None
    return Fusion(FusedSum([TermPlan(0, None, bias, None, 1.0)], None), [part], [], [part])
