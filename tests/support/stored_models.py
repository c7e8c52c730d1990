"""The models in data/format*.zip. Pickles name these classes, so they must not change.

`python tests/support/stored_models.py tests/data/format2.zip` adds those that the archive lacks,
with the installed release. Release 0.1 writes format1.zip. Release 0.2 writes format2.zip, and also
format1_in_2.zip, whose models have loaded the state dicts of format1.zip.
"""

import io
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

import torch_naryeltwise as ne

C = 4


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(C, C, 1), nn.Conv2d(C, C, 1, bias=False)
        self.narrow, self.bn = nn.Conv2d(C, 2, 1), nn.BatchNorm2d(C)
        self.gamma = nn.Parameter(torch.ones(C, 1, 1))


class Residual(Layers):
    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return F.leaky_relu(y, 0.1)


class Folded(Layers):
    def forward(self, x):
        weight = self.other.weight - self.other.weight.mean(1, keepdim=True)
        return self.bn(self.conv(F.conv2d(x, weight * 2, self.gamma.flatten()).tanh()))


class EverySite(Layers):
    def forward(self, x):
        y = self.bn(self.conv(x))
        y[:, :2] += self.narrow(x)
        top = torch.maximum(y, x).maximum(self.other(x))
        gated = y * x.mean((2, 3), keepdim=True).sigmoid() + x
        joined = torch.cat([top, F.normalize(gated) * self.gamma, x], 1)
        return OrderedDict(joined=joined, rest=[y.view(x.size(0), -1)[:, :3] / x.shape[-1], None])


class UntracedRoot(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = Residual(), nn.ModuleList([Residual(), Folded()])
        self.head = nn.Conv2d(C, 2, 1)

    def forward(self, x):
        x = self.first(x) if x.abs().sum() > 0 else x
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class UntracedChild(Layers):
    def __init__(self):
        super().__init__()
        self.model = UntracedRoot()

    def forward(self, x):
        return (self.narrow(self.bn(x).relu()) + self.model(x)).sigmoid()


class OtherNorms(Layers):
    def __init__(self):
        super().__init__()
        self.group, self.layer = nn.GroupNorm(2, C), nn.LayerNorm(C)

    def forward(self, x):
        y = F.silu(self.group(self.conv(x))) + x
        z = (y + self.bn(x)).permute(0, 2, 3, 1)
        return self.layer(z) * self.gamma.flatten() + z


class Chunks(Layers):
    def __init__(self):
        super().__init__()
        self.stem, self.inner = Residual(), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        parts = list(self.stem(x).chunk(2, 1))
        parts.append(F.silu(self.inner(parts[-1])) + parts[-1])
        return torch.cat(parts, 1)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(True), nn.Conv2d(width, 2, 1))
            for width in (C, C + 2)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class InputNormalization(Layers):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, C, 1, 1))
        self.register_buffer("std", torch.ones(1, C, 1, 1))

    def forward(self, x):
        y = self.conv((x / 255 - self.mean) / self.std)
        return self.bn((y - x) / 3).relu()


class Frozen(Layers):
    def __init__(self):
        super().__init__()
        self.frozen, self.drop = FrozenBatchNorm2d(C), StochasticDepth(0.5, "row")

    def forward(self, x):
        zeros = torch.zeros(x.size(0), 1, x.size(2), x.size(3), dtype=x.dtype)
        y = self.drop(self.frozen(self.conv(x))) + x
        return torch.cat([y.clamp(max=float("inf")).to(torch.float64), zeros], 1)


class OurModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.eltwise = ne.nn.Eltwise("SUM", nn.Parameter(torch.ones(2)))
        self.largest = ne.nn.Eltwise("max")
        self.shortcut = ne.nn.Shortcut(torch.ones(2), "max", ne.Activation("swish"))
        self.residual = ne.nn.ActivationSum(nn.LeakyReLU(0.2), inplace=True)
        self.weighted = ne.nn.WeightedSum(2, C, "softmax", "mish")
        self.norm = ne.nn.NormalizeBBox(C)

    def forward(self, x):
        y = self.shortcut(self.eltwise(x, x.sin())[:, :2], self.largest(x, 0.5))
        return self.norm(self.weighted(self.residual(y, x), x))


