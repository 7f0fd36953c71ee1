"""The part of a model that turns backbone features into class and unknown scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda.models.projection import Projection
from bbda.models.remembered import RememberedAnswers

COSINE_TEMPERATURE = 0.05
_STORED_NAME_OF_SCALE = "contrast"  # part of the format of model files


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    """What is needed to rebuild a head before its weights are loaded."""

    feature_size: int
    class_count: int
    projected_size: int | None = None
    """The width of a fixed `Projection` in front."""
    hidden_size: int | None = None
    """The width of a residual two-layer adapter."""
    is_cosine: bool = False
    """Classify by cosine over a temperature, as the UB²DA authors do."""
    has_unknown_output: bool = False
    """One more logit stands for unknown. A closed-set method learns it from given labels."""
    exception_count: int = 0


class Head(nn.Module):
    """features -> fixed projection -> adapter -> classifier; the first two are optional."""

    sharpness: Tensor
    """A factor on the logits. It calibrates the confidence after training, and changes no label."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.width = shape.projected_size or shape.feature_size
        self.projection = (
            Projection(shape.feature_size, self.width) if shape.projected_size else None
        )
        self.expand = nn.Linear(self.width, shape.hidden_size) if shape.hidden_size else None
        self.shrink = nn.Linear(shape.hidden_size, self.width) if shape.hidden_size else None
        if self.shrink is not None:  # the adapter starts as the identity
            nn.init.zeros_(self.shrink.weight)
            nn.init.zeros_(self.shrink.bias)
        outputs = shape.class_count + shape.has_unknown_output
        self.classifier = nn.Linear(self.width, outputs, bias=not shape.is_cosine)
        self.exceptions = None
        if count := shape.exception_count:
            self.exceptions = RememberedAnswers(count, shape.feature_size, shape.class_count)
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer(_STORED_NAME_OF_SCALE, torch.ones(()))

    @property
    def unknown_score_scale(self) -> Tensor:
        """A factor on the unknown score's distance from 1/2, which calibrates it likewise."""
        return self.get_buffer(_STORED_NAME_OF_SCALE)

    def project(self, features: Tensor) -> Tensor:
        """The fixed part. Its result is scaled so that each component is of order 1."""
        if self.projection is None:
            return features
        return self.projection(features) * math.sqrt(self.width)

    def classify(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        """The trained part: φ(x) (B, width), at unit length in a cosine head, and logits (B, K)."""
        features = projected
        if self.expand is not None and self.shrink is not None:
            features = features + self.shrink(self.expand(features).relu())
        if not self.shape.is_cosine:
            return features, self.classifier(features)
        features = functional.normalize(features, eps=1e-6)
        weight = functional.normalize(self.classifier.weight, eps=1e-6)
        return features, functional.linear(features, weight) / COSINE_TEMPERATURE

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, D) to class probabilities (B, K) and unknown scores (B,).

        The unknown score is the entropy of UB²DA's eq. 1 over log(K), so its threshold is 1/2.
        """
        _, logits = self.classify(self.project(features))
        sharpened = logits * self.sharpness
        if self.shape.has_unknown_output:
            outputs = sharpened[:, :-1].softmax(dim=1), sharpened.softmax(dim=1)[:, -1]
        else:
            excess = certainty(logits.softmax(dim=1)) - 0.5
            outputs = sharpened.softmax(dim=1), 0.5 - self.unknown_score_scale * excess
        return outputs if self.exceptions is None else self.exceptions(features, *outputs)


def certainty(probabilities: Tensor) -> Tensor:
    """(n,) one minus the entropy over log(K): 1 for a sure answer, 0 for a uniform one."""
    negentropy = (probabilities * probabilities.clamp(min=1e-30).log()).sum(dim=1)
    return (1 + negentropy / math.log(probabilities.shape[1])).clamp(0, 1)


def sharpness_for(logits: Tensor, mean_confidence: float) -> float:
    """The factor on `logits` (n, K) that gives this mean top probability, by bisection."""
    sample = logits[:: max(1, len(logits) // 4096)]
    low, high = -8.0, 8.0
    for _ in range(16):
        middle = (low + high) / 2
        tops = (sample * 2**middle).softmax(dim=1).amax(dim=1)
        if tops.mean() > mean_confidence:
            high = middle
        else:
            low = middle
    return 2**middle
