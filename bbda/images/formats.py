"""Which files bbda reads as images, and how large they may be."""

import functools
from pathlib import Path

from PIL import Image

from bbda.errors import InputError

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_DECODED_BYTES = 2 * 2**30
TOO_MANY_PIXELS = f"the picture is larger than the limit of {MAX_PIXELS // 10**6} megapixels"

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DICOM_MAGIC_AT = 128

# Pillow knows many more, some through external programs (EPS runs Ghostscript).
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI")
# Other files can pass for these, so they are found by suffix only, and tried last.
_WEAKLY_MARKED_FORMATS = ("ICO", "PCX", "TGA")

HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = (
    HEIC_SUFFIXES
    | {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpx", ".webp", ".avif"}
    | {".png", ".apng", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".qoi", ".ico", ".pcx", ".tga"}
)
# Pictures that users may expect to be read, so leaving them out needs a reason. Camera raw files
# are TIFFs inside, whose first page is a thumbnail.
UNSUPPORTED_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mrw", ".nef"}
    | {".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
    | {".dcm", ".dicom", ".mha", ".mhd", ".nii", ".nii.gz", ".nrrd", ".fit", ".fits", ".fts"}
    | {".czi", ".dm3", ".dm4", ".lif", ".mrc", ".mrxs", ".nd2", ".oib", ".ecw", ".ntf", ".sid"}
    | {".ai", ".emf", ".eps", ".kra", ".ora", ".psb", ".psd", ".svg", ".svgz", ".wmf", ".xcf"}
    | {".blp", ".bpg", ".cur", ".dcx", ".dds", ".dib", ".dpx", ".exr", ".flif", ".hdr", ".icns"}
    | {".iff", ".im", ".jls", ".jng", ".jxl", ".jxr", ".ktx", ".ktx2", ".msp", ".pam", ".pcd"}
    | {".pct", ".pfm", ".pict", ".ras", ".rgb", ".rgba", ".sgi", ".wbmp", ".wdp", ".xbm", ".xpm"}
)

HEIC_INSTALL_COMMAND = "pip install pillow-heif"


class UnreadableImage(InputError):
    """A file cannot be used as an image. The message is the reason, without the file's name."""


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """The names of the Pillow formats that may be opened."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return (*_PILLOW_FORMATS, *_WEAKLY_MARKED_FORMATS)
    register_heif_opener()
    return (*_PILLOW_FORMATS, "HEIF", *_WEAKLY_MARKED_FORMATS)


def suffix_by_content(file: Path) -> str | None:
    """The suffix that a picture file should have; None for other files. Reads only the header."""
    marked = [name for name in readable_formats() if name not in _WEAKLY_MARKED_FORMATS]
    try:
        with file.open("rb") as stream:
            opening = stream.read(_DICOM_MAGIC_AT + 4)
            if opening[_DICOM_MAGIC_AT:] == b"DICM":
                return ".dcm"
            if opening.startswith(TIFF_MAGIC):
                return ".tif"
            if opening[4:12] in (b"ftypheic", b"ftypheix"):
                return ".heic"
            return f".{Image.open(stream, formats=marked).format}".lower()
    except Image.DecompressionBombError:
        return ".png"  # a picture of some kind, which the decoder will skip with the reason
    except Exception:  # Pillow's parsers raise all kinds of errors on foreign bytes
        return None


def check_size(pixel_count: int, decoded_bytes: int = 0) -> None:
    if pixel_count > MAX_PIXELS:
        raise UnreadableImage(TOO_MANY_PIXELS)
    if decoded_bytes > MAX_DECODED_BYTES:
        raise UnreadableImage(
            f"the picture's bands are larger than the limit of {MAX_DECODED_BYTES // 2**30} GiB"
        )


def size_problem(byte_count: int) -> str | None:
    """Why a file of this size cannot be used, if it cannot."""
    if byte_count == 0:
        return "the file is empty"
    if byte_count > MAX_FILE_BYTES:
        return f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
    return None


def access_problem(error: OSError) -> str:
    return f"the file cannot be read: {error.strerror}"
