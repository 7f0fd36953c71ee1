from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch

from bbda.images import Preprocessing
from bbda.models import embedder as embedder_module
from bbda.models.embedder import Embedder
from bbda.models.encoder import Encoder, create_encoder
from bbda.models.inference import frozen_copy, layers
from bbda.models.inference.resnet import FusedResidualBlock
from bbda.models.inference.vit import FusedBlock

CPU = torch.device("cpu")
SIZE = 64
VIT = {"img_size": SIZE, "depth": 2}
TINY_VIT = VIT | {"embed_dim": 128}  # two heads as wide as those that int8 takes

# name: (timm architecture, its options, whether it has fused blocks)
NETWORKS = {
    "dinov2": ("vit_small_patch14_dinov2", VIT, True),
    "registers": ("vit_small_patch14_reg4_dinov2", VIT, True),
    "mean pooling": ("test_vit", TINY_VIT | {"global_pool": "avg", "qkv_bias": False}, True),
    "many tokens": ("test_vit", TINY_VIT | {"patch_size": 2}, True),
    "pre-norm": ("test_vit", TINY_VIT | {"pre_norm": True}, True),
    "query norm": ("test_vit", TINY_VIT | {"qk_norm": True}, False),
    "quick gelu": ("test_vit", TINY_VIT | {"act_layer": "quick_gelu"}, False),
    "tanh gelu": ("test_vit", TINY_VIT | {"act_layer": "gelu_tanh"}, True),
    "attention pooling": (
        "test_vit",
        TINY_VIT | {"global_pool": "map", "class_token": False},
        True,
    ),
    "resnet": ("resnet50", {"layers": (1, 2, 1, 1)}, True),
    "basic blocks": ("resnet18", {}, True),
    "resnext": ("resnext50_32x4d", {"layers": (1, 1, 1, 1)}, True),
    "squeeze-excite": ("seresnet18", {}, False),
    "efficientnet": ("test_efficientnet", {}, False),
    "mobilenet": ("mobilenetv3_small_050", {}, False),
    "convnext": ("test_convnext", {}, False),
    "swin": (
        "swinv2_tiny_window8_256",
        {"img_size": SIZE, "depths": (2,), "num_heads": (3,)},
        False,
    ),
}

VITS = [name for name, (architecture, *_) in NETWORKS.items() if "vit" in architecture]


def encoder_for(name):
    """Scales and biases are random too: at their defaults a wrong folding would go unseen."""
    torch.manual_seed(0)
    if name == "small-cnn":
        encoder = create_encoder(name)
    else:
        architecture, options, _ = NETWORKS[name]
        network = timm.create_model(architecture, num_classes=0, **options)
        encoder = Encoder(architecture, network, Preprocessing(size=SIZE), False).eval()
    for key, weight in encoder.state_dict().items():
        if weight.ndim == 1:
            weight.uniform_(*((-0.2, 0.2) if key.endswith(("bias", "mean")) else (0.5, 1.5)))
        elif key.endswith("qkv.weight"):
            weight.mul_(3)
    return encoder


def pixels_for(encoder, count):
    size = encoder.preprocessing.size
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


def relative_error(found, expected):
    return ((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("name", [*NETWORKS, "small-cnn"])
@torch.no_grad()
def test_the_fast_path_computes_the_plain_function(name, device, monkeypatch):
    encoder = encoder_for(name)
    pixels = pixels_for(encoder, 3)
    expected = encoder(pixels)

    features = Embedder(encoder, device)(pixels)
    assert (features.dtype, features.device.type) == (torch.float32, device.type)
    assert relative_error(features, expected) < 0.04

    for uses_onednn in (layers.uses_onednn, lambda device: False):
        monkeypatch.setattr(layers, "uses_onednn", uses_onednn)
        exact = frozen_copy(encoder, CPU, torch.float32)
        assert relative_error(exact(pixels), expected) < 1e-4
    is_fused = any(
        isinstance(module, FusedBlock | FusedResidualBlock) for module in exact.modules()
    )
    assert is_fused == (name in NETWORKS and NETWORKS[name][2])
    assert torch.equal(encoder(pixels), expected)


@pytest.mark.parametrize("dtype", ["native", "float32"])
@pytest.mark.parametrize(
    "name", ["dinov2", "int8", "resnet", "efficientnet", "mobilenet", "small-cnn"]
)
def test_features_depend_on_neither_the_batch_nor_the_cores(name, dtype, monkeypatch):
    if dtype == "float32":
        monkeypatch.setattr(embedder_module, "compute_dtype", lambda device: torch.float32)
    encoder = encoder_for("dinov2" if name == "int8" else name)
    encoder.allows_int8 = name == "int8"
    embedder = Embedder(encoder, CPU)
    pixels = pixels_for(encoder, embedder.images_per_pass + 3)
    together = embedder(pixels)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        order = torch.randperm(len(pixels))
        assert torch.equal(Embedder(encoder, CPU)(pixels[order]), together[order])
        assert torch.equal(embedder(pixels[-2:-1]), together[-2:-1])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(not layers.uses_onednn(CPU), reason="int8 needs an x86 CPU")
@pytest.mark.parametrize("name", [name for name in VITS if NETWORKS[name][2]])
@torch.no_grad()
def test_int8_stays_close_to_the_plain_function(name):
    encoder = encoder_for(name)
    pixels = pixels_for(encoder, 3)
    expected, unquantised = encoder(pixels), Embedder(encoder, CPU)(pixels)
    encoder.allows_int8 = True
    features = Embedder(encoder, CPU)(pixels)
    assert relative_error(features, expected) < 0.04
    assert not torch.equal(features, unquantised)
    assert torch.equal(encoder(pixels), expected)


@pytest.mark.parametrize("allows_int8", [False, True])
@torch.no_grad()
def test_an_embedder_is_a_snapshot(allows_int8):
    encoder = encoder_for("attention pooling")
    encoder.allows_int8 = allows_int8
    embedder, pixels = Embedder(encoder, CPU), pixels_for(encoder, 1)
    before = embedder(pixels)
    for weight in encoder.parameters():
        weight.add_(1)
    assert torch.equal(embedder(pixels), before)


def test_other_threads_keep_their_cores():
    encoder, threads = encoder_for("small-cnn"), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        Embedder(encoder, CPU)(pixels_for(encoder, 200))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


def test_features_can_feed_training():
    encoder = encoder_for("small-cnn")
    head = torch.nn.Linear(500, 2)
    head(Embedder(encoder, CPU)(pixels_for(encoder, 1))).sum().backward()
    assert head.weight.grad.any()
