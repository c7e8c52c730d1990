"""The models in data/format*.zip. Pickles name these classes, so they must not change.

`python tests/stored_models.py tests/data/format2.zip` stores them with the installed release.
"""

import io
import sys
import zipfile
from collections import OrderedDict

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


def nothing_to_fuse():
    return nn.Sequential(nn.Conv2d(C, C, 1), nn.MaxPool2d(1))


FUSED = [Residual, Folded, EverySite, UntracedRoot, UntracedChild, OtherNorms, Chunks, Dense]
FUSED += [InputNormalization, Frozen, nothing_to_fuse]
BRANCHING_ON_DATA = [UntracedRoot, UntracedChild]


def build(make, seed):
    """In eval mode, with every tensor random."""
    torch.manual_seed(seed)
    model = make().eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("var", "std")):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.7)
    return model if make is OurModules else ne.fuse(model, (torch.randn(2, C, 3, 5),))


@torch.no_grad()
def store(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for make in [*FUSED, OurModules]:
            model, x = build(make, seed=0), torch.randn(3, C, 5, 3)
            files = {
                "whole.pt": (torch.save, model),
                "state_dict.pt": (torch.save, model.state_dict()),
                "answer.pt": (torch.save, (x, model(x))),
            }
            if make not in BRANCHING_ON_DATA:
                files["exported.pt2"] = torch.export.save, torch.export.export(model, (x,))
                for node in files["exported.pt2"][1].graph.nodes:
                    node.meta.pop("stack_trace", None)  # It holds the writer's own paths.
            for name, (save, value) in files.items():
                save(value, file := io.BytesIO())
                archive.writestr(f"{make.__name__}/{name}", file.getvalue())


if __name__ == "__main__":
    import stored_models  # Pickles must name this module, not __main__.

    stored_models.store(sys.argv[1])
