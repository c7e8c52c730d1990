"""Small models around one forward function, and the checks that every fused model must pass."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_naryeltwise as ne

C = 8


def batch_norm(channels=C, kind=nn.BatchNorm2d, **options):
    norm = kind(channels, **options)
    for tensor in (norm.running_mean, norm.weight, norm.bias):
        if tensor is not None:
            nn.init.normal_(tensor)
    if norm.running_var is not None:
        nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


class Parts(nn.Module):
    """forward(self, x) is the given function, which picks from these parts and its own."""

    def __init__(self, function, **own):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Conv2d(C, C, 3, padding=1, bias=False) for _ in range(3))
        self.biased, self.narrow = nn.Conv2d(C, C, 1), nn.Conv2d(C, 3, 1, bias=False)
        self.bn, self.bn2, self.narrow_bn = batch_norm(), batch_norm(), batch_norm(3)
        self.relu, self.idle = nn.ReLU(inplace=True), nn.Identity()
        self.gamma = nn.Parameter(torch.randn(C))
        self.register_buffer("shift", torch.randn(1, C, 1, 1))
        for name, part in own.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def with_block(function, **own):
    """Also has a block that can be fused by itself."""
    block = nn.Sequential(nn.Conv2d(C, C, 1), batch_norm(), nn.ReLU())
    return Parts(function, block=nn.Sequential(block), blocks=nn.ModuleList([block]), **own)


def for_dynamo(function):
    """The quick tracer refuses a `try`, and so hands the function to Dynamo."""

    def forward(m, x):
        try:
            return function(m, x)
        finally:
            pass

    return forward


def units():
    """Three convolutions, each with its norm and its activation."""
    convolutions = nn.Conv2d(C, C, 3, padding=1), nn.Conv2d(C, C, 1, bias=False), nn.Conv2d(C, C, 1)
    pairs = zip(convolutions, (nn.ReLU(), nn.SiLU(), nn.Identity()), strict=True)
    return nn.Sequential(*(x for conv, act in pairs for x in (conv, batch_norm(), act))).eval()


def images(device="cpu", batch=2, side=6):
    return torch.randn(batch, C, side, side + 1, device=device)


def order_of(x):
    """The strides that say where the elements lie."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def assert_same_answers(fused, model, x, tolerance=2e-5, reference_device=None):
    """Also for what the model writes into its input."""
    own, wide = x.clone(), x.to(reference_device, torch.double, copy=True)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = copy.deepcopy(model).to(reference_device).double()(wide)
        found = tree_map_only(torch.Tensor, torch.Tensor.double, (fused(own), own))
    place = reference_device and x.device
    expected = tree_map_only(torch.Tensor, lambda y: y.to(place, torch.double), (expected, wide))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def fuse_and_check(model, device="cpu"):
    """At other sizes and layouts too."""
    model = model.to(device)
    fused = ne.fuse(model, (images(device),))
    assert "the call raised" not in ne.explain(fused)
    assert_same_answers(fused, model, images(device, 1, 9))
    assert_same_answers(fused, model, images(device, 3).to(memory_format=torch.channels_last))
    return fused


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and name not in ("convolution", "empty_strided", "empty", "mean"):
            self.calls[name.replace("native_", "").replace("cudnn_", "").rstrip("_")] += 1
        return func(*args, **kwargs or {})


def kernels_of(model, *args, **kwargs):
    """How often each op runs, but for views, convolutions and means."""
    with _Recorder() as recorder:
        model(*args, **kwargs)
    return dict(recorder.calls)


def sums_in(model, *args, **kwargs):
    return kernels_of(model, *args, **kwargs).get("fused_sum", 0)


def assert_alike(fused, model, *args, **kwargs):
    """The same answer as the model in its own type, where float64 would take another path."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = fused(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)
