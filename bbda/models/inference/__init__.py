"""Rewriting a backbone for inference: the same function, with less work."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from bbda.models.encoder import SMALL_CNN, Encoder
from bbda.models.inference import vit
from bbda.models.inference.layers import freeze_remaining_layers, uses_onednn


def uses_int8(encoder: Encoder, device: torch.device) -> bool:
    return encoder.allows_int8 and uses_onednn(device)


@torch.no_grad()
def frozen_copy(
    encoder: Encoder,
    device: torch.device,
    dtype: torch.dtype,
    map_blocks: Callable[..., Iterable[nn.Module]] = map,
) -> Encoder:
    """A copy for inference under autocast to `dtype`. It cannot be trained or saved.

    Where `uses_int8`, it takes one image at a time. `map_blocks` may work in several threads.
    """
    if encoder.backbone == SMALL_CNN:
        frozen = _copy(encoder, device, {})
    elif vit.is_plain(encoder.network):
        network: Any = encoder.network
        blocks = vit.fused_blocks(
            *(network.blocks, device, dtype, map_blocks),
            int8=uses_int8(encoder, device),
            reads_first_token=network.global_pool == "token" and network.attn_pool is None,
        )
        frozen = _copy(encoder, device, {id(network.blocks): blocks})
    else:
        from bbda.models.inference import resnet  # it imports timm

        frozen = _copy(encoder, device, {})
        resnet.fuse(frozen.network, dtype)
    freeze_remaining_layers(frozen.network, dtype)
    return frozen


def _copy(encoder: Encoder, device: torch.device, replacements: dict[int, object]) -> Encoder:
    """A copy in which the parts with these ids are replaced, so that they need no copying."""
    return copy.deepcopy(encoder, replacements).to(device).eval().requires_grad_(False)
