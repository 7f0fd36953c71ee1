"""A real run, small enough to make in seconds: noisy colours, with one that the source lacks."""

import numpy as np
import pytest
from PIL import Image

import bbda
from bbda.shipping.server import serving
from tests.shipping.colours import COLOURS, guess_colour


@pytest.fixture(scope="package")
def images(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir()
        for number in range(12):
            pixels = random.normal(colour, 25, (20, 24, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="package")
def run(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "colours"
    options = {"recipe": "paper", "backbone": "small-cnn", "image_size": 16}
    return bbda.adapt("universal", guess_colour, images, out, **options)


@pytest.fixture(scope="module")
def url(run):
    with serving(run, max_upload_mb=1, max_megapixels=1) as address:
        yield address
