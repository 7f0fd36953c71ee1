"""The one decoder, shared by querying, training and prediction."""

import io
import struct
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from bbda.errors import InputError
from bbda.images.formats import MAX_PIXELS, access_problem, readable_formats, size_problem

# Pillow warns from 89 megapixels on, which cameras exceed. MAX_PIXELS is enforced below instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TOO_MANY_PIXELS = f"the picture is larger than the limit of {MAX_PIXELS // 10**6} megapixels"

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


class UnreadableImage(InputError):
    """A file cannot be used as an image. The message is the reason, without the file's name."""


def decode(file: Path | bytes, min_side: int | None = None) -> Image.Image:
    """Decode all of an image to upright 8-bit RGB on white, with no metadata.

    Args:
        file: A path, or a file's bytes.
        min_side: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 scale, which is several times faster,
            as long as both its sides keep this many pixels.
    """
    try:
        if problem := size_problem(len(file) if isinstance(file, bytes) else file.stat().st_size):
            raise UnreadableImage(problem)
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            return _load(Image.open(stream, formats=readable_formats()), min_side)
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(_TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("the content is not an image in a supported format") from error
    except Exception as error:  # damaged files raise SyntaxError, ValueError, struct.error...
        if isinstance(error, OSError) and error.errno:
            raise UnreadableImage(access_problem(error)) from error
        raise UnreadableImage(f"the image is damaged: {error}") from error


def _load(image: Image.Image, min_side: int | None) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(_TOO_MANY_PIXELS)
    if min_side:
        image.draft(None, (min_side, min_side))
    image.load()
    transpose = _upright_transpose(image)
    image = _to_rgb(image)
    if transpose is not None:
        image = image.transpose(transpose)
    image.info = {}  # Pillow would copy parts of it, such as XMP with a location, into an upload
    return image


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None  # damaged metadata; viewers still show the pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which `convert` would clip to white. Pillow scales deep colour itself."""
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values)
        brightest = values.max()
        values = np.rint(values * (255 if brightest <= 1 else 1 if brightest < 256 else 1 / 257))
    else:
        values = values >> 8
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
