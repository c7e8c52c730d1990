"""A fused model in place of the original, in the libraries that people run it through."""

import copy
import re

import diffusers
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from fusing import kernels_of, sums_in
from PIL import Image

import torch_naryeltwise as ne
from bench.models.zoo import randomize

pytestmark = pytest.mark.usefixtures("exact_convolutions", "no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def assert_close(found, exact):
    """`exact` is from the model in float64."""
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_an_image_classification_pipeline_and_save_pretrained(device, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=5
    )
    example = torch.randn(1, 3, 32, 32)
    model = randomize(transformers.ResNetForImageClassification(config), example).to(device)
    fused = ne.fuse(model, example_kwargs={"pixel_values": example.to(device)})
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 48})
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 50, 3), np.uint8))
    ours, theirs = (
        transformers.pipeline("image-classification", m, image_processor=processor, device=device)
        for m in (fused, copy.deepcopy(model).double())
    )
    for found, expected in zip(ours(picture), theirs(picture), strict=True):
        assert found == {
            "label": expected["label"],
            "score": pytest.approx(expected["score"], 1e-4),
        }
    assert "batch_norm" not in kernels_of(ours, picture)

    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_generate_and_hidden_states(device):
    config = transformers.GPT2Config(
        vocab_size=50,
        n_embd=16,
        n_layer=3,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.5,
    )
    model = transformers.GPT2LMHeadModel(config).eval().to(device)
    tokens = torch.randint(1, 50, (2, 5), device=device)
    fused, exact = ne.fuse(model, (tokens[:1, :3],)), copy.deepcopy(model).double()
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(fused.generate(tokens, **options), exact.generate(tokens, **options))
    found, expected = (m(tokens, output_hidden_states=True).hidden_states for m in (fused, exact))
    assert len(found) == 4
    assert_close(found, expected)
    assert sums_in(fused.generate, tokens, **options) >= 3 * 8
    assert "an object of type DynamicCache" in ne.explain(fused)


def test_a_diffusion_pipeline(device):
    unet = (
        diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
        )
        .eval()
        .to(device)
    )
    fused = ne.fuse(unet, (torch.randn(1, 3, 8, 8, device=device), 10))

    def paint(model):
        pipeline = diffusers.DDIMPipeline(model, diffusers.DDIMScheduler())
        generator = torch.Generator().manual_seed(0)
        return pipeline(2, generator, num_inference_steps=3, output_type="np").images

    np.testing.assert_allclose(paint(fused), paint(unet), atol=1e-3)
    assert sums_in(paint, fused) >= 3 * 8
    x = torch.randn(2, 3, 12, 8, device=device)
    assert_close(fused(x, 5).sample, unet.double()(x.double(), 5).sample)


def test_a_decoder_that_the_example_did_not_call_alone(device):
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval().to(device)
    fused = ne.fuse(vae, (torch.randn(1, 3, 8, 8, device=device),))
    latents = torch.randn(2, 4, 6, 10, device=device)
    assert_close(fused.decode(latents).sample, vae.double().decode(latents.double()).sample)
    assert sums_in(fused.decode, latents) >= 4


def test_forward_features_and_reset_classifier(device):
    example, x = torch.randn(1, 3, 32, 32), torch.randn(2, 3, 48, 40, device=device)
    model = randomize(timm.create_model("resnet10t"), example).to(device)
    fused, exact = ne.fuse(model, (example.to(device),)), model.double()
    assert_close(fused.forward_features(x), exact.forward_features(x.double()))
    # The stem's last norm is called by that method itself, and not by a submodule.
    assert kernels_of(fused.forward_features, x)["batch_norm"] == 1
    fused.reset_classifier(0), exact.reset_classifier(0)
    assert_close(fused(x), exact(x.double()))
    assert fused(x).shape == (2, 512) and "batch_norm" not in kernels_of(fused, x)


def test_retinanet_with_detections(device):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4]
    )
    anchors = detection.anchor_utils.AnchorGenerator(((16,), (32,), (64,), (128,)), ((1.0,),) * 4)
    model = detection.RetinaNet(backbone, 3, 64, 96, anchor_generator=anchors, detections_per_img=6)
    torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.5)
    model = randomize(model, torch.rand(1, 3, 64, 64)).to(device)
    fused = ne.fuse(model, ([torch.rand(3, 64, 64, device=device)],))
    pictures = [torch.rand(3, 70, 90, device=device), torch.rand(3, 50, 50, device=device)]
    found, expected = fused(pictures), model.double()([x.double() for x in pictures])
    assert all(len(result["boxes"]) == 6 for result in found)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)
    assert "rsqrt" not in kernels_of(fused, pictures) and sums_in(fused, pictures) >= 17


def tiny(name, **sizes):
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes))


TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("name", ["ViT", "Dinov2", "CLIPVision"])
def test_a_vision_transformer_is_one_graph_with_all_of_its_norms(name, device, launched):
    x = torch.randn(2, 3, 32, 32)
    model = randomize(tiny(name, image_size=32, patch_size=8, **TRANSFORMER), x).to(device)
    fused, x = ne.fuse(model, (x.to(device),)), x.to(device)
    found, expected = fused(x), copy.deepcopy(model).double()(x.double())
    assert type(found) is type(expected) and len(launched) == 1
    assert_close(dict(found), dict(expected))
    assert re.match(r"graphs: +1 traced by Dynamo\n.*\nnorms: .* 0 left\n", ne.explain(fused))


def test_helpers_that_ask_for_the_compiler_leave_a_language_model_whole():
    model = tiny("Llama", vocab_size=50, intermediate_size=32, **TRANSFORMER).eval()
    inputs = {"input_ids": torch.randint(50, (2, 5)), "use_cache": False}
    fused = ne.fuse(model, example_kwargs=inputs)
    assert_close(fused(**inputs)[0], model.double()(**inputs)[0])
    assert "1 traced by Dynamo" in ne.explain(fused) and "Dynamo stops" not in ne.explain(fused)
