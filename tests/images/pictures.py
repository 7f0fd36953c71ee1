"""Small synthetic pictures."""

import io

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32)):
    """Smooth colours with no symmetry, which lossy formats keep well."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def write(root, files):
    """Write {path: bytes, or the seed of a picture} under `root`, and return `root`."""
    for path, content in files.items():
        file = root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encoded(picture(content)) if isinstance(content, int) else content)
    return root


def folder_of(root, seeds):
    return write(root, {f"{seed}.png": seed for seed in seeds})


def half_a_jpeg():
    whole = encoded(picture(99, (400, 300)), "JPEG")
    return whole[: len(whole) // 2]
