"""The part of a model that turns backbone features into class and unknown scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda.models.projection import Projection

Backward = Callable[[Tensor, Tensor | None, bool], list[Tensor]]
"""From a loss's gradients by the logits and by the features (which it may overwrite) to those by
`Head.parameters()`, preceded, if the flag is set, by the gradient by the input."""

COSINE_TEMPERATURE = 0.05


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


class Head(nn.Module):
    """features -> fixed projection -> adapter -> classifier; the first two are optional."""

    sharpness: Tensor
    contrast: Tensor
    """These two calibrate the scores after training, and change no label: factors on the logits,
    and on the unknown score's distance from 1/2."""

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
        self.classifier = nn.Linear(self.width, shape.class_count, bias=not shape.is_cosine)
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("contrast", torch.ones(()))

    def project(self, features: Tensor) -> Tensor:
        """The fixed part. Its result is scaled so that each component is of order 1."""
        if self.projection is None:
            return features
        return self.projection(features) * math.sqrt(self.width)

    def classify(self, projected: Tensor) -> tuple[Tensor, Tensor, Backward]:
        """The trained part: φ(x) (B, width), at unit length in a cosine head, and logits (B, K).

        The third result is the backward pass, written out because autograd's bookkeeping would
        take longer than a head's arithmetic. Tests hold it to autograd's result.
        """
        expand, shrink, classifier = self.expand, self.shrink, self.classifier
        features, weight, is_cosine = projected, classifier.weight, self.shape.is_cosine
        if expand is not None and shrink is not None:
            hidden = functional.linear(projected, expand.weight, expand.bias).relu()
            features = functional.linear(hidden, shrink.weight, shrink.bias).add_(projected)
        if is_cosine:
            (features, to_features), (weight, to_weight) = unit_rows(features), unit_rows(weight)
            logits = functional.linear(features, weight).div_(COSINE_TEMPERATURE)
        else:
            logits = functional.linear(features, weight, classifier.bias)

        def backward(by_logits: Tensor, by_features: Tensor | None, to_input: bool) -> list[Tensor]:
            if is_cosine:
                by_logits = by_logits / COSINE_TEMPERATURE
                gradients = [to_weight(by_logits.T @ features)]
            else:
                gradients = [by_logits.T @ features, by_logits.sum(dim=0)]
            if expand is None and not to_input:
                return gradients
            slope = (
                by_logits @ weight if by_features is None else by_features.addmm_(by_logits, weight)
            )
            slope = to_features(slope) if is_cosine else slope
            if expand is not None and shrink is not None:
                by_hidden = (slope @ shrink.weight).mul_(hidden.sign())
                gradients[:0] = (
                    by_hidden.T @ projected,
                    by_hidden.sum(0),
                    slope.T @ hidden,
                    slope.sum(0),
                )
                slope = slope.addmm_(by_hidden, expand.weight) if to_input else slope
            return [slope, *gradients] if to_input else gradients

        return features, logits, backward

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, D) to class probabilities (B, K) and unknown scores (B,).

        The unknown score is the entropy of UB²DA's eq. 1 over log(K), so its threshold is 1/2.
        """
        _, logits, _ = self.classify(self.project(features))
        unknown_score = 0.5 - self.contrast * (certainty(logits.softmax(dim=1)) - 0.5)
        return (logits * self.sharpness).softmax(dim=1), unknown_score


def certainty(probabilities: Tensor) -> Tensor:
    """(n,) one minus the entropy over log(K): 1 for a sure answer, 0 for a uniform one."""
    negentropy = (probabilities * probabilities.clamp(min=1e-30).log()).sum(dim=1)
    return (1 + negentropy / math.log(probabilities.shape[1])).clamp(0, 1)


def unit_rows(rows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The rows at unit length, and the in-place map from a gradient by those to one by `rows`."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1e-6)
    unit = rows / lengths

    def backward(slope: Tensor) -> Tensor:
        along = (slope * unit).sum(dim=1, keepdim=True)
        return slope.addcmul_(unit, along, value=-1).div_(lengths)

    return unit, backward
