"""Reading the files that Pillow refuses or misreads: deep, signed, planar and multi-band ones.

tifffile and imagecodecs are imported on first use, since most folders never need them.
"""

import io
import logging
import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from bbda.images.formats import PNG_MAGIC, TIFF_MAGIC, UnreadableImage, check_size

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_BMP_BIT_FIELDS = 3
_MOST_BANDS_OF_A_STACK = 16
# None, fax, LZW, JPEG, Deflate and PackBits, which every build of Pillow reads.
_CLASSIC_COMPRESSIONS = frozenset([1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946])

# What these log about an odd file would go to stderr. If it matters, it is the reason for a skip.
for _library in ("tifffile", "imagecodecs", "PIL"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class Raster(NamedTuple):
    """A picture's values as they are stored."""

    values: np.ndarray
    """(H, W) grey, (H, W, 3) RGB or (H, W, 4) CMYK, of any numeric type."""
    alpha: np.ndarray | None = None
    is_inverted: bool = False
    """The lowest value is white, as in many X-ray files."""
    is_premultiplied: bool = False
    orientation: int | None = None
    """The EXIF orientation, if the reader has seen to it."""
    no_data: float | None = None
    is_plain: bool = False
    """Pillow reads the same values."""


def _raster_of(array: np.ndarray, is_plain: bool = False) -> Raster:
    """From (H, W), or (H, W, bands) in which a second or fourth band is alpha."""
    bands = np.atleast_3d(array)
    alpha = bands[..., -1] if bands.shape[2] in (2, 4) else None
    return Raster(_visible(bands), alpha, is_plain=is_plain)


def read_raster(content: bytes, header: Image.Image | None) -> Raster | None:
    """The values of a file that is not for Pillow to decode; None for any other.

    `header` is the file as Pillow opened it, or None if it could not.
    """
    if content.startswith(TIFF_MAGIC):
        return _read_tiff(content, header)
    if header is None:
        return _read_refused(content)
    if header.format == "PNG" and content[24] == 16 and header.mode in ("LA", "RGB", "RGBA"):
        import imagecodecs

        return _raster_of(imagecodecs.png_decode(content), is_plain=True)
    if header.format == "JPEG2000" and _jpeg_2000_bits(content) > 8:
        import imagecodecs

        is_plain = _jpeg_2000_bits(content) == 16
        return _raster_of(imagecodecs.jpeg2k_decode(content), is_plain)
    if header.format == "PPM" and content.startswith(b"P6"):
        tile = header.tile[0]  # type: ignore[attr-defined]
        if tile.codec_name == "ppm" and tile.args[-1] > 255:
            values = np.frombuffer(content, ">u2", header.width * header.height * 3, tile.offset)
            return _raster_of(values.reshape(header.height, -1, 3), tile.args[-1] == 65535)
    return None


def _visible(bands: np.ndarray) -> np.ndarray:
    return bands[..., :3] if bands.shape[2] >= 3 else bands[..., 0]


def _jpeg_2000_bits(content: bytes) -> int:
    return (content[content.index(_JPEG_2000_SIZE_MARKER) + 42] & 0x7F) + 1


def _read_tiff(content: bytes, header: Image.Image | None) -> Raster | None:
    from tifffile import PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile

    try:
        tiff = TiffFile(io.BytesIO(content))
        page = tiff.pages.first
    except (ValueError, IndexError, struct.error):
        if header is None:
            raise
        return None  # Pillow is the more forgiving of odd tags
    with tiff:
        if (stack := _bands_saved_as_pages(tiff)) is not None:
            return Raster(_visible(stack))
        is_bytes = page.bitspersample in (1, 2, 4, 8) and page.sampleformat == SAMPLEFORMAT.UINT
        is_planar = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
        has_more_bands = page.photometric <= PHOTOMETRIC.MINISBLACK and page.samplesperpixel > 1
        is_grey_or_rgb = page.photometric <= PHOTOMETRIC.RGB
        is_misread = is_grey_or_rgb and (is_planar or has_more_bands)
        if header and is_bytes and page.compression in _CLASSIC_COMPRESSIONS and not is_misread:
            return None
        is_planar_rgb = is_bytes and page.photometric == PHOTOMETRIC.RGB
        return _read_page(page, len(content), bool(header) and (is_planar_rgb or not is_planar))


def _bands_saved_as_pages(tiff: "TiffFile") -> np.ndarray | None:
    """By default, tifffile saves an array (H, W, 5) as H pages of W by 5 pixels."""
    if not tiff.is_shaped or tiff.pages.first.samplesperpixel > 1:
        return None
    series = tiff.series[0]
    if series.ndim != 3 or not series.shape[2] <= _MOST_BANDS_OF_A_STACK < min(series.shape[:2]):
        return None
    check_size(series.shape[0] * series.shape[1], series.nbytes)
    return series.asarray(maxworkers=1)


def _read_page(page: "TiffPage", file_size: int, pillow_may_agree: bool) -> Raster:
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF

    check_size(page.imagewidth * page.imagelength, page.nbytes)
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file_size:
        raise UnreadableImage("the image is damaged: the file is cut short")
    kind = page.photometric
    if kind == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
        kind = PHOTOMETRIC.RGB  # the codec converts it
    if kind > PHOTOMETRIC.PALETTE and kind != PHOTOMETRIC.SEPARATED:
        raise UnreadableImage(f"TIFF's colour space {getattr(kind, 'name', kind)} is not supported")
    if page.dtype is None or page.compression not in TIFF.DECOMPRESSORS:
        raise UnreadableImage("this TIFF's compression or type of number is not supported")

    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, bands in a pixel)
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    bands = np.abs(bands) if bands.dtype.kind == "c" else bands  # radar's amplitude
    bands = bands.astype(np.uint8) * 255 if bands.dtype.kind == "b" else bands
    alpha, last = None, page.extrasamples[-1] if page.extrasamples else None
    if last in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
        bands, alpha = bands[..., :-1], bands[..., -1]
    values = bands[..., :4] if kind == PHOTOMETRIC.SEPARATED else _visible(bands)
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        values = page.colormap.T[values]
    no_data = page.tags.valueof("GDAL_NODATA")
    is_plain = kind != PHOTOMETRIC.MINISWHITE and page.bitspersample in (8, 16, 32)
    return Raster(
        values,
        alpha,
        is_inverted=kind == PHOTOMETRIC.MINISWHITE,
        is_premultiplied=last == EXTRASAMPLE.ASSOCALPHA,
        orientation=int(page.tags.valueof("Orientation", 1)),
        no_data=None if no_data is None else float(no_data.replace(",", ".")),
        is_plain=pillow_may_agree and is_plain and no_data is None,
    )


