"""Classifies photographs with a pretrained ResNet-50, stock and fused, and times both.

Needs timm and scikit-image, and downloads 100 MB of weights.
"""

import timm
import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import torch_naryeltwise as ne

PHOTOGRAPHS = ["chelsea", "coffee", "rocket", "astronaut"]


def milliseconds(model: nn.Module, images: Tensor) -> float:
    names = {"model": model, "images": images}
    timer = Timer("model(images)", globals=names, num_threads=torch.get_num_threads())
    return float(timer.blocked_autorange(min_run_time=1).median) * 1e3


@torch.no_grad()
def main() -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.fromarray(getattr(data, x)())) for x in PHOTOGRAPHS])
    if torch.cuda.is_available():
        model.to("cuda", torch.float16, memory_format=torch.channels_last)
        images = images.to("cuda", torch.float16, memory_format=torch.channels_last)

    fused = ne.fuse(model, (images[:1],))

    print(ne.explain(fused), end="\n\n")
    labels = timm.data.ImageNetInfo()
    for who, classifier in (("stock", model), ("fused", fused)):
        print(f"{who}: {milliseconds(classifier, images[:1]):.2f} ms an image on {images.device}")
        for name, scores in zip(PHOTOGRAPHS, classifier(images).float().softmax(1), strict=True):
            label = labels.index_to_description(int(scores.argmax()))
            print(f"  {name:10} {scores.max():.5f}  {label}")


if __name__ == "__main__":
    main()
