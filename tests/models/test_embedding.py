import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from bbda import progress
from bbda.images import scan
from bbda.models.embedding import embed
from bbda.models.encoder import create_encoder
from bbda.models.inference.layers import uses_onednn
from tests.images.pictures import folder_of, half_a_jpeg, write
from tests.models.full_disk import files_limited_to

CPU = torch.device("cpu")


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return create_encoder("small-cnn")


def test_each_row_belongs_to_its_image(tmp_path, encoder, device):
    images = scan(write(folder_of(tmp_path, range(70)), {"half.jpg": half_a_jpeg()}))
    features, failures = embed(encoder, images, device, None)
    assert list(failures) == [images.rows[-1]]
    good = [index for index in range(71) if index not in failures]
    pixels = np.stack([encoder.preprocessing.pixels(images.file(index)) for index in good])
    torch.testing.assert_close(features[good], encoder(torch.from_numpy(pixels)), atol=5e-3, rtol=0)
    assert not features[images.rows[-1]].any()


def test_only_new_content_is_decoded(tmp_path, encoder, decoded):
    target = write(folder_of(tmp_path / "target", range(5)), {"half.jpg": half_a_jpeg()})
    cold = embed(encoder, scan(target), CPU, tmp_path / "cache")
    assert len(decoded) == 6

    (target / "0.png").rename(target / "renamed.png")
    warm = embed(encoder, scan(target), CPU, tmp_path / "cache")
    assert len(decoded) == 6
    assert torch.equal(warm[0], cold[0])
    assert warm[1] == cold[1] != {}

    grown = embed(encoder, scan(folder_of(target, [5, 6])), CPU, tmp_path / "cache")
    assert len(decoded) == 8
    assert torch.equal(grown[0], embed(encoder, scan(target), CPU, None)[0])


def test_other_weights_or_preprocessing_miss_the_cache(tmp_path, encoder, decoded):
    images = scan(folder_of(tmp_path / "target", [0]))
    embed(encoder, images, CPU, tmp_path / "cache")
    encoder.network[1].running_mean[0] += 1
    embed(encoder, images, CPU, tmp_path / "cache")
    encoder.preprocessing = replace(encoder.preprocessing, size=29)
    embed(encoder, images, CPU, tmp_path / "cache")
    assert len(decoded) == 3


@pytest.mark.skipif(not uses_onednn(CPU), reason="int8 needs an x86 CPU")
def test_int8_features_are_cached_apart(tmp_path):
    images = scan(folder_of(tmp_path / "target", [0]))
    encoder = create_encoder("vit_tiny_patch16_224", image_size=32, pretrained=False)
    unquantised, _ = embed(encoder, images, CPU, tmp_path / "cache")
    encoder.allows_int8 = True
    assert not torch.equal(embed(encoder, images, CPU, tmp_path / "cache")[0], unquantised)


def test_an_interrupt_keeps_what_was_done(tmp_path, encoder, decoded):
    def interrupt(count):
        raise KeyboardInterrupt

    images = scan(folder_of(tmp_path / "target", range(100)))
    with pytest.raises(KeyboardInterrupt), progress.listening(lambda *_: nullcontext(interrupt)):
        embed(encoder, images, CPU, tmp_path / "cache")
    decoded.clear()
    embed(encoder, images, CPU, tmp_path / "cache")
    assert len(decoded) == 100 - 64


KILLED_MIDWAY = """
import contextlib, os, pathlib, sys, torch
from bbda import progress
from bbda.files import caches
from bbda.images import scan
from bbda.models.embedding import embed
from bbda.models.encoder import create_encoder
caches._SECONDS_BETWEEN_WRITES = 0
torch.manual_seed(0)
encoder, images = create_encoder("small-cnn"), scan(sys.argv[1])
assert "timm" not in sys.modules
with progress.listening(lambda *_: contextlib.nullcontext(lambda _: os.kill(os.getpid(), 9))):
    embed(encoder, images, torch.device("cpu"), pathlib.Path(sys.argv[2]))
"""


def test_a_killed_run_resumes_to_the_same_features(tmp_path, encoder, decoded):
    images = scan(folder_of(tmp_path / "target", range(100)))
    command = [sys.executable, "-c", KILLED_MIDWAY, images.root, tmp_path / "cache"]
    assert subprocess.run(command).returncode == -9
    resumed, _ = embed(encoder, images, CPU, tmp_path / "cache")
    assert len(decoded) == 100 - 64
    assert torch.equal(resumed, embed(encoder, images, CPU, None)[0])


def test_a_full_disk_loses_neither_the_run_nor_earlier_work(tmp_path, encoder, decoded, caplog):
    embed(encoder, scan(folder_of(tmp_path / "target", range(5))), CPU, tmp_path / "cache")
    images = scan(folder_of(tmp_path / "target", range(5, 100)))
    with files_limited_to(100_000):
        features, _ = embed(encoder, images, CPU, tmp_path / "cache")
    assert "Cannot use the cache" in caplog.text
    decoded.clear()
    assert torch.equal(embed(encoder, images, CPU, tmp_path / "cache")[0], features)
    assert len(decoded) == 95
