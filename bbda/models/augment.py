"""Training views of a batch of cached pixels.

Everything runs on the pixels' device with fixed shapes and no synchronisation, so a CUDA graph can
capture it. The caller supplies the random numbers, and with them reproducibility.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Style = Literal["photo", "mild", "shift", "glyph", "none"]

RANDOMS_PER_IMAGE = 5
MAX_GLYPH_SIZE = 32
"""Inputs of up to this many pixels are taken for characters, not photos."""

# torchvision's RandomResizedCrop, which IterLNL's authors use.
_MIN_CROP_AREA = 0.08
_MAX_LOG_ASPECT = math.log(4 / 3)
_MIN_MILD_CROP_AREA = 0.35

_SHIFT_CROP_SIDE = 224 / 256  # as UB²DA's authors crop

_MAX_ROTATION = math.radians(10)
_MAX_LOG_ZOOM = math.log(1.2)
_MAX_SHEAR = 0.2
_MAX_SHIFT = 0.08  # of the side


def plain_views(pixels: Tensor, size: int) -> Tensor:
    """The views used for prediction: uint8 (B, T, T, 3) to float (B, size, size, 3) in 0..255."""
    if pixels.shape[1] == size:
        return pixels.float()
    planes = pixels.permute(0, 3, 1, 2)
    if (
        not pixels.is_cpu
    ):  # only the CPU resizes bytes, and does it several times faster than floats
        planes = planes.float()
    resized = functional.interpolate(planes, (size, size), mode="bicubic", antialias=True)
    return resized.permute(0, 2, 3, 1).float().clamp(0, 255)


def random_views(pixels: Tensor, size: int, randoms: Tensor, style: Style) -> Tensor:
    """One random view of each image: uint8 (B, T, T, 3) to float (B, size, size, 3) in 0..255.

    Args:
        randoms: (B, RANDOMS_PER_IMAGE), uniform in 0..1.
        style: "photo" is a random resized crop and a flip, and "mild" one that keeps over a third
            of the image; "shift" is a crop of fixed size and a flip. "glyph" is a small rotation,
            zoom, shear and shift, and never a flip, which would change a character. "none" is
            `plain_views`.
    """
    if style == "none":
        return plain_views(pixels, size)
    # Affine maps from view to image coordinates, both -1..1: each is (B, 1, 1, 2).
    along_x, along_y, centre = (
        torch.stack(pair, dim=1)[:, None, None] for pair in _MAPS[style](2 * randoms - 1)
    )
    steps = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=pixels.device)
    grid = (centre + along_y * steps[:, None, None]) + along_x * steps[:, None]
    planes = pixels.permute(0, 3, 1, 2).float()
    views = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return views.permute(0, 2, 3, 1).contiguous()


def _crop_and_flip(signed: Tensor, min_area: float) -> list[tuple[Tensor, Tensor]]:
    area, aspect, x, y, flip = signed.unbind(dim=1)
    log_area = torch.log(1 - (1 - min_area) * (1 - area) / 2)
    # Narrowing the aspect of large crops keeps them inside the image without a retry loop.
    log_aspect = aspect * (-log_area).clamp(max=_MAX_LOG_ASPECT)
    width, height = ((log_area + log_aspect) / 2).exp(), ((log_area - log_aspect) / 2).exp()
    return _crop(width, height, x, y, flip)


def _shift_and_flip(signed: Tensor) -> list[tuple[Tensor, Tensor]]:
    *_, x, y, flip = signed.unbind(dim=1)
    side = torch.full_like(x, _SHIFT_CROP_SIDE)
    return _crop(side, side, x, y, flip)


def _crop(
    width: Tensor, height: Tensor, x: Tensor, y: Tensor, flip: Tensor
) -> list[tuple[Tensor, Tensor]]:
    zero = torch.zeros_like(width)
    return [
        (torch.where(flip > 0, -width, width), zero),
        (zero, height),
        (x * (1 - width), y * (1 - height)),
    ]


def _slight_distortion(signed: Tensor) -> list[tuple[Tensor, Tensor]]:
    angle, zoom, shear, x, y = signed.unbind(dim=1)
    scale, shear = (zoom * _MAX_LOG_ZOOM).exp(), shear * _MAX_SHEAR
    cos, sin = scale * (angle * _MAX_ROTATION).cos(), scale * (angle * _MAX_ROTATION).sin()
    return [
        (cos, sin),
        (shear * cos - sin, shear * sin + cos),
        (2 * _MAX_SHIFT * x, 2 * _MAX_SHIFT * y),
    ]


_MAPS: dict[str, Callable[[Tensor], list[tuple[Tensor, Tensor]]]] = {
    "photo": partial(_crop_and_flip, min_area=_MIN_CROP_AREA),
    "mild": partial(_crop_and_flip, min_area=_MIN_MILD_CROP_AREA),
    "shift": _shift_and_flip,
    "glyph": _slight_distortion,
}
