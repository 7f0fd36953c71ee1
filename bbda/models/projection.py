"""Features on their leading principal components."""

from typing import Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

_ROWS_TO_FIT = 16_384
_ROWS_A_CHUNK = 65_536


class Projection(nn.Module):
    """Unit-length features, centred, on their leading principal components, at unit length."""

    centre: Tensor
    components: Tensor

    def __init__(self, feature_size: int, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_size))
        self.register_buffer("components", torch.zeros(feature_size, size))

    @classmethod
    def fit(cls, features: Tensor, size: int) -> Self:
        """Fit to features (n, D). The result has at most `size` components, widest first."""
        sample = functional.normalize(features[:: max(1, len(features) // _ROWS_TO_FIT)].float())
        size, centre = min(size, *sample.shape), sample.mean(dim=0)
        axes = _leading_axes((sample - centre).cpu().numpy(), size)
        projection = cls(sample.shape[1], size)
        projection.centre, projection.components = centre, torch.from_numpy(axes.T.copy())
        return projection.to(features.device)

    def forward(self, features: Tensor) -> Tensor:
        centred = functional.normalize(features) - self.centre
        return functional.normalize(centred @ self.components)


def principal_features(features: Tensor, size: int) -> Tensor:
    """(n, at most `size`): `features` through a projection fitted to them."""
    projection = Projection.fit(features, size)
    return torch.cat([projection(chunk.float()) for chunk in features.split(_ROWS_A_CHUNK)])


def _leading_axes(centred: np.ndarray, count: int) -> np.ndarray:
    from sklearn.utils.extmath import randomized_svd  # late: `predict` fits no projection

    # Idle threads of NumPy and SciPy would spin, and take cores from each other and from torch.
    with threadpool_limits(1, "blas"):
        # Without a normaliser, float32 would lose the weakest axes.
        return randomized_svd(
            centred, count, n_iter=2, power_iteration_normalizer="LU", random_state=0
        )[2]
