import numpy as np
import pytest

from bbda.images import Preprocessing, batches, scan
from tests.images.pictures import folder_of, half_a_jpeg, write

PREPROCESSING = Preprocessing(size=16)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_good_images_arrive_in_order_and_only_bad_content_is_remembered(tmp_path, batch_size):
    target = write(folder_of(tmp_path / "target", range(9)), {"half.jpg": half_a_jpeg()})
    images = scan(target)
    row = dict(zip(images.paths, images.rows.tolist(), strict=True))
    (target / "0.png").unlink()
    write(target, {"1.png": 50})

    decoder = batches.BatchDecoder(images, PREPROCESSING, tmp_path / "cache")
    results = list(decoder.map(np.asarray, range(10), batch_size, "Decoding"))

    good = sorted(row[f"{seed}.png"] for seed in range(2, 9))
    assert [index for indices, _ in results for index in indices] == good
    np.testing.assert_array_equal(
        np.concatenate([pixels for _, pixels in results]),
        [PREPROCESSING.pixels(images.file(index)) for index in good],
    )
    assert "cannot be read" in decoder.failures[row["0.png"]]
    assert "changed during the run" in decoder.failures[row["1.png"]]
    again = batches.BatchDecoder(images, PREPROCESSING, tmp_path / "cache")
    assert len(again.worth_trying(range(10))) == 9
    assert "damaged" in again.failures[row["half.jpg"]]
