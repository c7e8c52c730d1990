"""A finished sum as a producer: whether it is worth a kernel, and the call of its op."""

from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx

from ... import _ops, _terms
from ..._activations import Activation
from ..graph.guards import UncoveredCallError
from ..graph.nodes import calls_of
from ..graph.notes import device_of, dtype_of, records_gradients, shape_of
from ..graph.vectors import Vector, as_vector
from .algebra import Sum, Term
from .fusion import Call, Compute, Deferred, Fusion, Lowering, Memory, Producer
from .plan import Plan
from .site import call_of_site
from .upsampled import reading_upsampled

STRIDED: dict[str, Any] = {"reads_strided": True, "writes_strided": True}
ELEMENTWISE: dict[str, Any] = STRIDED | {"may_overwrite": True}

# Alone and on large tensors, PyTorch takes at least a seventh longer for these than we do on CUDA,
# and about twice as long or longer on the CPU.
_SLOW_ACTIVATIONS = {
    "cpu": ("tanh", "sigmoid", "silu", "mish", "gelu_tanh"),
    "cuda": ("mish", "gelu", "gelu_tanh"),
}


def add_sum(plan: Plan, total: Sum) -> None:
    node = total.nodes[-1]
    # PyTorch's own kernels reach the speed of memory only without broadcasting.
    has_vectors = any(term.vectors() for term in total.terms)
    broadcasts = has_vectors or any(shape_of(x) != shape_of(node) for x in total.operands())
    # On the CPU, the backward pass of a single call is no faster than PyTorch's.
    gains_alone = broadcasts and not (records_gradients(node) and device_of(node).type == "cpu")
    gains_alone |= total.slopes is not None or _is_slow_in_pytorch(total.activation, node)
    is_faster = gains_alone or len(calls_of(*total.nodes)) > 1
    # Behind a ReLU the op saves its result. Any other activation's input is computed again.
    needs_sum = total.activation is not None and total.activation.name != "relu"
    recomputed = Sum(tuple(term for term in total.terms if needs_sum or term.activation))
    plan.add(Fusion(total.nodes, producer_of(total), is_faster=is_faster), recomputed.operands())


def producer_of(total: Sum) -> Producer:
    name, maps = (
        "shortcut" if total.is_shortcut or total.slopes else "fused_sum",
        tuple(total.operands()),
    )
    return Producer(name, maps, engines=(_lower,), total=total, **ELEMENTWISE)


def _is_slow_in_pytorch(activation: Activation | None, node: fx.Node) -> bool:
    if activation is None or records_gradients(node) or dtype_of(node) == torch.double:
        return False
    return activation.name in _SLOW_ACTIVATIONS[device_of(node).type]


def briefly(activation: Activation | None) -> str | Activation | None:
    """The wrappers take a name fastest."""
    return activation.name if activation and not activation.parameters else activation


def lower_epilogue(fusion: Fusion, lowering: Lowering) -> Call | None:
    """The last engine: the producer stays the model's call, and the epilogue is a sum behind it."""
    epilogue: Any = fusion.epilogue
    x = epilogue.term.x
    if fusion.destination is Memory.FRESH and dtype_of(x) == fusion.natural_type() == fusion.dtype:
        fusion = replace(fusion, destination=Memory.FIRST_MAP)
    nodes, producer = tuple(y for y in fusion.nodes if y is not x), producer_of(epilogue.as_sum())
    return _lower(replace(fusion, nodes=nodes, producer=producer, epilogue=None), lowering)


