"""The images of a run for which a model remembers the answer, since its head gives another."""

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
        cosines, nearest = (functional.normalize(features) @ self.keys.T).max(dim=1)
        is_remembered = cosines >= self.least_cosines[nearest]
        return (
            torch.where(is_remembered[:, None], self.probabilities[nearest], probabilities),
            torch.where(is_remembered, self.unknown_scores[nearest], unknown_scores),
        )
