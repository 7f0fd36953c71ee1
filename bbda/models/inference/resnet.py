"""Fused blocks for timm's plain residual networks: ResNet, ResNeXt and Wide ResNet."""

from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from bbda.models.inference.layers import FusedConv, active_layers

_STEP = {"conv": nn.Conv2d, "bn": nn.BatchNorm2d, "act": nn.ReLU}
_PROJECTION = {"downsample.0": nn.Conv2d, "downsample.1": nn.BatchNorm2d}
_DEPTHS: dict[type, int] = {BasicBlock: 2, Bottleneck: 3}


def fuse(network: nn.Module, dtype: torch.dtype) -> None:
    """Replace the plain blocks of a ResNet in place; leave any other network as it is."""
    if isinstance(network, ResNet):
        _fuse_resnet(network, dtype)


def _fuse_resnet(network: Any, dtype: torch.dtype) -> None:
    if [type(network.conv1), type(network.bn1), type(network.act1)] == [*_STEP.values()]:
        network.conv1 = FusedConv(network.conv1, network.bn1, dtype, "relu")
        network.bn1 = network.act1 = nn.Identity()
    for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
        for position, block in enumerate(stage):
            if _is_plain(block):
                stage[position] = FusedResidualBlock(block, dtype)


class FusedResidualBlock(nn.Module):
    """A residual block as one operation a convolution. It may overwrite its input."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        *branch, self.last = (
            FusedConv(getattr(block, f"conv{step}"), getattr(block, f"bn{step}"), dtype, "relu")
            for step in range(1, _DEPTHS[type(block)] + 1)
        )
        self.branch = nn.Sequential(*branch)
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            self.shortcut = FusedConv(block.downsample[0], block.downsample[1], dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.branch(x), self.shortcut(x))


def _is_plain(block: nn.Module) -> bool:
    steps = range(1, _DEPTHS.get(type(block), 0) + 1)
    plain = {f"{name}{step}": kind for step in steps for name, kind in _STEP.items()}
    return active_layers(block) in (plain, plain | _PROJECTION)
