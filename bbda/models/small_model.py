"""The encoder and the head of a model that `bbda shrink` made."""

from typing import Any

import torch
from torch import Tensor, nn

from bbda.models.encoder import Encoder
from bbda.models.heads import Head, HeadShape

_FAMILIES_WITH_STAGES = ("mobilenet", "efficientnet")
_STAGES_POOLED = 4


class SmallEncoder(Encoder):
    """Gives the mean of each of a mobile network's last stages, beside its usual features.

    Earlier stages still hold colour and texture, which the last layer of so small a network has
    given up for ImageNet's classes. Pooling them costs next to nothing.

    Attributes:
        part_sizes: The widths of the parts that the features consist of, the usual ones last.
    """

    def __init__(self, plain: Encoder) -> None:
        super().__init__(plain.backbone, plain.network, plain.preprocessing, plain.is_pretrained)
        network: Any = self.network
        has_stages = self.backbone.startswith(_FAMILIES_WITH_STAGES)
        stages = network.feature_info[-_STAGES_POOLED:] if has_stages else []
        self.part_sizes = [*(stage["num_chs"] for stage in stages), self.feature_size]
        self.feature_size = sum(self.part_sizes)
        self.eval()

    def normalise(self, pixels: Tensor) -> Tensor:
        images = super().normalise(pixels)
        # With channels last, pooling is exported as index arithmetic that OpenCV 4 cannot load.
        return images.contiguous() if torch.compiler.is_exporting() else images

    def forward(self, pixels: Tensor) -> Tensor:
        if len(self.part_sizes) == 1:
            return super().forward(pixels)
        network: Any = self.network
        last, stages = network.forward_intermediates(self.normalise(pixels), _STAGES_POOLED)
        means = [stage.mean(dim=(2, 3)) for stage in stages]
        return torch.cat([*means, network.forward_head(last)], dim=1)


class SmallHead(Head):
    """Linear, with an output of its own for the unknown score, which copies the large model's."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__(shape)
        self.unknown = nn.Linear(shape.feature_size, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, D) to class probabilities (B, K) and unknown scores (B,)."""
        outputs = self.classifier(features).softmax(1), self.unknown(features).sigmoid().flatten()
        return outputs if self.exceptions is None else self.exceptions(features, *outputs)
