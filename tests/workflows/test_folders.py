"""Folders as users bring them, through every command that reads one."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from bbda import progress
from bbda.images import formats
from tests.images.pictures import encoded, half_a_jpeg, write
from tests.support import require
from tests.workflows import scenes
from tests.workflows.scenes import METHODS, assert_refused, labels_of, read_rows, scene

ODD_NAMES = ["down/a b, é.png", "down/写真.png", "=1+1.png", 'ring/"<b>x.png']
BROKEN = ["down/empty.png", "down/half.jpg", "down/huge.png", "down/text.jpg"]
TWINS = {
    "down/copy.png": "down/0.png",
    "down/turned.png": "down/0.png",
    "down/lossless.WEBP": "down/0.png",
    "down/mislabelled.jpeg": "down/0.png",
    "down/linked.png": "down/0.png",
    "down/deep.png": "down/grey.png",
    "down/clear.png": "down/white.png",
}


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    folder = scenes.write_scenes(tmp_path_factory.mktemp("messy") / "my photos, é")
    first, grey = scene("down"), scene("down", 20).convert("L")
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files = {
        "down/copy.png": encoded(first),
        "down/turned.png": encoded(first.transpose(Image.Transpose.ROTATE_90), exif=turned),
        "down/lossless.WEBP": encoded(first, "WEBP", lossless=True),
        "down/mislabelled.jpeg": encoded(first, "BMP"),
        "down/grey.png": encoded(grey),
        "down/deep.png": encoded(Image.fromarray(np.asarray(grey, np.uint16) * 257)),
        "down/white.png": encoded(Image.new("RGB", first.size, "white")),
        "down/clear.png": encoded(Image.new("RGBA", first.size)),
        "down/print.JPG": encoded(first.convert("CMYK"), "JPEG"),
        "down/palette.gif": encoded(first, "GIF"),
        "down/bits.tif": encoded(first.convert("1"), "TIFF"),
        "down/empty.png": b"",
        "down/half.jpg": half_a_jpeg(),
        "down/text.jpg": b"<html>Not found</html>",
        "down/huge.png": encoded(Image.new("1", (20_000, 20_000))),
    }
    files |= {name: encoded(scene("down", 30 + n)) for n, name in enumerate(ODD_NAMES)}
    clutter = [".ipynb_checkpoints/a.png", "__MACOSX/down/a.png", "down/._0.png"]
    write(folder, files | dict.fromkeys(clutter, 1) | {"down/Thumbs.db": b"\0"})
    (folder / "down/linked.png").symlink_to("0.png")
    (folder / "down/loop").symlink_to("..")
    return folder


USED, DISTINCT = 24 + 12 + len(ODD_NAMES), 24 + 10 + len(ODD_NAMES)


def assert_twins_agree(values):
    assert len(values) == USED
    assert set(ODD_NAMES) <= set(values)
    for path, twin in TWINS.items():
        np.testing.assert_allclose(values[path], values[twin], atol=1e-4, err_msg=path)


def scores_in(file):
    rows = read_rows(file)
    assert not any(row["path"].startswith("=") for row in rows)
    return {
        row["path"].removeprefix("./"): [float(row["confidence"]), float(row["unknown_score"])]
        for row in rows
    }


@pytest.mark.parametrize(("method", "tune"), [("iterlnl", "head"), ("universal", "full")])
def test_adapt_predict_eval_and_report(cli, adapt, server, messy, method, tune):
    before = scenes.contents(messy)
    counts = adapt(method, "--tune", tune, "--epochs", 5, images=messy).json["counts"]
    assert (counts["found"], counts["used"], counts["skipped"]) == (USED + 4, USED, 4)
    assert len(server.requests) == counts["distinct"] == DISTINCT
    skipped = read_rows("run/skipped.csv")
    assert [row["path"] for row in skipped if row["reason"]] == BROKEN
    assert_twins_agree(scores_in("run/predictions.csv"))

    outcome = cli("predict", "run", messy, "--out", "again.csv", "--cache-dir", "empty")
    assert all(path in outcome.stderr for path in BROKEN)
    assert scores_in("again.csv") == scores_in("run/predictions.csv")
    assert cli("eval", "--json").json == cli("eval", "--data", messy, "--json").json
    assert cli("report").exit_code == 0
    assert "<b>x" not in Path("run/report.html").read_text()
    assert scenes.contents(messy) == before


def test_embed(cli, messy, backbone):
    result = cli("embed", messy, "--out", "e.npz", *backbone, "--json").json
    assert (result["images"], result["skipped"]) == (USED, 4)
    with np.load("e.npz") as stored:
        assert_twins_agree(dict(zip(stored["paths"], stored["embeddings"], strict=True)))


def test_query(cli, server, messy):
    cli("query", "--source-api", server.url, "--target-dir", messy, "--all", "--out", "a.csv")
    assert len(server.requests) == DISTINCT
    rows = read_rows("a.csv")
    assert_twins_agree({row["path"].removeprefix("./"): float(row["down"]) for row in rows})


def test_train_source(cli, messy, backbone):
    record = cli("train-source", messy, *backbone, "--epochs", 5, "--out", "run", "--json").json
    assert record["classes"] == list(scenes.CLASSES)
    assert_twins_agree(scores_in("run/predictions.csv"))


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_few_and_featureless_images_get_predictions(adapt, backbone, method, recipe, pretrained):
    folders = {
        "two": [scene("down"), scene("ring")],
        "a last batch of one": [scene("down", seed) for seed in range(5)],
        "black": [Image.new("RGB", (side, side)) for side in range(1, 6)],
    }
    options = ["--recipe", recipe, "--epochs", 3, "--batch-size", 4, "--force"]
    options += ["--rounds", 2] if method == "iterlnl" else []
    for name, pictures in folders.items():
        write(Path(name), {f"{n}.png": encoded(picture) for n, picture in enumerate(pictures)})
        outcome = adapt(
            method, *options, images=name, model=backbone if pretrained else scenes.SMALL_CNN
        )
        assert outcome.json["counts"]["used"] == len(pictures)
        assert all(
            0 <= score <= 1 for pair in scores_in("run/predictions.csv").values() for score in pair
        )


@pytest.mark.parametrize("each", [1, 2, 3])
@pytest.mark.parametrize("method", METHODS)
def test_a_handful_of_images_keep_the_sources_right_answers(cli, server, backbone, method, each):
    images = scenes.write_scenes(Path("few"), each)
    cli(
        "adapt",
        method,
        "--source-api",
        server.url,
        "--target-dir",
        images,
        "--out",
        "run",
        *backbone,
    )
    assert scenes.accuracy(labels_of()) == 1


def test_the_run_and_the_cache_may_lie_inside_the_target(cli, adapt, target):
    shutil.copytree(target, "photos")
    inside = ("--cache-dir", "photos/cache", "--out", "photos/run")
    adapt("iterlnl", *inside, images="photos")
    scene("ring", 50).save("photos/run/figure.png")
    assert adapt("iterlnl", *inside, "--force", images="photos").json["counts"]["found"] == 24
    assert cli("predict", "photos/run", "photos", "--json").json["images"] == 24
    for out in ("photos", "photos/ring"):
        assert_refused(adapt("iterlnl", "--out", out, "--force", images="photos"), "image folder")


def test_a_read_only_target_is_left_untouched(adapt, target):
    folders = [shutil.copytree(target, Path("photos")), *Path("photos").iterdir()]
    for folder in folders:
        folder.chmod(0o555)
        os.utime(folder, (0, 0))  # shows even a passing file, which root could write
    assert adapt("iterlnl", "--tune", "full", "--epochs", 2, images="photos").exit_code == 0
    assert [folder.stat().st_mtime for folder in folders] == [0] * 4


def test_no_pixels_pass_through_shared_memory(adapt, monkeypatch):
    maps = Path("/proc/self/maps")
    require(maps.exists(), "needs Linux")

    def shared():
        return {line for line in maps.read_text().splitlines() if "/dev/shm/" in line}

    before, seen, advance = shared(), [], progress.track

    @contextmanager
    def watched(*task):
        with advance(*task) as report:
            yield lambda count: (seen.append(shared() - before), report(count))

    monkeypatch.setattr(progress, "track", watched)
    assert adapt("iterlnl", "--tune", "full", "--epochs", 2).exit_code == 0
    assert seen
    assert not any(seen)


def test_heic_is_used_or_gives_one_message_with_the_fix(cli, adapt, target, monkeypatch):
    require("HEIF" in formats.readable_formats(), "needs bbda[heic]")
    shutil.copytree(target, "phone")
    for seed in (40, 41):
        scene("ring", seed).save(f"phone/ring/{seed}.HEIC", "HEIF", quality=100)
    adapt("iterlnl", images="phone")
    assert labels_of()["ring/40.HEIC"] == "ring"

    without = tuple(name for name in formats.readable_formats() if name != "HEIF")
    monkeypatch.setattr(formats, "readable_formats", lambda: without)
    for outcome in (adapt("iterlnl", "--force", images="phone"), cli("predict", "run", "phone")):
        assert outcome.exit_code == 0
        assert outcome.stderr.count("Skipped 2 HEIC file(s). To read them: pip install") == 1