def _read_refused(content: bytes) -> Raster | None:
    """Valid files at whose header Pillow stops."""
    if content.startswith(b"BM") and content[30:31] == bytes([_BMP_BIT_FIELDS]):
        return _raster_of(_read_bit_fields(content))
    if content.startswith(PNG_MAGIC):  # such as one with megabytes of text
        import imagecodecs

        width, height = struct.unpack_from(">II", content, 16)
        check_size(width * height)
        return _raster_of(imagecodecs.png_decode(content))
    if content.startswith(b"\xff\xd8") and content.rstrip(b"\0").endswith(b"\xff\xd9"):
        import imagecodecs

        at = 2
        while content[at + 1] not in _JPEG_FRAME_MARKERS:
            at += 2 + int.from_bytes(content[at + 2 : at + 4])
        bits, height, width = struct.unpack_from(">BHH", content, at + 4)
        check_size(width * height)
        return _raster_of(imagecodecs.jpeg8_decode(content)) if bits > 8 else None
    return None


def _read_bit_fields(content: bytes) -> np.ndarray:
    """A BMP whose header says which bits hold each colour. Libraries know only the usual ones."""
    start, _, width, height, _, bits = struct.unpack_from("<IIiiHH", content, 10)
    check_size(abs(width * height))
    row_size = (width * bits + 31) // 32 * 32 // bits
    pixels = np.frombuffer(content, f"<u{bits // 8}", row_size * abs(height), start)
    pixels = pixels.reshape(-1, row_size)[:: -1 if height > 0 else 1, :width]
    masks = struct.unpack_from("<3I", content, 54)
    bands = [np.rint((pixels & mask) * (255 / max(mask, 1))).astype(np.uint8) for mask in masks]
    return np.stack(bands, axis=-1)