def _lower(fusion: Fusion, lowering: Lowering) -> Call | None:
    total, operands, last = fusion.producer.total, fusion.maps(), fusion.nodes[-1]
    if total is None or not fusion.is_faster:
        return None
    map_count, dim = len(operands), _dim_of(total, len(shape_of(last)))
    dtype, constants = torch.promote_types(dtype_of(last), torch.float32), list[Any]()

    def refer(part: Any) -> int:
        """Its index in the operands, with the constants behind them."""
        if not isinstance(part, fx.Node):
            constants.insert(0, part)
            return -len(constants)
        operands.extend({part}.difference(operands))
        return operands.index(part)

    @cache  # Both halves of a PReLU have the same.
    def vectors_of(term: Term) -> list[fx.Node]:
        return _nodes_of_vectors(term, dim, dtype, fusion, lowering)

    def lay_out(term: Term) -> Any:
        nodes = iter(vectors_of(replace(term, activation=None)))
        factors = [next(nodes) if isinstance(x, Vector) else x for x in (term.scale, term.bias)]
        # The op takes a 0-D CPU tensor as a number, which has no say in the result's type.
        x = torch.tensor(term.x, dtype=dtype, device="cpu") if type(term.x) is float else term.x
        return itemgetter(*map(refer, (x, *factors, briefly(term.activation), term.coeff)))

    terms, op = [lay_out(term) for term in total.terms], _ops.fused_sum
    if total.is_shortcut:
        widths = [shape_of(x.x)[1] for x in total.terms] * lowering.target.may_stop  # type: ignore[arg-type]
        op = partial(_shortcut, widths)
    activation = briefly(total.activation)

    def add_up(operands: Any, out: Tensor | None) -> Any:
        values = *operands, *constants
        inputs = [_terms.Term(*pick(values)) for pick in terms]
        return op(inputs, activation=activation, dim=dim, out=out)

    compute: Compute = add_up
    if total.slopes:
        rows = lowering.derivation.add([as_vector(1.0), total.slopes], dtype)
        compute = partial(_weigh_halves, terms, constants, itemgetter(*map(refer, rows)), dim)
    if isinstance(fusion.prologue, Deferred):
        place = operands.index(fusion.prologue.node)
        compute = partial(reading_upsampled, compute, place, map_count, fusion.dtype)
    producer = replace(fusion.producer, arguments=tuple(operands[map_count:]))
    return call_of_site(replace(fusion, producer=producer), lowering, compute)


def _dim_of(total: Sum, rank: int) -> int:
    """The op lays each 1-D factor along it. The model's own then need no view."""
    factors = [x for term in total.terms for x in (term.scale, term.bias)]
    if total.is_shortcut or total.slopes:
        return 1 - rank
    if any(isinstance(x, fx.Node) and len(shape_of(x)) == 1 for x in factors):
        return -1
    return next((x.axis for x in factors if isinstance(x, Vector) and x.source and x.axis), -1)


def _nodes_of_vectors(
    term: Term, dim: int, dtype: torch.dtype, fusion: Fusion, lowering: Lowering
) -> list[fx.Node]:
    """The model's own tensors if those will do. The fast kernels want both of one type."""
    vectors = term.vectors()

    def lies_right(vector: Vector, shape: tuple[int, ...]) -> bool:
        return vector.axis in (None, dim) if len(shape) == 1 else shape == vector.shape

    own = [x.source for x in vectors if x.source and lies_right(x, shape_of(x.source))]
    if len(own) == len(vectors) and not term.limits:
        return own
    shaped = [x if lies_right(x, x.shape) else replace(x, shape=(1, *x.shape)) for x in vectors]
    return lowering.derivation.add(shaped, dtype, term.limits, fusion.nodes)


def _shortcut(widths: list[int], inputs: list[Any], **options: Any) -> Tensor:
    """The op takes a term with one channel for a narrow one, where an add would broadcast."""
    if widths and widths != [term.x.shape[1] for term in inputs]:
        raise UncoveredCallError(f"it was traced with {widths} channels")
    return _ops.shortcut(inputs, channels="max", **options)


def _weigh_halves(
    terms: list[Any], constants: list[Any], pick_rows: Any, dim: int, operands: Any, out: Any
) -> Tensor:
    """The two rows of `coeffs` lie in the derivation's one allocation."""
    values = *operands, *constants
    ones, slopes = pick_rows(values)
    gap, inputs = (
        slopes.storage_offset() - ones.storage_offset(),
        [_terms.Term(*x(values)) for x in terms],
    )
    shape, strides = ((2,), (gap,)) if ones.numel() == 1 else ((2, len(ones)), (gap, 1))
    return _ops.shortcut(inputs, coeffs=ones.as_strided(shape, strides), dim=dim, out=out)
