"""Fine-tunes a pretrained ResNet-18 on scikit-learn's digits, in eager and through the back end.

Needs timm, scikit-learn, matplotlib and tqdm, and downloads 45 MB of weights. It plots both loss
curves into finetune.png. The digits are Alpaydin and Kaynak's, from the UCI repository.
"""

import copy
import statistics
import time

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Two CPU cores would need an hour for the images that keep a GPU busy.
SIDE, BATCH = (224, 128) if DEVICE == "cuda" else (64, 32)
STEPS, HELD_OUT = 80, 300


def digits() -> tuple[Tensor, Tensor]:
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1
    return images.to(DEVICE), torch.tensor(data.target)[order].to(DEVICE)


def predict(model: nn.Module, images: Tensor) -> Tensor:
    enlarged = F.interpolate(images, SIDE, mode="bilinear").expand(-1, 3, -1, -1)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        scores: Tensor = model(enlarged.contiguous(memory_format=torch.channels_last))
    return scores.float()


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int, name: str) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    generator = torch.Generator().manual_seed(0)  # Both runs see the same batches.
    losses, seconds = [], []
    for _ in (progress := tqdm(range(steps), desc=name)):
        start, batch = (
            time.perf_counter(),
            torch.randint(len(labels), (BATCH,), generator=generator),
        )
        loss = F.cross_entropy(predict(model, images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"first step {seconds[0]:.1f} s, then {1e3 * statistics.median(seconds):.0f} ms a step")
    return losses


def main() -> None:
    torch.manual_seed(0)
    images, labels = digits()
    eager = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    eager.to(DEVICE, memory_format=torch.channels_last)
    compiled = copy.deepcopy(eager)

    compiled.compile(backend="naryeltwise", mode="reduce-overhead" if DEVICE == "cuda" else None)

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, model, line in (("eager", eager, "-"), ("naryeltwise", compiled, "--")):
        losses = train(model, images[HELD_OUT:], labels[HELD_OUT:], STEPS, name)
        axes.plot(losses, line, label=name)
        with torch.no_grad():
            hits = predict(model.eval(), images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(f"{hits.float().mean():.1%} of {HELD_OUT} held-out digits are right\n")
    axes.set(xlabel="step", ylabel="training loss", yscale="log", title="ResNet-18 on digits")
    axes.legend()
    figure.savefig("finetune.png", dpi=150)
    print("The loss curves are in finetune.png.")


if __name__ == "__main__":
    main()
