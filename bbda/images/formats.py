"""Which files bbda reads as images, and how large they may be."""

import functools
from pathlib import Path

from PIL import Image

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 512 * 2**20

# Pillow knows many more, some through external programs (EPS runs Ghostscript).
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = (
    HEIC_SUFFIXES
    | {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".webp", ".avif"}
    | {".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"}
)
# Pictures that users may expect to be read, so leaving them out needs a reason. Camera raw files
# are TIFFs inside, of which Pillow would return the thumbnail.
UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
    | {".dcm", ".eps", ".exr", ".jxl", ".psd", ".svg"}
)

HEIC_INSTALL_COMMAND = "pip install pillow-heif"


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """The names of the Pillow formats that may be opened."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return _PILLOW_FORMATS
    register_heif_opener()
    return (*_PILLOW_FORMATS, "HEIF")


def has_image_header(file: Path) -> bool:
    """Whether a file is an image, whatever its name says. Reads only the header."""
    try:
        Image.open(file, formats=readable_formats()).close()
    except Exception:  # Pillow's parsers raise all kinds of errors on foreign bytes
        return False
    return True


def size_problem(byte_count: int) -> str | None:
    """Why a file of this size cannot be used, if it cannot."""
    if byte_count == 0:
        return "the file is empty"
    if byte_count > MAX_FILE_BYTES:
        return f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
    return None


def access_problem(error: OSError) -> str:
    return f"the file cannot be read: {error.strerror}"
