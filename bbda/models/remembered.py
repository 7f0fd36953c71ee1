"""Answers that a model remembers for single images, because its head would give another."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_ROUNDING_REACH, _MOST_REACH = 0.005, 0.03
"""In one minus the cosine. Rounding on another processor moves an image by about 0.002."""
_LEAST_REACH = 1e-5
_ROWS_A_CHUNK = 8192


class RememberedAnswers(nn.Module):
    """Replaces a head's outputs for the remembered images and their near copies.

    A given label is thereby never overruled, and an answer that the backbone cannot learn, as when
    it does not see what tells two classes apart, is not lost.
    """

    keys: Tensor
    least_cosines: Tensor
    probabilities: Tensor
    unknown_scores: Tensor

    def __init__(self, count: int, feature_size: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(count, feature_size))
        self.register_buffer("least_cosines", torch.ones(count))
        self.register_buffer("probabilities", torch.zeros(count, class_count))
        self.register_buffer("unknown_scores", torch.zeros(count))

    @classmethod
    def of(
        cls, features: Tensor, rows: Tensor, probabilities: Tensor, unknown_scores: Tensor
    ) -> "RememberedAnswers":
        """Remember the outputs for the images at `rows` of all the run's `features` (n, D).

        Each reaches half of the way to the nearest image that is not remembered or, where rounding
        alone could move the image that far, nearly all of the way.
        """
        remembered = cls(len(rows), features.shape[1], probabilities.shape[1])
        remembered.keys = functional.normalize(features[rows])
        is_other = torch.ones(len(features), dtype=torch.bool).index_fill_(0, rows, False)
        nearest = torch.zeros(len(rows))
        for chunk, kept in zip(
            features.split(_ROWS_A_CHUNK), is_other.split(_ROWS_A_CHUNK), strict=True
        ):
            cosines = (functional.normalize(chunk) * kept[:, None]) @ remembered.keys.T
            nearest = torch.maximum(nearest, cosines.amax(dim=0))
        gaps = 1 - nearest  # this goes with the square of the distance
        reaches = torch.maximum(gaps / 4, (0.9 * gaps).clamp(max=_ROUNDING_REACH))
        remembered.least_cosines = 1 - reaches.clamp(_LEAST_REACH, _MOST_REACH)
        remembered.probabilities, remembered.unknown_scores = probabilities, unknown_scores
        return remembered

    def forward(
        self, features: Tensor, probabilities: Tensor, unknown_scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        lengths = features.norm(dim=1, keepdim=True).clamp(min=1e-12)
        cosines = (features / lengths) @ self.keys.T  # (B, remembered)
        if torch.compiler.is_exporting():
            return self._replaced(cosines, probabilities, unknown_scores)
        # Few images are near a remembered one, and the others need no further work.
        rows = (cosines.amax(dim=1) >= self.least_cosines.min()).nonzero()[:, 0]
        known, unknown = self._replaced(cosines[rows], probabilities[rows], unknown_scores[rows])
        return probabilities.index_copy(0, rows, known), unknown_scores.index_copy(0, rows, unknown)

    def _replaced(
        self, cosines: Tensor, probabilities: Tensor, unknown_scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The answer is picked by a product, since OpenCV 4 cannot load indexing from ONNX."""
        is_nearest = cosines >= cosines.amax(dim=1, keepdim=True)
        matches = is_nearest.float() * (cosines >= self.least_cosines[None]).float()
        counts = matches.sum(dim=1, keepdim=True)  # 0 or 1, but for images with equal features
        own_share, shares = 1 - counts.clamp(max=1), matches / counts.clamp(min=1)
        unknown_scores = own_share * unknown_scores[:, None] + shares @ self.unknown_scores[:, None]
        return own_share * probabilities + shares @ self.probabilities, unknown_scores.flatten()
