"""Decoding and resizing twelve-megapixel JPEGs, against Pillow's full decode.

python -m benchmarks.decoding [--images 48]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bbda.images import Preprocessing, scan
from bbda.images.batches import BatchDecoder
from bbda.images.threads import core_count, threaded_map
from benchmarks.timing import best_seconds, print_table

SIZE = 224
FOLDER_SIZE = 50_000


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Distinct JPEGs with detail at every scale and about a camera's 2 bits a pixel."""
    random = np.random.default_rng(0)
    total = np.zeros((size[1], size[0], 3), dtype=np.float32)
    for shrink, strength in ((128, 40), (16, 16), (4, 8), (1, 3)):
        channels = 3 if shrink > 4 else 1
        noise = random.normal(128, strength, (size[1] // shrink, size[0] // shrink, channels))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8).squeeze()).convert("RGB")
        total += np.asarray(layer.resize(size, Image.Resampling.BICUBIC), dtype=np.float32) - 128
    first = folder / "0.jpg"
    Image.fromarray((total + 128).clip(0, 255).astype(np.uint8)).save(first, quality=90)
    content = first.read_bytes()
    files = [folder / f"{number}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        file.write_bytes(content + str(number).encode())  # bytes after the end change the digest
    return files


def full_decode(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        return np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def decode_folder(folder: Path) -> None:
    images = scan(folder)
    decoder = BatchDecoder(images, Preprocessing(size=SIZE), None)
    list(decoder.map(len, range(len(images)), 4, "Decoding"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=48, help="the size of the timed sample")
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = write_photos(folder, count, (4000, 3000))
        pixels = Preprocessing(size=SIZE).pixels
        difference = np.abs(pixels(files[0]).astype(int) - full_decode(files[0])).mean()
        print(
            f"{files[0].stat().st_size / 1e6:.1f} MB a file; pixels differ by {difference:.2f}/255"
        )
        cores = core_count()
        ways = {
            "Pillow, full decode": lambda: list(map(full_decode, files)),
            f"The same in {cores} threads": lambda: list(threaded_map(full_decode, files)),
            "bbda, one image at a time": lambda: list(map(pixels, files)),
            f"bbda, {cores} cores, scanning and hashing included": lambda: decode_folder(folder),
        }
        seconds = {name: best_seconds(work, repeats=1) / count for name, work in ways.items()}
    baseline = next(iter(seconds.values()))
    print_table(
        ["Twelve-megapixel JPEGs", "ms an image", f"Minutes for {FOLDER_SIZE:,}", "Speed-up"],
        [
            [name, f"{1e3 * t:.1f}", f"{t * FOLDER_SIZE / 60:.0f}", f"{baseline / t:.1f}×"]
            for name, t in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
