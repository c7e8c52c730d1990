"""Models from transformers, diffusers and Ultralytics, with random weights and typical inputs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .zoo import randomize

# Takes the batch size and the device, and gives the model and its inputs.
Maker = Callable[[int, str], tuple[nn.Module, tuple[Tensor, ...]]]

# The libraries are slow to import, so each maker imports its own.


def _from_transformers(name: str, batch: int, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    import transformers

    with torch.device(device):
        model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")())
        return randomize(model, torch.randn(1, 3, 224, 224)), (torch.randn(batch, 3, 224, 224),)


def _latents(batch: int, device: str) -> Tensor:
    """For an image of 512 pixels a side, or of 128 on the CPU."""
    side = 16 if device == "cpu" else 64
    return torch.randn(batch, 4, side, side)


def _unet(batch: int, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    import diffusers

    with torch.device(device):  # Stable Diffusion 1.5's
        model: nn.Module = diffusers.UNet2DConditionModel(cross_attention_dim=768)
    return model.eval(), (_latents(batch, device), torch.tensor(500), torch.randn(batch, 77, 768))


def _decoder(batch: int, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    from diffusers.models.autoencoders.vae import Decoder

    blocks, widths = ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)  # Stable Diffusion's
    return Decoder(4, 3, blocks, widths).eval(), (_latents(batch, device),)


def _detector(batch: int, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    from ultralytics.nn.tasks import DetectionModel

    model = randomize(DetectionModel("yolo11n.yaml", verbose=False), torch.randn(1, 3, 96, 96))
    return model, (torch.randn(batch, 3, 640, 640),)


# Its licence keeps Ultralytics out of our dependency groups.
DETECTOR = "yolo11n"
BATCHED: dict[str, Maker] = {
    f"hf_{name.lower()}": partial(_from_transformers, name) for name in ("ViT", "Dinov2", "ResNet")
}
MAKERS = BATCHED | {"unet": _unet, "vae_decoder": _decoder, DETECTOR: _detector}