class SeBlock(nn.Module):
    """As in timm's seresnet18, the last norm starts at zero."""

    def __init__(self, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(C, C, 3, stride, 1, bias=False), nn.BatchNorm2d(C)
        self.conv2, self.bn2 = nn.Conv2d(C, C, 3, 1, 1, bias=False), nn.BatchNorm2d(C)
        self.se = nn.Sequential(nn.Conv2d(C, 2, 1), nn.ReLU(True), nn.Conv2d(2, C, 1), nn.Sigmoid())
        projection = nn.Conv2d(C, C, 1, stride, bias=False), nn.BatchNorm2d(C)
        self.downsample = nn.Sequential(*projection) if stride > 1 else nn.Identity()
        self.act = nn.ReLU(True)
        nn.init.zeros_(self.bn2.weight)

    def forward(self, x):
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        y = y * self.se(y.mean((2, 3), keepdim=True))
        y += self.downsample(x)
        return self.act(y)


class SeResNet(nn.Sequential):
    def __init__(self):
        stem = nn.Conv2d(C, C, 3, 1, 1, bias=False), nn.BatchNorm2d(C), nn.ReLU(True)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(C, 3)
        super().__init__(*stem, SeBlock(1), SeBlock(2), *head)

    def adjust(self):
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.uniform_(0.3, 1)
            elif isinstance(module, nn.Conv2d):
                module.reset_parameters()


class TinyNorm(nn.Sequential):
    """Release 0.1 folded a norm only if the weights then suited float16."""

    def __init__(self):
        super().__init__(*(x for _ in range(3) for x in (nn.Conv2d(C, C, 1), nn.BatchNorm2d(C))))

    def adjust(self):
        self[5].weight.fill_(1e-4)


class SharedConvolution(Layers):
    """Only the last use of `other` is folded, and only the first of `conv`."""

    def __init__(self):
        super().__init__()
        self.tiny = nn.BatchNorm2d(C)

    def adjust(self):
        self.tiny.weight.fill_(1e-4)

    def forward(self, x):
        others = self.tiny(self.other(x)), self.tiny(self.other(x.sin())), self.bn(self.other(x))
        return *others, self.bn(self.conv(x)), self.tiny(self.conv(x.cos()))


class AmbiguousFolds(SharedConvolution):
    """Its keys would be the same if the second use were folded, in place of the third."""

    def forward(self, x):
        return [2 * norm(self.other(x)) for norm in (self.tiny, self.tiny, self.bn)]


class ZeroDivisor(Layers):
    """Release 0.1 left the division out of the sum, though the keys do not show it."""

    def adjust(self):
        self.gamma[0] = 0

    def forward(self, x):
        return torch.where(self.gamma == 0, x, self.bn(x) / self.gamma)


class InfiniteScale(Layers):
    """Release 0.1 left the addition out of the sum, though the keys do not show it."""

    def adjust(self):
        self.bn.weight[0], self.bn.running_mean[0] = torch.inf, -torch.inf

    def forward(self, x):
        return self.bn(x + 1).tanh()[:, 1:]


class Routed(nn.Module):
    """Its weights decide which submodule is called, and so which one was traced."""

    def __init__(self):
        super().__init__()
        self.experts, self.votes = nn.ModuleList([Residual(), Folded()]), nn.Linear(1, 2, False)
        self.register_buffer("calls", torch.zeros(()))
        self.votes.weight.data = torch.tensor([[1.0], [0.0]])

    def adjust(self):
        self.votes.weight.copy_(torch.tensor([[0.0], [1.0]]))

    def forward(self, x):
        self.calls += 1
        return self.experts[int(self.votes.weight.argmax())](x)


class MisleadingTrace(Layers):
    """Its trace takes the other branch, so release 0.1 kept it and fused its submodule."""

    def __init__(self):
        super().__init__()
        self.block = Residual()

    def forward(self, x):
        return self.block(x) if isinstance(x, torch.Tensor) else self.bn(x)


class Idioms(Layers):
    def __init__(self):
        super().__init__()
        self.elu, self.softplus = nn.ELU(), nn.Softplus()

    def forward(self, x):
        y = self.bn(x)
        y = y * F.relu6(y + 3) / 6 + F.pad(self.narrow(x), (0, 0, 0, 0, 0, 2))
        z = self.softplus(self.bn(self.elu(self.conv(y))))
        z = self.bn(torch.cat([z[:, :2] + self.narrow(y), z[:, 2:]], 1))
        return z * self.softplus(z).tanh() + self.other(x)


def nothing_to_fuse():
    return nn.Sequential(nn.Conv2d(C, C, 1), nn.MaxPool2d(1))


FUSED = [Residual, Folded, EverySite, UntracedRoot, UntracedChild, OtherNorms, Chunks, Dense]
FUSED += [InputNormalization, Frozen, nothing_to_fuse]
EXPORTED = [make for make in [*FUSED, OurModules] if make not in (UntracedRoot, UntracedChild)]
# These test how a state dict of release 0.1 is read.
FORMAT1_ONLY = [SeResNet, TinyNorm, SharedConvolution, AmbiguousFolds, ZeroDivisor, InfiniteScale]
FORMAT1_ONLY += [Routed, MisleadingTrace, Idioms]
CONTENTS = {
    "format1": [*FUSED, OurModules, *FORMAT1_ONLY],
    "format2": [*FUSED, OurModules],
    "format1_in_2": [Folded, EverySite, UntracedRoot, UntracedChild],
}


def example():
    return torch.randn(2, C, 3, 5)


@torch.no_grad()
def trained(make, seed):
    """In eval mode, with every tensor random but for those that the model adjusts."""
    torch.manual_seed(seed)
    model = make().eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("var", "std")):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.7)
    if hasattr(model, "adjust"):
        model.adjust()
    return model


def build(make, seed):
    model = trained(make, seed)
    return model if make is OurModules else ne.fuse(model, (example(),))


def stored(archive, make, name):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"data/{archive}.zip") as files:
        file = io.BytesIO(files.read(f"{make.__name__}/{name}"))
    return torch.export.load(file) if name.endswith("pt2") else torch.load(file, weights_only=False)


@torch.no_grad()
def files_of(make, archive):
    model = build(make, seed=1 if archive == "format1_in_2" else 0)
    if archive == "format1_in_2":
        model.load_state_dict(stored("format1", make, "state_dict.pt"))
    x = torch.randn(3, C, 5, 3)
    yield "whole.pt", torch.save, model
    yield "state_dict.pt", torch.save, model.state_dict()
    yield "answer.pt", torch.save, (x, model(x))
    if make in EXPORTED and archive != "format1_in_2":
        program = torch.export.export(model, (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the writer's own paths.
        yield "exported.pt2", torch.export.save, program


def store(path):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for make in CONTENTS[path.stem]:
            if f"{make.__name__}/whole.pt" not in archive.namelist():
                for name, save, value in files_of(make, path.stem):
                    save(value, file := io.BytesIO())
                    archive.writestr(f"{make.__name__}/{name}", file.getvalue())


if __name__ == "__main__":
    import stored_models  # Pickles must name this module, not __main__.

    stored_models.store(Path(sys.argv[1]))
