from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bbda.errors import BbdaError
from bbda.images import Preprocessing, scan
from bbda.models.pixels import load_pixels
from tests.images.pictures import folder_of, half_a_jpeg, write
from tests.models.full_disk import files_limited_to

PHOTO = Preprocessing(size=56)


def expected(images, side=64):
    return [Preprocessing(size=side).pixels(images.file(i)) for i in range(len(images))]


@pytest.mark.parametrize(("size", "side"), [(28, 28), (224, 256)])
def test_photos_get_a_margin_and_glyphs_none(tmp_path, size, side):
    images = scan(folder_of(tmp_path, range(3)))
    pixels, failures = load_pixels(images, Preprocessing(size=size), tmp_path / "cache")
    assert isinstance(pixels, np.memmap)
    assert not failures
    np.testing.assert_array_equal(pixels, expected(images, side))


def test_a_warm_run_decodes_nothing_and_never_writes_back(tmp_path, decoded):
    images = scan(write(folder_of(tmp_path / "target", range(4)), {"half.jpg": half_a_jpeg()}))
    cold, failures = load_pixels(images, PHOTO, tmp_path / "cache")
    original = np.array(cold)
    cold[:] = 1
    warm, remembered = load_pixels(images, PHOTO, tmp_path / "cache")
    assert len(decoded) == 5
    assert list(failures) == list(remembered) == [images.rows[-1]]
    np.testing.assert_array_equal(warm, original)


def test_a_grown_folder_decodes_only_new_images_and_leaves_one_array(tmp_path, decoded):
    load_pixels(scan(folder_of(tmp_path / "target", range(6))), PHOTO, tmp_path / "cache")
    images = scan(folder_of(tmp_path / "target", range(6, 9)))
    pixels, _ = load_pixels(images, PHOTO, tmp_path / "cache")
    assert len(decoded) == 9
    assert len(list((tmp_path / "cache/pixels").glob("*.uint8"))) == 1
    np.testing.assert_array_equal(pixels, expected(images))


def test_overlapping_sets_in_any_order_decode_each_image_once(tmp_path, decoded):
    images = scan(folder_of(tmp_path / "target", range(10)))
    truth = np.array(expected(images))
    decoded.clear()
    for rows in (range(10), range(3), range(10), range(7), range(10), range(2, 10), range(3)):
        pixels, _ = load_pixels(images.subset(rows), PHOTO, tmp_path / "cache")
        np.testing.assert_array_equal(pixels, truth[rows])
    assert len(decoded) == 10


def test_damaged_rows_are_decoded_again(tmp_path, decoded):
    images = scan(folder_of(tmp_path / "target", range(5)))
    file = load_pixels(images, PHOTO, tmp_path / "cache")[0].filename
    content = np.fromfile(file, np.uint8)[:-1000]
    content[5] ^= 1
    content.tofile(file)
    pixels, _ = load_pixels(images, PHOTO, tmp_path / "cache")
    assert len(decoded) == 5 + 2
    np.testing.assert_array_equal(pixels, expected(images))


def test_runs_at_once_share_the_work(tmp_path, decoded):
    images = scan(folder_of(tmp_path / "target", range(40)))
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: load_pixels(images, PHOTO, tmp_path / "cache"), "ab"))
    assert len(decoded) == 40
    np.testing.assert_array_equal(results[0][0], results[1][0])


def test_a_full_disk_gives_a_message(tmp_path):
    images = scan(folder_of(tmp_path / "target", range(20)))
    with pytest.raises(BbdaError, match="another --cache-dir"), files_limited_to(100_000):
        load_pixels(images, PHOTO, tmp_path / "cache")
