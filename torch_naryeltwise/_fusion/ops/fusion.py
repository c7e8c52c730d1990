"""The one form of all that the rules fuse:

    destination = epilogue(producer(prologue(maps)))

- The producer is the main work: a sum, a norm, a pooling or a convolution.
- A prologue is an upsampling, a padding or a mean that the producer reads through, the add before a
  layer norm, or the gate or the norm before a 1x1 convolution.
- The epilogue is `activation(activation(x * scale + bias) + residual)`.
- The destination is fresh memory, the first map, or a slice of a cat's or a padding's buffer.

A fusion is a value, and the graph stays as it is while the rules exchange one for another. Only
`lowering.py` turns it into a call.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._activations import Activation
from ..graph.analysis import Target
from ..graph.derivation import Derivation
from ..graph.layouts import RULES, Rule, Step, broadcast
from ..graph.notes import dtype_of, layout_of, shape_of
from ..graph.op_table import op_of
from .algebra import Sum, Term

# Takes the fusion's maps and then the producer's arguments, and `out`, which may be None.
Compute = Callable[[Sequence[Any], Any], Any]


class Lowering(NamedTuple):
    target: Target
    derivation: Derivation
    doubted: frozenset[str]  # the calls that must do without limits


class Call(NamedTuple):
    """What stands where the last of `nodes` stood. The others go."""

    name: str
    function: Callable[..., Any] | None  # None if the first node has taken over the others' work
    arguments: tuple[Any, ...]
    nodes: tuple[fx.Node, ...]
    gives_list: bool = False  # whose first item is the result


@dataclass(frozen=True)
class Producer:
    """The main work of a fusion, such as a convolution, a norm or a sum."""

    name: str  # for `explain`
    maps: tuple[fx.Node, ...]  # the tensors whose sizes and strides decide the result's
    compute: Compute | None = None
    arguments: tuple[Any, ...] = ()
    # In place of `compute`: the first of these that accepts the fusion makes its call.
    engines: tuple[Callable[["Fusion", Lowering], Call | None], ...] = ()
    total: Sum | None = None  # if it is a sum
    reads_strided: bool = False  # A slice of a cat's buffer costs it no copy.
    writes_strided: bool = False
    records_into_out: bool = False  # Autograd follows its write into such a slice.
    may_overwrite: bool = False  # its first map
    writes_any_type: bool = False
    layout_rule: Rule | None = None  # of its own call, if the op table cannot tell it
    keeps_own_layout: bool = False  # It needs no other, or no reader can tell.


class Deferred(NamedTuple):
    """A prologue, such as an upsampling. The node is one of the maps, but the producer gets
    `function(*arguments)` for it, which has its sizes and strides and is read from its source."""

    node: fx.Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Addition(NamedTuple):
    """A prologue, which adds to the first map. The node's sum is written too, for its readers."""

    node: fx.Node
    addend: fx.Node


class Epilogue(NamedTuple):
    """`sum_activation(activation(x * scale + bias) + residual)`, for the producer's result x."""

    term: Term  # has x, its scale and bias, and the first activation
    residual: Term | None = None
    sum_activation: Activation | None = None

    @staticmethod
    def of(total: Sum, x: fx.Node) -> "Epilogue | None":
        own, *others = sorted(total.terms, key=lambda term: term.x is not x)
        has_gates = any(isinstance(part, fx.Node) for part in (own.scale, own.bias))
        are_maps = len(total.operands()) == len(total.terms) <= 2 and not total.is_shortcut
        if own.x is not x or own.coeff != 1 or has_gates or not are_maps:
            return None
        is_plain = all(term.is_affine_in_weights() for term in others)
        return Epilogue(own, others[0] if others else None, total.activation) if is_plain else None

    def as_sum(self) -> Sum:
        return Sum((self.term, *filter(None, [self.residual])), self.sum_activation)


class Memory(enum.Enum):
    """The destinations other than a cat."""

    FRESH = enum.auto()
    FIRST_MAP = enum.auto()  # That saves an allocation, and on the CPU a trip to memory.


class BufferPart(NamedTuple):
    """A destination: a slice of the `CatBuffer` or the `PaddedBuffer` that the node makes."""

    buffer: fx.Node
    place: int
    name: str = "a cat"


@dataclass(frozen=True)
class Fusion:
    nodes: tuple[fx.Node, ...]  # the calls that it stands for, in the graph's order
    producer: Producer
    prologue: Deferred | Addition | None = None
    epilogue: Epilogue | None = None
    destination: Memory | BufferPart = Memory.FRESH
    dtype: torch.dtype = torch.float32  # of the result; the plan sets it
    is_faster: bool = True  # than the calls, even if it writes fresh memory

    def maps(self) -> list[Any]:
        addends = [self.prologue.addend] if isinstance(self.prologue, Addition) else []
        residual = self.epilogue and self.epilogue.residual
        return [*self.producer.maps, *addends, *([residual.x] if residual else [])]

    def typed_by(self) -> list[Any]:
        """The maps that decide the kernel's type. A gate has no say, and a 0-D tensor little."""
        total = self.producer.total
        maps = [x for x in self.maps() if not total or any(term.x is x for term in total.terms)]
        return [] if self.producer.writes_any_type else [x for x in maps if shape_of(x)] or maps

    def natural_type(self) -> torch.dtype | None:
        """What the kernel gives. Only autocast and mixed models need another type."""
        types = [dtype_of(x) for x in self.typed_by()]
        return reduce(torch.promote_types, types) if types else None

    def steps(self) -> list[Step]:
        """From the layouts of the maps to the one that the model's calls would give."""
        maps, steps = self.maps(), []
        calls = [node for node in self.nodes if node not in maps]
        indices = {node: i for i, node in enumerate([*maps, *calls])}
        own_call = self.epilogue.term.x if self.epilogue else calls[0] if calls else None
        for node, op in zip(calls, map(op_of, calls), strict=True):
            tensors = [x for x in op.operands if isinstance(x, fx.Node)]
            inputs = [indices[x] if x in indices else layout_of(x) for x in tensors]
            if not op.options.get("is_unary"):  # A number counts as a 0-D operand.
                inputs += [((), ())] * (len(op.operands) - len(tensors))
            has_fixed_widths = op.kind in ("batch_norm", "shortcut")
            widths = tuple(shape_of(x)[1] for x in tensors) if has_fixed_widths else ()
            own_rule = self.producer.layout_rule if node is own_call else None
            rule = own_rule or RULES.get(op.layout_rule or op.kind, broadcast)
            steps.append(Step(rule, tuple(inputs), op.in_place, widths))
        return steps
