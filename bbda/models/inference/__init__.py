"""Rewriting a backbone for inference: the same function, with fewer passes over memory."""

import copy

import torch
from torch import nn

from bbda.models.encoder import SMALL_CNN, Encoder
from bbda.models.inference.layers import freeze_remaining_layers


@torch.no_grad()
def frozen_copy(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> Encoder:
    """A copy for inference under autocast to `dtype`. It cannot be trained or saved."""
    encoder = copy.deepcopy(encoder).to(device).eval().requires_grad_(False)
    if encoder.backbone != SMALL_CNN:
        _fuse_known_families(encoder.network, dtype)
    freeze_remaining_layers(encoder.network, dtype)
    return encoder


def _fuse_known_families(network: nn.Module, dtype: torch.dtype) -> None:
    from bbda.models.inference import resnet, vit  # these import timm

    resnet.fuse(network, dtype)
    vit.fuse(network, dtype)
