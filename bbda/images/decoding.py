"""The one decoder, shared by querying, training and prediction."""

import io
import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from bbda.images import formats
from bbda.images.formats import UnreadableImage
from bbda.images.levels import Scale, Window, choose_scale, opacity, to_eight_bits
from bbda.images.rasters import Raster, read_raster
from bbda.images.transparency import flattened

# Pillow warns from 89 megapixels on, which cameras exceed. `check_size` sets the limit instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# ImageOps.exif_transpose also rewrites the EXIF block, and fails on the odd tags of real cameras.
_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    image: Image.Image
    is_scaled: bool = False
    """Its values were not bytes, so a window applies to it."""
    is_plain: bool = True
    """It is Pillow's reading of the file, on white, with the type's whole range as the scale."""


def decode(
    file: Path | bytes, min_side: int | None = None, window: Window | None = None
) -> Image.Image:
    """Decode all of an image to upright, opaque 8-bit RGB, with no metadata.

    Args:
        file: A path, or a file's bytes.
        min_side: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 scale, which is several times faster,
            as long as both its sides keep this many pixels.
        window: The values that become black and white if the file's are not bytes. By default
            they are chosen from the picture.
    """
    return decode_picture(file, min_side, window).image


def decode_picture(
    file: Path | bytes, min_side: int | None = None, window: Window | None = None
) -> Picture:
    """`decode`, with what was done to the picture."""
    try:
        byte_count = len(file) if isinstance(file, bytes) else file.stat().st_size
        if problem := formats.size_problem(byte_count):
            raise UnreadableImage(problem)
        return _load(file if isinstance(file, bytes) else file.read_bytes(), min_side, window)
    except (UnreadableImage, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(formats.TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("the content is not an image in a supported format") from error
    except Exception as error:  # damaged files raise SyntaxError, ValueError, struct.error...
        if isinstance(error, OSError) and error.errno:
            raise UnreadableImage(formats.access_problem(error)) from error
        raise UnreadableImage(f"the image is damaged: {error}") from error


def _load(content: bytes, min_side: int | None, window: Window | None) -> Picture:
    try:
        header = Image.open(io.BytesIO(content), formats=formats.readable_formats())
    except (OSError, ValueError):
        if (raster := read_raster(content, None)) is None:
            raise
        return _upright(_from_raster(raster, window), raster.orientation)

    formats.check_size(header.width * header.height)
    if raster := read_raster(content, header):
        return _upright(_from_raster(raster, window), raster.orientation or _orientation(header))
    if min_side:
        header.draft(None, (min_side, min_side))
    header.load()
    orientation = _orientation(header)
    return _upright(_from_pillow(header, window), orientation)


def _orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return None  # damaged metadata; viewers still show the pixels


def _upright(picture: Picture, orientation: int | None) -> Picture:
    image = picture.image
    if orientation in _UPRIGHT_BY_ORIENTATION:
        image = image.transpose(_UPRIGHT_BY_ORIENTATION[orientation])
    if isinstance(image, ImageFile.ImageFile):
        image = image.copy()  # a file's reader needs its `info`, even after the pixels are loaded
    image.info = {}  # Pillow would copy parts of it, such as XMP with a location, into an upload
    return picture._replace(image=image)


def _from_pillow(image: Image.Image, window: Window | None) -> Picture:
    if image.mode.startswith(("I", "F")):
        return _from_raster(Raster(np.asarray(image), is_plain=True), window)
    if image.has_transparency_data:
        opaque, is_on_white = flattened(image.convert("RGBA"))
        return Picture(opaque, is_plain=is_on_white)
    return Picture(image if image.mode == "RGB" else image.convert("RGB"))


def _from_raster(raster: Raster, window: Window | None) -> Picture:
    values, is_plain = raster.values, raster.is_plain
    values = values.astype(np.uint8) * 255 if values.dtype == bool else values
    if is_scaled := values.dtype != np.uint8:
        if raster.no_data is not None:
            values = np.where(values == raster.no_data, np.float32("nan"), values)
        scale = Scale(*window) if window else choose_scale(values)
        is_plain = is_plain and _is_whole_range(scale, values)
        values = to_eight_bits(values, scale)
    values = np.ascontiguousarray(255 - values if raster.is_inverted else values)
    mode = "L" if values.ndim == 2 else "RGB" if values.shape[2] == 3 else "CMYK"
    image = Image.frombytes(mode, values.shape[1::-1], values.data).convert("RGB")
    if raster.alpha is not None:
        bands = (*image.split(), Image.fromarray(opacity(raster.alpha)))
        with_alpha = Image.merge("RGBa" if raster.is_premultiplied else "RGBA", bands)
        image, is_on_white = flattened(with_alpha.convert("RGBA"))
        is_plain = is_plain and is_on_white
    return Picture(image, is_scaled, is_plain)


def _is_whole_range(scale: Scale, values: np.ndarray) -> bool:
    if values.dtype.kind == "f":
        is_usual = scale in (Scale(0, 1), Scale(0, 255), Scale(0, 65535))
        return is_usual and not (values > scale.white).any()
    return scale == Scale(0, 65535, True)
