"""The two default vision transformers, which start without timm: importing it takes over a second.

They have the layers, the weights' names and the results of timm's models of the same names.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda.images import Preprocessing

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
SIGLIP = "vit_base_patch16_siglip_224"
IMAGE_SIZE = 224

_DEPTH = 12
_HEAD_WIDTH = 64
_MLP_RATIO = 4
_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Design:
    """How the two differ. A network without a class token pools by attention."""

    width: int
    patch_size: int
    has_class_token: bool
    has_layer_scale: bool
    preprocessing: Preprocessing


DESIGNS = {
    DINOV2: Design(
        width=384,
        patch_size=14,
        has_class_token=True,
        has_layer_scale=True,
        preprocessing=Preprocessing(size=IMAGE_SIZE),
    ),
    SIGLIP: Design(
        width=768,
        patch_size=16,
        has_class_token=False,
        has_layer_scale=False,
        preprocessing=Preprocessing(size=IMAGE_SIZE, mean=(0.5,) * 3, std=(0.5,) * 3),
    ),
}


def holding(design: Design, state: Mapping[str, Tensor]) -> "DefaultViT":
    """A network whose weights are the tensors of `state` themselves, not copies."""
    with torch.device("meta"):
        network = DefaultViT(design)
    weights = {name: weight.float() for name, weight in state.items()}
    weights["pos_embed"] = _resized(weights["pos_embed"], design)
    network.load_state_dict(weights, assign=True)
    return network


def _resized(positions: Tensor, design: Design) -> Tensor:
    """Position embeddings (1, tokens, width) for IMAGE_SIZE. DINOv2's are published for 518."""
    first_patch, side = int(design.has_class_token), IMAGE_SIZE // design.patch_size
    old_side = math.isqrt(positions.shape[1] - first_patch)
    if old_side == side:
        return positions
    grid = positions[:, first_patch:].unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, (side, side), mode="bicubic", antialias=True)
    return torch.cat([positions[:, :first_patch], grid.flatten(2).mT], dim=1)


class DefaultViT(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        width = self.num_features = design.width
        tokens = (IMAGE_SIZE // design.patch_size) ** 2 + design.has_class_token
        self.global_pool = "token" if design.has_class_token else "map"
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if design.has_class_token else None
        self.pos_embed = nn.Parameter(torch.empty(1, tokens, width))
        projection = nn.Conv2d(3, width, design.patch_size, stride=design.patch_size)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.blocks = nn.Sequential(*(Block(design) for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(width, _NORM_EPS)
        self.attn_pool = None if design.has_class_token else _AttentionPool(width)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patch_embed["proj"](images).flatten(2).mT  # (B, patches, width)
        if self.cls_token is not None:
            # Padded and added: OpenCV 4 cannot load an export that expands to the batch size.
            token = functional.pad(self.cls_token, (0, 0, 0, x.shape[1]))
            x = functional.pad(x, (0, 0, 1, 0)) + token
        x = self.norm(self.blocks(x + self.pos_embed))
        return x[:, 0] if self.attn_pool is None else self.attn_pool(x)


class Block(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        width, scale = design.width, _LayerScale if design.has_layer_scale else nn.Identity
        self.norm1 = nn.LayerNorm(width, _NORM_EPS)
        self.attn = _Attention(width)
        self.ls1 = scale(width)
        self.norm2 = nn.LayerNorm(width, _NORM_EPS)
        self.mlp = _Mlp(width)
        self.ls2 = scale(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_heads, self.scale = width // _HEAD_WIDTH, _HEAD_WIDTH**-0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.num_heads, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv.unbind())
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, _MLP_RATIO * width)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(_MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class _AttentionPool(nn.Module):
    """One learnt query reads all the tokens: (B, tokens, width) to (B, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.latent = nn.Parameter(torch.empty(1, 1, width))
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, _NORM_EPS)
        self.mlp = _Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        # With one query, no token needs its key or value computed: the keys' projection moves to
        # the query, and the values' to the pooled token. Softmax ignores the keys' bias.
        to_keys, to_values = self.kv.weight.unflatten(0, (2, -1, _HEAD_WIDTH)).unbind()
        query = self.q(self.latent).view(-1, 1, _HEAD_WIDTH) * _HEAD_WIDTH**-0.5
        probes = (query @ to_keys)[:, 0]  # (heads, width)
        pooled = (probes @ x.mT).softmax(dim=-1) @ x  # (B, heads, width)
        values = torch.einsum("bhw,hvw->bhv", pooled, to_values).flatten(1)
        x = self.proj(values + self.kv.bias.chunk(2)[1])
        return x + self.mlp(self.norm(x))
