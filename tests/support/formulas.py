"""What the ops must give, in native torch ops and float64."""

import functools
import operator

import torch
import torch.nn.functional as F

import torch_naryeltwise as ne

# id: (as the package takes it, formula)
ACTIVATIONS = {
    "identity": ("identity", lambda x: x),
    "relu": ("relu", F.relu),
    "relu6": ("relu6", F.relu6),
    "tanh": ("tanh", torch.tanh),
    "sigmoid": ("sigmoid", torch.sigmoid),
    "silu": ("silu", F.silu),
    "mish": ("mish", F.mish),
    "gelu": ("gelu", lambda x: x * 0.5 * torch.erfc(-x * 0.5**0.5)),
    "gelu_tanh": ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    "hardswish": ("hardswish", F.hardswish),
    "hardsigmoid": ("hardsigmoid", lambda x: F.hardtanh(x + 3, 0, 6) / 6),
    "leaky_relu": ("leaky_relu", F.leaky_relu),
    "steep_leaky_relu": (ne.Activation("leaky_relu", slope=1.5), lambda x: F.leaky_relu(x, 1.5)),
    "clipped_relu": (
        ne.Activation("clipped_relu", floor=-0.5, ceiling=1),
        lambda x: F.hardtanh(x, -0.5, 1),
    ),
    "elu": ("elu", F.elu),
    "deep_elu": (ne.Activation("elu", alpha=1.75), lambda x: F.elu(x, 1.75)),
    "softplus": ("softplus", F.softplus),
    "sharp_softplus": (
        ne.Activation("softplus", beta=3, threshold=9),
        lambda x: F.softplus(x, 3, 9),
    ),
    "affine": (ne.Activation("power", scale=2, shift=-1), lambda x: 2 * x - 1),
    "square": (ne.Activation("power", exp=2, scale=0.5, shift=1), lambda x: (1 + x / 2) ** 2),
    "cube": (ne.Activation("power", exp=3, scale=0.25), lambda x: (x / 4) ** 3),
    "root": (ne.Activation("power", exp=0.5, shift=64), lambda x: (x + 64) ** 0.5),
    "inverse_root": (ne.Activation("power", exp=-0.5, shift=64), lambda x: (x + 64) ** -0.5),
    "power": (
        ne.Activation("power", exp=1.5, scale=1 / 64, shift=1),
        lambda x: (1 + x / 64) ** 1.5,
    ),
}
_FORMULA_OF = {None: lambda x: x, **dict(ACTIVATIONS.values())}


def _fold(op):
    return lambda *inputs: functools.reduce(op, inputs)


FOLDS = {
    "sum": _fold(operator.add),
    "mean": lambda *inputs: sum(inputs) / len(inputs),
    "prod": _fold(operator.mul),
    "max": lambda *inputs: torch.stack(torch.broadcast_tensors(*inputs)).amax(0),
    "min": lambda *inputs: torch.stack(torch.broadcast_tensors(*inputs)).amin(0),
    "sub": _fold(operator.sub),
    "div": _fold(operator.truediv),
}
BINARY = {
    "pow": torch.pow,
    "mod": torch.remainder,
    "fmod": torch.fmod,
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
}
COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
}


def _along(value, dim, rank):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.double()
    return value.view(-1, *[1] * (rank - 1 - dim % rank)) if value.dim() == 1 else value


def _as_term(item):
    return item if isinstance(item, ne.Term) else ne.Term(item)


def _term(term, dim, rank):
    value = term.x.double()
    if term.scale is not None:
        value = value * _along(term.scale, dim, rank)
    if term.bias is not None:
        value = value + _along(term.bias, dim, rank)
    return term.coeff * _FORMULA_OF[term.activation](value)


def fused_sum(inputs, activation=None, dim=1):
    terms = [_as_term(item) for item in inputs]
    parts = [part for term in terms for part in (term.x, term.scale, term.bias)]
    rank = max(part.dim() for part in parts if isinstance(part, torch.Tensor))
    return _FORMULA_OF[activation](FOLDS["sum"](*(_term(term, dim, rank) for term in terms)))


def activation_sum(x, residual, activation):
    return _FORMULA_OF[activation](x.double()) + residual.double()


