"""Makes a layer's bias an add of its own, which the rules then treat like any other.

cuDNN leaves the bias to a slow broadcasting add, and its gradient to one more pass. The CPU's
convolutions add it for free, and get it back if nothing else joins it. Linear layers add it for
free too, but the backward pass of an activation behind one can sum the bias's gradient.
"""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..graph.aliasing import readers
from ..graph.analysis import Analysis, Target
from ..graph.layers import layer_of, trained_layer_of
from ..graph.layouts import has_bias_in_kernel, is_contiguous
from ..graph.nodes import add_call, condense, set_argument, sole_user
from ..graph.notes import dtype_of, facts_of, floats, is_steady, layout_of, notes, shape_of
from ..graph.op_table import ROW_NORMS, name_of, op_of, read
from ..graph.spelled_calls import linear_to_channels


def split_biases(graph: fx.Graph, target: Target) -> None:
    for layer in list(graph.nodes):
        op = read(layer, "conv", "linear")
        if op is None or not all(map(floats, (layer, op.options["weight"], op.options["bias"]))):
            continue
        if trained_layer_of(layer, target):  # Its kernels add the bias, and sum its gradient.
            continue
        weight, bias, is_on_gpu = op.options["weight"], op.options["bias"], target.is_on_gpu(layer)
        if op.kind == "linear":
            if is_on_gpu and (
                _shares_backward_pass(layer, bias) or _slows_the_product(layer, bias)
            ):
                _split(layer, layer, bias, 0)
        elif is_steady(bias) and is_on_gpu and (pixels := _pixels_of_a_norm(layer, weight, target)):
            _split(layer, pixels, bias, 0)
        elif is_steady(bias) or (
            is_on_gpu and not has_bias_in_kernel(shape_of(weight), layout_of(layer))
        ):
            # The weight's rank is that of a batch, though the call may have a single sample.
            _split(layer, layer, bias, len(shape_of(weight)) - 2)


def split_biases_of_own_layers(analysis: Analysis) -> bool:
    """A linear layer that this package's kernel will run takes in the chain behind it, even
    through the permutation that ends a ConvNeXt block. Says whether the graph has new nodes."""
    nodes = [x for x in analysis.graph.nodes if read(x, "linear")]
    nodes = [x for x in nodes if _runs_on_own_kernel(x, analysis.target, _ends_in_a_pass(x))]
    for node in nodes:
        op, user, dims_behind = op_of(node), sole_user(node), 0
        is_permuted = user and _permutes(user, [0, 3, 1, 2]) and _is_taken_by(user)
        if (
            user
            and is_permuted
            and analysis.aliasing.can_postpone(node.all_input_nodes, node, user)
        ):
            condense([node, user], linear_to_channels, *op.operands, *op.options.values())
            node, dims_behind = user, 2
        bias = op.options["bias"]
        if (
            is_steady(bias)
            and floats(bias)
            and shape_of(bias) == shape_of(op.options["weight"])[:1]
        ):
            _split(node, node, bias, dims_behind)
    return bool(nodes)


def _ends_in_a_pass(linear: fx.Node) -> bool:
    """An add before a layer norm has no pass of its own."""
    reader = sole_user(linear)
    is_normalized = (
        reader and read(reader, "add") and any(read(x, *ROW_NORMS) for x in reader.users)
    )
    return _is_taken_by(reader) and not is_normalized


def _runs_on_own_kernel(node: fx.Node, target: Target, saves_a_pass: bool) -> bool:
    layer = layer_of(node, target)
    is_covered = layer is not None and layer.writes_vectors()
    return bool(layer and is_covered and layer.is_faster(target, layer.filters * saves_a_pass))


def _permutes(node: fx.Node, order: list[int]) -> bool:
    return name_of(node) == "permute" and not node.kwargs and tree_leaves(node.args[1:]) == order


def _pixels_of_a_norm(conv: fx.Node, weight: fx.Node, target: Target) -> fx.Node | None:
    """The call that moves the channels to the end for a layer norm, as in ConvNeXt."""
    permuted, *others = [*readers(conv), None]
    if permuted is None or others != [None] or _runs_on_own_kernel(conv, target, False):
        return None
    # A 3-D convolution of one sample has four dimensions too.
    has_rows = len(shape_of(weight)) == 4 and _permutes(permuted, [0, 2, 3, 1])
    is_normalized = read(sole_user(permuted), *ROW_NORMS) and is_contiguous(layout_of(permuted))
    return permuted if has_rows and is_normalized else None


def _slows_the_product(linear: fx.Node, bias: fx.Node) -> bool:
    """With a bias, cuBLAS chooses slower kernels for float32 without TF32. On an H100 that costs
    ViT-S and ConvNeXt-T a quarter to a third more time at batch 1."""
    matmul: Any = torch.backends.cuda.matmul
    is_exact = dtype_of(linear) == torch.float32 and matmul.fp32_precision != "tf32"
    has_rows = is_steady(bias) and shape_of(bias) == shape_of(linear)[-1:]
    return is_exact and has_rows and _is_taken_by(sole_user(linear))


def _is_taken_by(reader: fx.Node | None) -> bool:
    """Whether a sum can add the bias for it."""
    if reader is not None and name_of(reader) in ("permute", "dropout"):
        return _is_taken_by(sole_user(reader))
    return read(reader, "activation", "add", "mul") is not None


def _shares_backward_pass(linear: fx.Node, bias: fx.Node) -> bool:
    activation = read(sole_user(linear), "activation")
    return (
        activation is not None
        and activation.options["activation"].name in ("relu", "gelu", "gelu_tanh", "silu")
        and shape_of(bias) == shape_of(linear)[-1:]
        and notes(linear).records_gradients
        and notes(bias).records_gradients
    )


def _split(layer: fx.Node, x: fx.Node, bias: fx.Node, dims_behind: int) -> None:
    """Adds the bias to `x`, which is the layer's result or a view of it."""
    own, ones, later = facts_of(bias), (1,) * dims_behind, list(readers(x))
    set_argument(layer, 2, "bias", None)
    with x.graph.inserting_before(x.next):
        if ones:
            facts = own._replace(shape=own.shape + ones, strides=own.strides + ones)
            bias = add_call(layer, facts, "view", bias, -1, *ones)
        elif x is not layer and own.dtype != dtype_of(x):  # A norm's addend has a say in its type.
            bias = add_call(layer, own._replace(dtype=dtype_of(x)), "to", bias, dtype_of(x))
        add = add_call(layer, facts_of(x), "add_", x, bias)
    notes(add).calls, notes(add).is_layer_bias = ("bias",), True
    notes(add).records_gradients = notes(layer).records_gradients
    for reader in later:
        reader.replace_input_with(x, add)
