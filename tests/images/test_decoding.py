import importlib.util
import json
import struct
import subprocess
import sys
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from bbda.images import Preprocessing, UnreadableImage, decode, formats
from tests.images.pictures import encoded, half_a_jpeg, picture
from tests.support import require

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"]


def distance(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_picture(format):
    image = decode(encoded(picture(), format))
    assert image.mode == "RGB"
    assert distance(image, picture()) < 7


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("1", "PNG"), ("LA", "PNG")],
)
def test_every_colour_mode_gives_rgb(mode, format):
    original = picture().convert(mode)
    assert distance(decode(encoded(original, format)), original.convert("RGB")) < 4


def test_heic_is_read_through_the_extra():
    require(importlib.util.find_spec("pillow_heif"), "needs the heic extra")
    assert "HEIF" in formats.readable_formats()
    stored = picture(size=(96, 64)).transpose(Image.Transpose.ROTATE_90)
    image = decode(encoded(stored, "HEIF", exif=oriented(6).tobytes(), quality=90))
    assert distance(image, picture(size=(96, 64))) < 5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_come_out_upright(format, orientation):
    expected = picture()
    expected.info["exif"] = oriented(orientation).tobytes()
    image = decode(encoded(picture(), format, exif=oriented(orientation)))
    assert distance(image, ImageOps.exif_transpose(expected)) < 6


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"garbage!", b"II*\0\xff\xff\0\0", b"MM\0*"])
def test_damaged_metadata_does_not_cost_the_picture(format, block):
    assert distance(decode(encoded(picture(), format, exif=b"Exif\0\0" + block)), picture()) < 6


def test_a_decoded_image_carries_no_metadata():
    exif = oriented(1)
    exif[ExifTags.Base.Artist] = "secret"
    image = decode(encoded(picture(), "JPEG", exif=exif, comment=b"secret", xmp=b"secret"))
    for format in ("JPEG", "PNG", "WEBP"):
        assert b"secret" not in encoded(image, format)


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [
        ("PNG", "<u2", 257),
        ("PNG", "<u2", 256),
        ("TIFF", "<u2", 257),
        ("TIFF", ">u2", 257),
        ("TIFF", "<i4", 257),
        ("PPM", "<u2", 257),
        ("TIFF", "<f4", 1 / 255),
        ("TIFF", "<f4", 1),
    ],
)
def test_deep_grey_equals_its_eight_bit_copy(format, dtype, scale):
    grey = picture().convert("L")
    deep = Image.fromarray((np.asarray(grey, dtype=float) * scale).astype(dtype))
    assert distance(decode(encoded(deep, format)), grey.convert("RGB")) == 0


def png(width, height, depth, colour_type, data):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = [(b"IHDR", header), (b"IDAT", zlib.compress(data)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def test_sixteen_bit_colour_equals_its_eight_bit_copy():
    deep = (np.asarray(picture(), dtype=int) * 257).astype(">u2")
    data = b"".join(b"\0" + row.tobytes() for row in deep)
    assert distance(decode(png(48, 32, 16, 2, data)), picture()) == 0


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, 255),
        ("RGBA", (0, 0, 0, 128), "PNG", {}, 127),
        ("RGBA", (0, 0, 0, 0), "WEBP", {"lossless": True}, 255),
        ("LA", (0, 0), "PNG", {}, 255),
        ("P", 0, "GIF", {"transparency": 0}, 255),
        ("RGB", (0, 0, 0), "PNG", {"transparency": (0, 0, 0)}, 255),
    ],
)
def test_transparency_lies_on_white(mode, colour, format, options, expected):
    image = decode(encoded(Image.new(mode, (4, 4), colour), format, **options))
    assert (np.asarray(image) == expected).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("min_side", [None, 28])
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "not an image"),
        (half_a_jpeg(), "damaged"),
        (encoded(picture())[:-200], "damaged"),
        (png(13_000, 13_000, 8, 0, b""), "160 megapixels"),
        (png(100_000, 100_000, 8, 0, b""), "160 megapixels"),
    ],
    ids=["empty", "html", "eps", "half jpeg", "half png", "large", "huge"],
)
def test_bad_content_is_refused_with_the_reason(content, reason, min_side):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content, min_side)


def test_missing_and_oversized_files_are_refused_unread(tmp_path):
    with pytest.raises(UnreadableImage, match="cannot be read: No such file"):
        decode(tmp_path / "a.png")
    with (tmp_path / "a.png").open("wb") as file:
        file.write(encoded(picture()))
        file.truncate(formats.MAX_FILE_BYTES + 1)
    with pytest.raises(UnreadableImage, match="512 MiB"):
        decode(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_random_damage_gives_pixels_or_a_reason(format):
    random = np.random.default_rng(0)
    whole = np.frombuffer(encoded(picture(), format), np.uint8)
    refused = 0
    for _ in range(40):
        content = whole[: random.integers(8, 2 * len(whole))].copy()
        content[random.integers(len(content), size=2)] = random.integers(256, size=2)
        try:
            assert Preprocessing(size=8).pixels(content.tobytes()).shape == (8, 8, 3)
        except UnreadableImage:
            refused += 1
    assert refused > 0


def test_a_large_jpeg_is_decoded_at_reduced_scale_with_the_same_result():
    content = encoded(picture(size=(1600, 1200)), "JPEG")
    assert decode(content).size == (1600, 1200)
    assert decode(content, min_side=224).size == (400, 300)
    preprocessing = Preprocessing(size=224)
    assert (
        distance(preprocessing.pixels(content), preprocessing.pixels(encoded(decode(content)))) < 2
    )


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (2, 3000)])
def test_extreme_shapes_give_a_square(size):
    assert Preprocessing(size=32).pixels(encoded(picture(size=size))).shape == (32, 32, 3)


def test_preprocessing_survives_json():
    original = Preprocessing(size=28, mean=(0.5, 0.4, 0.3))
    assert Preprocessing(**json.loads(json.dumps(asdict(original)))) == original


def test_images_load_no_torch():
    check = "import sys, bbda.images.batches; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