def shortcut(inputs, coeffs=None, channels="first", activation=None, dim=1):
    terms = [_as_term(item) for item in inputs]
    values = [_term(term, dim, term.x.dim()).movedim(dim, -1) for term in terms]
    widths = [value.shape[-1] for value in values]
    width = widths[0] if channels == "first" else max(widths)
    total = 0
    for i, value in enumerate(values):
        value = F.pad(value[..., :width], (0, max(width - widths[i], 0)))
        total = total + (value if coeffs is None else value * coeffs[i])
    return _FORMULA_OF[activation](total.movedim(-1, dim))


def normalize_bbox(x, weight=None, p=2, eps=1e-10, start_dim=1, end_dim=None):
    x = x.double()
    first = start_dim % x.dim()
    last = first if end_dim is None else end_dim % x.dim()
    powers = x.where(x != 0, 1).abs().pow(p).where(x != 0, 0)  # with a derivative of 0 at 0
    sums = powers.sum(tuple(range(first, last + 1)), keepdim=True)
    if isinstance(weight, torch.Tensor):
        shape = x.shape[first : last + 1] if weight.numel() not in (1, x.shape[first]) else (-1,)
        weight = weight.to(x).reshape(*shape, *[1] * (x.dim() - first - len(shape)))
    return (1 if weight is None else weight) * x / (sums + eps) ** (1 / p)


def _wide(*tensors):
    """Contiguous too, since PyTorch's channels_last group norm is inexact at a large mean."""
    return [None if x is None else x.double().contiguous() for x in tensors]


def _after_norm(value, activation=None, residual=None, sum_activation=None):
    value = _FORMULA_OF[activation](value)
    return _FORMULA_OF[sum_activation](value if residual is None else value + residual.double())


def _affine(value, weight, bias):
    return _term(ne.Term(value, weight, bias), 1, value.dim())


def batch_norm(
    x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5, **rest
):
    """It updates the running statistics only if they are float64."""
    value = F.batch_norm(*_wide(x, mean, var), None, None, training, momentum, eps)
    return _after_norm(_affine(value, weight, bias), **rest)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5, **rest):
    groups = x.double().reshape(len(x), num_groups, x.shape[1:].numel() // num_groups)
    return _after_norm(
        _affine(layer_norm(groups, groups.shape[2:], eps=eps).view(x.shape), weight, bias), **rest
    )


def rms_norm(x, normalized_shape, weight=None, eps=None):
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float)).eps if eps is None else eps
    dims = tuple(range(-len(normalized_shape), 0))
    x = x.double()
    value = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return value if weight is None else value * weight.double()


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    x, dims = x.double(), tuple(range(-len(normalized_shape), 0))
    value = rms_norm(x - x.mean(dims, keepdim=True), normalized_shape, weight, eps)
    return value if bias is None else value + bias.double()


def _rounded_sum(x, residual):
    """The gradient passes through the rounding unrounded."""
    total = x.double() + residual.double()
    return total + ((x + residual).double() - total).detach()


def add_layer_norm(x, residual, *arguments, **keywords):
    total = _rounded_sum(x, residual)
    return layer_norm(total, *arguments, **keywords), total


def add_rms_norm(x, residual, normalized_shape, weight=None, eps=None):
    total = _rounded_sum(x, residual)
    eps = (
        torch.finfo(torch.promote_types((x + residual).dtype, torch.float)).eps
        if eps is None
        else eps
    )
    return rms_norm(total, normalized_shape, weight, eps), total


def assert_same_gradients(result, exact, leaves, grad=None):
    """`exact` is the formula of the same leaves, which it widens, so each gradient rounds once."""
    grad = torch.randn_like(result) if grad is None else grad
    ours = torch.autograd.grad(result, leaves, grad, materialize_grads=True)
    theirs = torch.autograd.grad(exact, leaves, grad.double(), materialize_grads=True)
    for own, expected in zip(ours, theirs, strict=True):
        rtol = {torch.half: 1e-3, torch.bfloat16: 1.6e-2, torch.float: 1.3e-6}.get(own.dtype, 1e-7)
        # A gradient is a sum, which may add the arithmetic's rounding of its terms' magnitudes.
        size = max(expected.abs().max().item(), 1) if own.numel() else 1
        count = max(result.numel() / max(own.numel(), 1), 1)
        unit = 1e-12 if result.dtype == torch.double == own.dtype else 1e-5
        atol = unit * max(size, count**0.5)
        torch.testing.assert_close(own, expected, rtol=rtol, atol=atol)


def assert_matches(result, exact, dtype):
    """Within assert_close's default tolerance for the type, which the result must have."""
    torch.testing.assert_close(result, exact.to(dtype), equal_nan=True)
