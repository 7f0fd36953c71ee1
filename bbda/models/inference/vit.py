"""Fused blocks for timm's plain vision transformers: DINO, DINOv2, DeiT, CLIP and others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda.models.default_vits import DefaultViT
from bbda.models.inference.int8 import Int8Linear
from bbda.models.inference.layers import Activation, FusedLinear, active_layers
from bbda.ops import transformer

_PLAIN_LAYERS = {"norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.act", "mlp.fc2"}
# Up to here, one image's attention matrices fit in a core's cache, and three plain operations beat
# torch's tiled CPU kernel in bfloat16.
_MAX_TOKENS_UNTILED = 600


def fused_blocks(
    blocks: Sequence[Any],
    device: torch.device,
    dtype: torch.dtype,
    map_blocks: Callable[..., Iterable[nn.Module]],
    *,
    int8: bool,
    reads_first_token: bool,
) -> nn.Sequential:
    """What takes the place of the `blocks` of a network that `is_plain`."""

    @torch.no_grad()
    def fused(block: Any) -> nn.Module:
        class_token_only = reads_first_token and block is blocks[-1]
        if int8 and block.attn.qkv.in_features == block.attn.num_heads * transformer.HEAD_WIDTH:
            return Int8Block(block, dtype, block is blocks[0], class_token_only)
        return FusedBlock(block, device, dtype, class_token_only)

    return nn.Sequential(*map_blocks(fused, blocks))


class FusedBlock(nn.Module):
    """timm's Block as four matrix products, on tokens (B, T, width).

    With `class_token_only`, for the last block, the other tokens serve only as keys and values.
    """

    def __init__(
        self, block: Any, device: torch.device, dtype: torch.dtype, class_token_only: bool
    ) -> None:
        super().__init__()
        self.dtype, self.heads, self.eps = dtype, block.attn.num_heads, block.norm1.eps
        self.output_tokens = slice(1 if class_token_only else None)
        qkv, project, expand, contract = _four_products(block, device)
        self.qkv, self.project = FusedLinear(*qkv, dtype), FusedLinear(*project, dtype)
        self.expand = FusedLinear(*expand, dtype, _gelu(block.mlp.act))
        self.contract = FusedLinear(*contract, dtype)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(self.dtype)
            qkv = self.qkv(self._standardise(x)).unflatten(-1, (3, self.heads, -1))
            query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, tokens, head width)
            mixed = _attend(query[:, :, self.output_tokens], key, value)
            x = self.project(mixed.transpose(1, 2).flatten(2), x[:, self.output_tokens])
            return self.contract(self.expand(self._standardise(x)), x)

    def _standardise(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x, x.shape[-1:], eps=self.eps)


class Int8Block(nn.Module):
    """`FusedBlock` for one image on an x86 CPU, with products in int8 and tokens in float32.

    The first block's attention layers stay in `dtype`. They are the most sensitive to rounding, and
    would cause most of SigLIP's error.
    """

    def __init__(
        self, block: Any, dtype: torch.dtype, is_first: bool, class_token_only: bool
    ) -> None:
        super().__init__()
        self.eps, self.class_token_only = block.norm1.eps, class_token_only
        qkv, project, expand, contract = _four_products(block, torch.device("cpu"))
        self.qkv = FusedLinear(*qkv, dtype) if is_first else Int8Linear(*qkv)
        self.project = FusedLinear(*project, torch.float32) if is_first else Int8Linear(*project)
        self.expand, self.contract = Int8Linear(*expand, gelu=True), Int8Linear(*contract)

    def forward(self, image: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            (x,) = image.float().contiguous()  # (tokens, width)
            count = 1 if self.class_token_only else len(x)
            qkv = self.qkv(transformer.standardise(x, self.eps)).float()
            x = self.project(transformer.attend(qkv, count), x[:count])
            return self.contract(self.expand(transformer.standardise(x, self.eps)), x)[None]


def _four_products(block: Any, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """A block's weights and biases, with the norms, LayerScale and attention's scale folded in."""
    attention, mlp = block.attn, block.mlp
    query_scale = torch.ones_like(attention.qkv.weight[:, 0])
    query_scale[: len(query_scale) // 3] = attention.scale
    return [
        _folded(attention.qkv, block.norm1, query_scale, device),
        _folded(attention.proj, None, _gamma(block.ls1), device),
        _folded(mlp.fc1, block.norm2, None, device),
        _folded(mlp.fc2, None, _gamma(block.ls2), device),
    ]


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= _MAX_TOKENS_UNTILED:
        # Softmax ignores a shift common to all keys. Removing one keeps the scores small, and so
        # precise in bfloat16.
        key = key.contiguous() - key[:, :, :1]
        return (query.contiguous() @ key.mT).softmax(dim=-1) @ value.contiguous()
    return functional.scaled_dot_product_attention(query, key, value, scale=1.0)


def _folded(
    linear: nn.Linear, norm: Any, output_scale: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Weight and bias of `output_scale * linear(x * norm.weight + norm.bias)`."""
    weight: Tensor = linear.weight
    bias: Tensor = torch.zeros_like(weight[:, 0]) if linear.bias is None else linear.bias
    if norm is not None:
        weight, bias = weight * norm.weight, bias + (weight * norm.bias).sum(dim=1)
    if output_scale is not None:
        weight, bias = weight * output_scale[:, None], bias * output_scale
    return weight.to(device), bias.to(device)


def _gamma(layer_scale: nn.Module) -> Tensor | None:
    return getattr(layer_scale, "gamma", None)


def _gelu(layer: object) -> Activation:
    """Which form of GELU a layer of torch's or of timm's computes, or "none"."""
    if type(layer).__name__ == "GELUTanh" or getattr(layer, "approximate", None) == "tanh":
        return "gelu_tanh"
    return "gelu" if type(layer).__name__ == "GELU" else "none"


def is_plain(network: Any) -> bool:
    if isinstance(network, DefaultViT):
        return True
    from timm.layers import Attention, Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

    return type(network) is VisionTransformer and all(
        type(block) is Block
        and (type(block.attn), type(block.mlp)) == (Attention, Mlp)
        and active_layers(block).keys() - {"ls1", "ls2"} == _PLAIN_LAYERS
        and isinstance(block.norm1, nn.LayerNorm)
        and block.norm1.bias is not None
        and _gelu(block.mlp.act) != "none"
        for block in network.blocks
    )
