"""Fixed features for an encoder that has not been trained yet."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_DIRECTIONS = 8
_CELLS = 5
_IMAGES_A_CHUNK = 256


def stroke_features(pixels: np.ndarray) -> Tensor:
    """Histograms of gradient direction on a coarse grid: uint8 (n, T, T, 3) to (n, 212).

    They describe shape well enough to find an image's neighbours before any network can.
    """
    angles = torch.arange(_DIRECTIONS)[:, None, None] * (2 * math.pi / _DIRECTIONS)
    histograms = []
    for chunk in torch.from_numpy(pixels).split(_IMAGES_A_CHUNK):
        grey = functional.pad(chunk.float().mean(dim=3)[:, None], (1, 1, 1, 1), mode="replicate")
        across = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
        down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
        magnitude = (across.square() + down.square() + 1e-4).sqrt()
        alignment = (across / magnitude * angles.cos() + down / magnitude * angles.sin()).relu_()
        votes = alignment.square_().square_().mul_(magnitude)
        cells = functional.interpolate(votes, (_CELLS, _CELLS), mode="bilinear", antialias=True)
        # A light trace of colour, for classes that differ in nothing else.
        colours = functional.adaptive_avg_pool2d(chunk.permute(0, 3, 1, 2).float(), 2) / 64
        histograms.append(torch.cat([(cells.flatten(1) + 1e-6).sqrt(), colours.flatten(1)], dim=1))
    return torch.cat(histograms)
