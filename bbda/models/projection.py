"""Features on their leading principal components."""

from typing import Self

import torch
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
        projection = cls(sample.shape[1], min(size, *sample.shape))
        projection.centre = sample.mean(dim=0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            centred, count = (sample - projection.centre).cpu(), projection.components.shape[1]
            projection.components = torch.svd_lowrank(centred, count, niter=2)[2].contiguous()
        return projection.to(features.device)

    def forward(self, features: Tensor) -> Tensor:
        centred = functional.normalize(features) - self.centre
        return functional.normalize(centred @ self.components)


def principal_features(features: Tensor, size: int) -> Tensor:
    """(n, at most `size`): `features` through a projection fitted to them."""
    projection = Projection.fit(features, size)
    return torch.cat([projection(chunk.float()) for chunk in features.split(_ROWS_A_CHUNK)])
