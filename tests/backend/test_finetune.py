"""The fine-tuning example, with random weights so that nothing is downloaded."""

import pytest
import timm
import torch
from compiling import compiled_copy

from examples import finetune


def test_the_loss_curves_agree(monkeypatch):
    monkeypatch.setattr(finetune, "DEVICE", "cpu")
    monkeypatch.setattr(finetune, "SIDE", 32), monkeypatch.setattr(finetune, "BATCH", 32)
    # In float32, training would soon magnify the rounding errors, as it does between two machines.
    model = timm.create_model("resnet10t", num_classes=10, channels=(8, 16, 16, 32)).double()
    images, labels = finetune.digits()
    ours, eager = (
        finetune.train(m, images.double(), labels, 20, "") for m in (compiled_copy(model), model)
    )
    assert ours == pytest.approx(eager, rel=1e-5)
    assert torch.tensor(eager[-3:]).mean() < 0.7 * eager[0]
