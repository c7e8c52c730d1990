"""Finds activations that models spell in several calls, and leaves one node for each."""

import math
import operator
from typing import Any

import torch.nn.functional as F

from ..graph.analysis import Analysis
from ..graph.nodes import condense
from ..graph.notes import dtype_of, floats, records_gradients
from ..graph.op_table import is_number
from ..graph.patterns import Pattern, act, call, either, product

_HARD_STEP = act("relu6", call("add", "x", 3))
_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBIC_SPELLINGS = either(
    product(call("add", "x", product("x", "x", "x", by=_CUBIC)), by=_ROOT),
    product("x", call("add", 1, product("x", "x", by=_CUBIC)), by=_ROOT),
    call("add", product("x", by=_ROOT), product("x", "x", "x", by=_ROOT * _CUBIC)),
)


def _gelu(curve: Pattern) -> Pattern:
    halved = product("x", call("add", 0.5, product(curve, by=0.5)))
    return either(product("x", call("add", 1, curve), by=0.5), halved)


# Each is a function, its keywords, and its spelling.
_SPELLINGS: tuple[tuple[Any, dict[str, Any], Pattern], ...] = (
    (F.gelu, {"approximate": "tanh"}, _gelu(act("tanh", _CUBIC_SPELLINGS))),
    (F.gelu, {}, _gelu(call("erf", product("x", by=math.sqrt(0.5))))),
    (F.hardswish, {}, product("x", _HARD_STEP, by=1 / 6)),
    (F.hardswish, {}, product("x", act("hardsigmoid", "x"))),
    (F.hardsigmoid, {}, product(_HARD_STEP, by=1 / 6)),
    (F.silu, {}, product("x", act("sigmoid", "x"))),
    (F.mish, {}, product("x", act("tanh", act("softplus", "x")))),
)
# CLIP's x * sigmoid(1.702 * x) is silu(1.702 * x) / 1.702, which is one term of a sum.
_QUICK_GELU = call("mul", "x", act("sigmoid", call("mul", "x", "slope")))


def find_activations(analysis: Analysis) -> None:
    for function, keywords, pattern in _SPELLINGS:
        for found, calls in analysis.spellings(pattern, "mul", "div", may_write=True):
            x, last = found["x"], calls[-1]
            # Autocast may widen a step, which the single activation would not. And that
            # activation's backward pass needs `x`, where the steps' may not.
            is_lost = records_gradients(last) and analysis.aliasing.may_change_after(x, last)
            if floats(x) and dtype_of(x) == dtype_of(last) and not is_lost:
                condense(calls, function, x)
                last.kwargs = keywords
    for found, calls in analysis.spellings(_QUICK_GELU, "mul"):
        (_, curve, last), x, slope = calls, found["x"], found["slope"]
        is_plain = is_number(slope) and 1 <= slope <= 2 and not records_gradients(last)
        if is_plain and floats(x) and dtype_of(x) == dtype_of(last):
            condense([curve], F.silu, calls[0])
            condense([last], operator.mul, curve, 1 / slope)
