"""Gives a tensor's second reader another name for it, so that a norm joins the two gradients.

The tensor is a norm's input, as in a pre-activation block, or its result, as in a ResNet's.
"""

import operator
from dataclasses import replace
from typing import Any

from torch import fx

from ..graph.aliasing import Aliasing, allocates, readers
from ..graph.notes import floats, notes, records_gradients
from ..graph.op_table import averages_whole_maps
from ..ops.wired_norm import WiredNorm
from ..report import Report
from .batching import outputs_fed_by
from .gradient_joins import reads_rounded_copy


def join_gradients_in_norms(graph: fx.Graph, report: Report) -> None:
    aliasing, fed = Aliasing(graph), outputs_fed_by(graph)
    place = aliasing.place
    sites: dict[fx.Node, Any] = {x: x.target for x in place if isinstance(x.target, WiredNorm)}

    def may_be_renamed(x: Any, site: fx.Node) -> bool:
        """Whether nothing could write it, or read the gradient of one of its names."""
        return (
            records_gradients(x)
            and not (aliasing.is_written_after(x, site) or aliasing.is_returned(x))
            and all(allocates(y) or floats(y) for y in readers(x))
        )

    def rename(x: fx.Node, site: fx.Node, index: int, moved: list[fx.Node]) -> None:
        with graph.inserting_after(site):
            name = graph.call_function(operator.getitem, (site, index))
        name.meta["notes"] = replace(notes(x), is_weight=False, fused_into="")
        for reader in moved:
            reader.replace_input_with(x, name)
        report.fused.append((notes(site).scope, "add of two gradients", "joins"))

    results = [(site, y) for site in sites for y in site.users if may_be_renamed(y, site)]
    for site in [x for x in sites if may_be_renamed(x.args[0], x)]:
        x: Any = site.args[0]
        # A loss that leaves the norm out must not make autograd visit it.
        later = [y for y in readers(x) if place[y] > place[site] and not fed[y] & ~fed[site]]
        if later and records_gradients(site):
            rename(x, site, 2 * len(sites[site].pieces), later)
    for site, y in results:
        # Alone, a mean's gradient stays one number for each map.
        users = sorted(readers(y), key=lambda x: (averages_whole_maps(x), place[x]))
        # The gradient of autocast's copy needs a pass anyway, in which `gradient_joins.py` adds.
        if len(users) > 1 and not any(reads_rounded_copy(reader, y) for reader in users):
            index: Any = y.args[1]
            rename(y, site, len(sites[site].pieces) + index, users[-1:])
