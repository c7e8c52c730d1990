"""A pretrained ResNet-18 whose batch norms, residual adds and ReLUs are done by fused_sum.

Classifies a photograph with it and with the stock model: in float32 on the CPU and, if there is
a GPU, in float16 on that. Needs timm and scikit-image, and downloads 47 MB of weights.
"""

import copy
from typing import Any

import timm
import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import torch_naryeltwise as ne


class ConvNorm(nn.Module):
    """A convolution whose batch norm is left for the next fused_sum to apply."""

    scale: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        self.conv = conv
        # These stay in float32, whatever the convolution's type.
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        self.register_buffer("scale", scale.detach())
        self.register_buffer("bias", (norm.bias - norm.running_mean * scale).detach())

    def forward(self, x: Tensor) -> ne.Term:
        return ne.Term(self.conv(x), self.scale, self.bias)


class Block(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.first = ConvNorm(stock.conv1, stock.bn1)
        self.second = ConvNorm(stock.conv2, stock.bn2)
        self.skip = ConvNorm(*stock.downsample) if stock.downsample else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = ne.fused_sum([self.first(x)], activation="relu")
        return ne.fused_sum([self.second(hidden), self.skip(x)], activation="relu")


class FusedResNet(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stem = ConvNorm(stock.conv1, stock.bn1)
        blocks = [*stock.layer1, *stock.layer2, *stock.layer3, *stock.layer4]
        self.rest = nn.Sequential(stock.maxpool, *map(Block, blocks), stock.global_pool, stock.fc)

    def forward(self, x: Tensor) -> Any:
        return self.rest(ne.fused_sum([self.stem(x)], activation="relu"))


def milliseconds(model: nn.Module, images: Tensor) -> float:
    names = {"model": model, "images": images}
    timer = Timer("model(images)", globals=names, num_threads=torch.get_num_threads())
    return float(timer.blocked_autorange(min_run_time=1).median) * 1e3


def compare(
    pretrained: nn.Module, image: Tensor, device: str, dtype: torch.dtype, batches: list[int]
) -> None:
    stock = copy.deepcopy(pretrained).to(device)
    fused = FusedResNet(stock)
    # This converts the convolutions that the two models share.
    stock.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    image = image.to(device, dtype)

    print(f"\n{device}, {dtype}, channels_last")
    ours, theirs = (model(image)[0].float().softmax(0) for model in (fused, stock))
    top, stock_top = (scores.topk(5).indices.tolist() for scores in (ours, theirs))
    # Not in order: two of this photograph's classes are closer than float16's rounding.
    if set(top) != set(stock_top):
        raise SystemExit(f"The top five classes differ: {top} and {stock_top}")
    labels = timm.data.ImageNetInfo()
    for i in top:
        print(f"  {labels.index_to_description(i):24} fused {ours[i]:.5f}   stock {theirs[i]:.5f}")
    for batch in batches:
        images = image.repeat(batch, 1, 1, 1).contiguous(memory_format=torch.channels_last)
        fast, slow = milliseconds(fused, images), milliseconds(stock, images)
        print(f"  batch {batch}: fused {fast:.2f} ms, stock {slow:.2f} ms")


@torch.no_grad()
def main() -> None:
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(pretrained))
    image = transform(Image.fromarray(data.chelsea())).unsqueeze(0)
    compare(pretrained, image, "cpu", torch.float32, batches=[1])
    if torch.cuda.is_available():
        compare(pretrained, image, "cuda", torch.float16, batches=[1, 64])


if __name__ == "__main__":
    main()
