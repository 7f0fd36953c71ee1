"""The part of a model that turns backbone features into class and unknown scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    """What is needed to rebuild a head before its weights are loaded."""

    feature_size: int
    class_count: int


class Head(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.classifier = nn.Linear(shape.feature_size, shape.class_count)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, D) to class probabilities (B, K) and unknown scores (B,)."""
        probabilities = functional.softmax(self.classifier(features), dim=1)
        entropy = torch.special.entr(probabilities).sum(dim=1)
        return probabilities, entropy / math.log(self.shape.class_count)
