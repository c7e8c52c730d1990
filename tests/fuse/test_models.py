"""`fuse` on real architectures with random weights and statistics."""

import copy

import pytest
import torch
import torchvision
from fusing import kernels_of
from torch.utils._pytree import tree_leaves

import torch_naryeltwise as ne
from bench.models.call_count import count_calls
from bench.models.zoo import MODELS, randomize


@pytest.mark.parametrize("name", MODELS)
def test_model(name, device):
    side = 272 if name == "ssd300_vgg16" else 64
    example = torch.randn(1, 3, side, side)
    model = randomize(MODELS[name](), example).to(device)
    fused = ne.fuse(model, (example.to(device),))
    x = torch.randn(1 if side > 64 else 3, 3, side, side + 32, device=device)
    assert count_calls(fused, x) <= 0.05 * count_calls(model, x)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        pairs = zip(tree_leaves(fused(x)), tree_leaves(model.double()(x.double())), strict=True)
    for found, expected in pairs:
        assert (found - expected).norm() < 2e-5 * expected.norm()


def test_a_detector_with_its_untraceable_wrapper():
    make = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    example = torch.rand(1, 3, 100, 120)
    model = make(weights_backbone=None, num_classes=3, topk_candidates=20, detections_per_img=5)
    fused = ne.fuse(randomize(model, example), ([example[0]],))
    images = [torch.rand(3, 90, 70), torch.rand(3, 64, 64)]
    expected = copy.deepcopy(model).double()([image.double() for image in images])
    for found, wanted in zip(fused(images), expected, strict=True):
        torch.testing.assert_close(found["scores"], wanted["scores"].float(), rtol=1e-4, atol=0)
    assert "batch_norm" not in kernels_of(fused, images)
