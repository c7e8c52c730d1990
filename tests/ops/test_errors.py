import numpy as np
import pytest
import torch
from torch import nn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

ops = torch.ops.torch_naryeltwise


def quantized(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)


def nested(x, layout=torch.strided):
    return torch.nested.as_nested_tensor(list(x), layout=layout)


def train(x, given=None, **options):
    """The running statistics are parts of x, so the test sees whether they were written."""
    return ne.batch_norm(x if given is None else given, *x[:, :, 0], training=True, **options)


# Each call gets x of shape (2, 3, 4), which it must leave as it was.
BAD_CALLS = [
    (lambda x: ne.batch_norm(x, None, None), RuntimeError, "must be given unless training"),
    (lambda x: ne.batch_norm(x, x[0, :, 0], None), ValueError, "both running_mean and running_var"),
    (lambda x: train(x, eps=0), ValueError, "batch_norm: eps must be positive"),
    (lambda x: train(x, x[:1, :, :1]), ValueError, r"more than 1 value per channel.*\[1, 3, 1\]"),
    (lambda x: train(x, x[0, :, 0]), RuntimeError, "at least 2 dimensions"),
    (lambda x: train(x, x.int()), TypeError, "x must be a floating-point tensor"),
    (
        lambda x: train(x, weight=x[0, 0]),
        RuntimeError,
        r"weight has shape \[4\], but must have one",
    ),
    (lambda x: train(x, residual=x[:, :2]), RuntimeError, "does not broadcast to the shape of x"),
    (lambda x: train(x, x[:1], residual=x), RuntimeError, r"residual has shape \[2, 3, 4\]"),
    (lambda x: train(x, residual=1.0), TypeError, "batch_norm: residual must be a tensor"),
    (lambda x: train(x, momentum=None), TypeError, "momentum must be a number"),
    (lambda x: train(x, sum_activation="rel"), ValueError, "batch_norm: unknown activation 'rel'"),
    (
        lambda x: ne.batch_norm(x, *x[:, :1, 0].expand(2, 3), training=True),
        RuntimeError,
        "expanded",
    ),
    (
        lambda x: ne.batch_norm(x, *x.new_ones(2, 3).requires_grad_()),
        RuntimeError,
        "not differentiable with respect to running_mean",
    ),
    (lambda x: ne.group_norm(x, 2), RuntimeError, "group_norm: num_groups is 2"),
    (lambda x: ne.group_norm(x, 0), RuntimeError, "num_groups is 0"),
    (lambda x: ne.group_norm(x[:1, :, 0], 3), ValueError, "group_norm: Expected more than 1 value"),
    (lambda x: ne.layer_norm(x, [3]), RuntimeError, r"layer_norm: normalized_shape is \[3\]"),
    (lambda x: ne.layer_norm(x, []), RuntimeError, "at least one dimension"),
    (lambda x: ne.layer_norm(x, 4.0), TypeError, "normalized_shape must be an integer"),
    (lambda x: ne.rms_norm(x, 4, x[0]), RuntimeError, r"rms_norm: weight has shape \[3, 4\]"),
    (lambda x: ne.add_rms_norm(x, None, 4), TypeError, "add_rms_norm: residual must be a tensor"),
    (lambda x: ne.eltwise([]), ValueError, "eltwise: inputs must hold at least one tensor"),
    (lambda x: ne.eltwise([1, 2]), ValueError, "at least one tensor"),
    (lambda x: ne.eltwise(x), TypeError, "eltwise: inputs must be a list or tuple"),
    (lambda x: ne.eltwise([x, "1"]), TypeError, r"inputs\[1\] must be a tensor or a number"),
    (lambda x: ne.eltwise([x, 1j]), TypeError, r"inputs\[1\]"),
    (lambda x: ne.eltwise([x, x], "plus"), ValueError, "unknown op 'plus'.*sum, add, mean"),
    (lambda x: ne.eltwise([x, x], 3), TypeError, "op must be a string"),
    (lambda x: ne.eltwise([x, x, x], "pow", out=x), ValueError, "takes 2 inputs, but got 3"),
    (lambda x: ne.eltwise([x, x[..., :3]]), RuntimeError, r"\[1\].*\[2, 3, 3\].*\[2, 3, 4\]"),
    (lambda x: ne.eltwise([x.new_ones(0), x.new_ones(2)]), RuntimeError, "does not broadcast"),
    (lambda x: ne.eltwise([x, x], coeffs=[1], out=x), ValueError, "1 numbers for 2 inputs"),
    (lambda x: ne.eltwise([x], coeffs=[]), ValueError, "coeffs is empty"),
    (lambda x: ne.eltwise([x], coeffs=2), TypeError, "coeffs must be"),
    (lambda x: ne.eltwise([x], coeffs=[x.sum()]), TypeError, r"coeffs\[0\] must be a number"),
    (
        lambda x: ne.eltwise([x, x], coeffs=x[:, :, 0]),
        RuntimeError,
        r"coeffs must have shape \[2\]",
    ),
    (lambda x: ne.eltwise([x, x], "max", coeffs=[1, 1]), ValueError, "'sum' alone"),
    (lambda x: ne.eltwise([x.long()], coeffs=[0.5]), TypeError, "cannot hold these coeffs"),
    (lambda x: ne.eltwise([x, 1], "bitwise_or"), TypeError, "needs integer inputs"),
    (lambda x: ne.eltwise([x > 0, x > 1], "sub"), TypeError, "not defined for bool"),
    (lambda x: ne.eltwise([x, x, x], "where"), TypeError, "must be bool"),
    (lambda x: ne.eltwise([x, x.cfloat()]), TypeError, r"inputs\[1\] has type Complex"),
    (lambda x: ne.eltwise([x, x.to_sparse()]), TypeError, r"inputs\[1\] must be a dense tensor"),
    (lambda x: ne.eltwise([x, x.to("meta")]), RuntimeError, r"same device.*inputs\[1\] is on meta"),
    (lambda x: ne.eltwise([x.new_ones([1] * 17)]), ValueError, "rank 17, above the limit of 16"),
    (lambda x: ne.eltwise([x[0]], out=x), RuntimeError, r"out has shape \[2, 3, 4\].*\[3, 4\]"),
    (lambda x: ne.eltwise([x.half()], out=x), RuntimeError, "out has type Float.*Half"),
    (lambda x: ne.eltwise([x], out=x.to("meta")), RuntimeError, "out is on device meta"),
    (lambda x: ne.eltwise([x], out=[x]), TypeError, "out must be a tensor"),
    (lambda x: ne.eltwise([x + 1], out=x[:1].expand_as(x)), RuntimeError, "overlap one another"),
    (lambda x: ne.eltwise([(x + 1).requires_grad_()], out=x), RuntimeError, "requires grad"),
    (lambda x: ne.shortcut([x, x[:1]]), RuntimeError, r"differ only in dim 1.*\[1, 3, 4\]"),
    (lambda x: ne.shortcut([x, x[0]]), RuntimeError, "differ only in dim 1"),
    (lambda x: ne.shortcut([x], dim=3), IndexError, "dim=3 is out of range for rank 3"),
    (lambda x: ne.shortcut([x], channels="min"), ValueError, "unknown channels.*first, max"),
    (lambda x: ne.shortcut([x], coeffs=x[:1, 0]), RuntimeError, r"\[1\] or \[1, 3\]"),
    (lambda x: ne.shortcut([x, ne.Term(x[:, :1], x[0, :, 0])]), RuntimeError, "scale of inputs"),
    (lambda x: ne.shortcut([x.int()]), TypeError, "must be floating-point"),
    (lambda x: ne.fused_sum([x, 1]), TypeError, "must be a tensor or a Term"),
    (lambda x: ne.fused_sum(ne.Term(x)), TypeError, "list or tuple"),
    (lambda x: ne.fused_sum([ne.Term(x, bias=x[0, 0])]), RuntimeError, r"bias.*\[4\].*dim 1"),
    (lambda x: ne.fused_sum([ne.Term(x, x[0, 0])], dim=-4), IndexError, "dim=-4"),
    (lambda x: ne.fused_sum([ne.Term(x, [1])]), TypeError, "scale of inputs"),
    (lambda x: ne.fused_sum([ne.Term(x, coeff=x)]), TypeError, "coeff of inputs"),
    (lambda x: ne.fused_sum([ne.Term(x, activation="selu")]), ValueError, "fused_sum: unknown"),
    (lambda x: ne.fused_sum([x], activation=nn.SELU()), TypeError, "LeakyReLU.*but got SELU"),
    (lambda x: ne.fused_sum([x], dim=1.0), TypeError, "dim must be an integer"),
    (lambda x: ne.activation_sum(x, x, "selu", out=x), ValueError, "unknown.*relu, relu6"),
    (lambda x: ne.activation_sum(x, 1.0, "relu"), TypeError, "residual must be a tensor"),
    (lambda x: ne.activation_sum(x.int(), x.int(), "relu"), TypeError, "floating-point"),
    (lambda x: ne.activation_sum_(x[0], x + 1, "relu"), RuntimeError, r"x has shape \[3, 4\]"),
    (lambda x: ne.activation_sum_(x.int(), x, "relu"), TypeError, "x must be floating-point"),
    (
        lambda x: ne.activation_sum_(x.detach().requires_grad_(), x + 1, "relu"),
        RuntimeError,
        "leaf",
    ),
    (lambda x: ne.fused_sum([x], activation=torch.sin), TypeError, "or torch's matching function"),
    (lambda x: ne.fused_sum([x], activation=["relu"]), TypeError, "activation must be.*got list"),
    (lambda x: ne.Activation("selu"), ValueError, "unknown activation 'selu'.*mish"),
    (lambda x: ne.Activation("relu", slope=1), ValueError, "no parameter 'slope'"),
    (lambda x: ne.Activation("clipped_relu", floor=7), ValueError, "above its ceiling"),
    (lambda x: ne.normalize_bbox(x, p=0, out=x), ValueError, "p must be positive"),
    (lambda x: ne.normalize_bbox(x, eps=-1), ValueError, "eps must not be negative"),
    (
        lambda x: ne.normalize_bbox(x, x[0, 0], out=x),
        RuntimeError,
        r"weight has shape \[4\].*\[3\]",
    ),
    (lambda x: ne.normalize_bbox(x, end_dim=3), IndexError, "end_dim=3"),
    (lambda x: ne.normalize_bbox(x, end_dim=0), ValueError, "comes after end_dim=0"),
    (lambda x: ne.normalize_bbox(x.int()), TypeError, "floating-point"),
    (lambda x: ne.eltwise([x, quantized(x)]), TypeError, r"inputs\[1\] has type QInt8"),
    (lambda x: ne.eltwise([x, nested(x)]), TypeError, r"inputs\[1\] must be a dense tensor"),
    (lambda x: ne.fused_sum([nested(x, torch.jagged)]), TypeError, "fused_sum: .* jagged"),
    (lambda x: ne.eltwise([x.byte(), 300], "max"), ValueError, "is 300, which type Byte cannot"),
    (lambda x: ne.eltwise([-129, x.char()], "min"), ValueError, r"inputs\[0\] is -129"),
    (lambda x: ne.eltwise([x.byte(), 256], "and"), ValueError, "is 256, which type"),
    (lambda x: ne.eltwise([x, 2**70]), OverflowError, r"eltwise: inputs\[1\] is an integer too"),
    (lambda x: ne.fused_sum([x], dim=2**70), OverflowError, "fused_sum: dim is an integer too"),
    (lambda x: ne.eltwise([x], coeffs=[10**400]), OverflowError, "is too large for a float"),
    (lambda x: ne.normalize_bbox(x.to(torch.float8_e5m2)), TypeError, "x has type Float8"),
    (lambda x: ne.normalize_bbox(x, x[0, :, 0].cfloat()), TypeError, "weight has type Complex"),
    (lambda x: ne.eltwise([x], out=x.to_sparse()), TypeError, "out must be a dense tensor"),
    (lambda x: ne.eltwise([x > 0, x.byte(), 300], "where"), RuntimeError, "without overflow"),
    (lambda x: ne.eltwise([x.long()], coeffs=[2**53 + 1]), TypeError, "cannot hold these"),
    (lambda x: ne.eltwise([x > 0], coeffs=x[:1, 0, 0].long()), TypeError, "Bool, which cannot"),
    (lambda x: ne.eltwise([x], coeffs=np.array(2.0)), TypeError, "coeffs must be a tensor or"),
    (lambda x: ne.eltwise([x], coeffs=x[:1, 0, 0].cfloat()), TypeError, "coeffs has type Complex"),
    (
        lambda x: ne.shortcut([x], coeffs=x[:1, 0, 0].to_sparse()),
        TypeError,
        "coeffs must be a dense",
    ),
    (lambda x: ne.shortcut([x, x], coeffs=[1], out=x), ValueError, "1 numbers for 2"),
    (lambda x: ne.shortcut(x), TypeError, "shortcut: inputs must be a list or tuple"),
    (lambda x: ne.fused_sum([x.new_ones([1] * 17)]), ValueError, "above the limit"),
    (lambda x: ne.activation_sum_(x, x[..., :3] + 1, "relu"), RuntimeError, "does not broadcast"),
    (lambda x: ne.activation_sum(x, x.to("meta"), "relu"), RuntimeError, "residual is on meta"),
    (
        lambda x: ne.normalize_bbox(x, torch.ones(3, device="meta")),
        RuntimeError,
        "weight is on meta",
    ),
    (lambda x: ne.normalize_bbox(x, x[0, :, 0].to_sparse()), TypeError, "weight must be a dense"),
    (lambda x: ne.normalize_bbox(x.cfloat()), TypeError, "has type Complex"),
    (lambda x: ne.normalize_bbox(x.new_ones([1] * 17)), ValueError, "above the limit"),
    (lambda x: ops.shortcut(x), RuntimeError, r"type 'List\[Tensor\]'"),
    (lambda x: ops.activation_sum(x, None, "relu"), TypeError, "x and residual must be tensors"),
    (lambda x: ops.normalize_bbox(x, x[0, :, 0], weight_number=2), ValueError, "not both"),
    (
        lambda x: ops.fused_sum([x], term_activations="relu", term_parameters=[1]),
        ValueError,
        "left over",
    ),
    (lambda x: ops.eltwise([x], numbers=[1j], number_positions=[1]), TypeError, "is complex"),
    (lambda x: ops.eltwise(x), RuntimeError, r"type 'List\[Tensor\]' for argument 'inputs'"),
    (lambda x: ops.eltwise([]), ValueError, "at least one tensor"),
    (lambda x: ops.eltwise([x, x[..., :3]]), RuntimeError, "does not broadcast"),
    (lambda x: ops.eltwise([x, x.to("meta")]), RuntimeError, "same device"),
    (lambda x: ops.eltwise([x, x.to_sparse_csr()]), TypeError, "must be a dense tensor"),
    (lambda x: ops.eltwise([x.new_ones([1] * 17)]), ValueError, "above the limit"),
    (lambda x: ops.eltwise.out([x, x], coeffs=[1], out=x), ValueError, "1 numbers for 2"),
    (lambda x: ops.shortcut([]), ValueError, "at least one"),
    (lambda x: ops.shortcut([x], dim=-4), IndexError, "dim=-4"),
    (lambda x: ops.shortcut([x, quantized(x)]), TypeError, "has type QInt8"),
    (lambda x: ops.activation_sum_(x, x.cfloat(), "relu"), TypeError, "residual has type Complex"),
    (lambda x: ops.normalize_bbox(x.to_sparse()), TypeError, "x must be a dense tensor"),
    (lambda x: ops.normalize_bbox(x, start_dim=2**40), IndexError, "start_dim"),
    (lambda x: ops.normalize_bbox(x, p=float("nan")), ValueError, "p must be positive"),
    (lambda x: ops.eltwise([x], numbers=[1], number_positions=[2]), ValueError, "must rise"),
    (lambda x: ops.eltwise([x], numbers=[1]), ValueError, "1 numbers, but 0"),
    (lambda x: ops.fused_sum([x, x], roles="x"), ValueError, "1 letters for 2 inputs"),
    (lambda x: ops.fused_sum([x, x], roles="sx"), ValueError, "must start with x"),
    (lambda x: ops.fused_sum([x, x, x], roles="xss"), ValueError, "two scales"),
    (lambda x: ops.fused_sum([x], term_numbers=[1]), ValueError, "need 3 each"),
    (lambda x: ops.fused_sum([x], term_activations="relu,relu"), ValueError, "2 names for 1"),
    (lambda x: ops.fused_sum([x], term_activations="power"), ValueError, "lacks the parameters"),
    (lambda x: ops.fused_sum([x], "relu", [1]), ValueError, "has 0 parameters"),
    (lambda x: ops.fused_sum([x], "clipped_relu", [7]), ValueError, "above its ceiling"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")  # sparse, nested and quantized tensors
@pytest.mark.parametrize("call, error, message", BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
def test_bad_calls_name_the_cause_and_write_nothing(call, error, message, device):
    x = torch.randn(2, 3, 4, device=device)
    before = x.clone()
    with pytest.raises(error, match=message):
        call(x)
    assert torch.equal(x, before)
    assert torch.equal(ne.eltwise([x, x]), 2 * before)


def test_only_a_zero_d_cpu_tensor_may_join_gpu_inputs(gpu):
    x = torch.ones(2, 1, device=gpu)
    with pytest.raises(RuntimeError, match=r"the scale of inputs\[0\] is on cpu"):
        ne.fused_sum([ne.Term(x, scale=torch.ones(1))])
