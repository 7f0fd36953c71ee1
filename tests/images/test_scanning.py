import hashlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbda.errors import InputError
from bbda.images import ImageSet, Skipped, formats, hashing, scan
from tests.images.pictures import encoded, picture, write


def test_images_are_found_by_suffix_or_by_content(tmp_path):
    images = ["a/B.JPG", "a/deep/c.jpeg", "download", "photo.jpg?w=100", "z.png"]
    others = {"labels.csv": b"path,label", "Thumbs.db": b"\xd0\xcf", "README": b"BM is a name"}
    found = scan(write(tmp_path, {path: seed for seed, path in enumerate(images)} | others))
    assert (found.paths, found.skipped) == (images, [])


def test_clutter_is_neither_used_nor_counted(tmp_path):
    clutter = [".ipynb_checkpoints/a.png", "__MACOSX/a.png", "c/._a.jpg", "c/@eaDir/a.png"]
    found = scan(write(tmp_path, dict.fromkeys([*clutter, "c/a.png"], 0)))
    assert (found.paths, found.skipped) == (["c/a.png"], [])


def test_names_survive(tmp_path):
    names = [
        "a b.png",
        "a,b.png",
        "café.png",
        "猫/図.png",
        "=1+1.png",
        "line\nbreak.png",
        "%41.png",
    ]
    found = scan(write(tmp_path, {name: seed for seed, name in enumerate(names)}))
    assert found.paths == sorted(names)
    assert all(found.file(index).is_file() for index in range(len(names)))


def test_every_file_found_is_used_or_has_a_reason(tmp_path):
    latin_1 = os.fsdecode(b"caf\xe9.png")
    write(tmp_path, {"good.png": 0, "empty.jpg": b"", "raw.CR2": 1, "huge.tif": 2, latin_1: 3})
    os.truncate(tmp_path / "huge.tif", formats.MAX_FILE_BYTES + 1)
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "self.png").symlink_to("self.png")
    os.mkfifo(tmp_path / "pipe.png")
    os.mkfifo(tmp_path / "pipe")
    found = scan(tmp_path)
    assert found.paths == ["good.png"]
    assert dict(found.skipped) == {
        "caf\\xe9.png": "the name is not valid UTF-8; rename it",
        "empty.jpg": "the file is empty",
        "gone.png": "the link is broken",
        "huge.tif": "the file is larger than the limit of 512 MiB",
        "pipe.png": "it is not a regular file",
        "raw.CR2": ".cr2 is not supported; convert it to JPEG or PNG",
        "self.png": "the link is broken",
    }


def test_heic_without_the_extra_gives_one_message(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(formats, "readable_formats", lambda: ("JPEG", "PNG"))
    found = scan(write(tmp_path, {"a.HEIC": b"1", "b.heic": b"2", "c.png": 0}))
    assert len(found.skipped) == 2
    assert caplog.messages == ["Skipped 2 HEIC file(s). To read them: pip install pillow-heif"]


def test_links_are_followed_once(tmp_path):
    write(tmp_path, {"target/real/a.png": 0, "outside/b.png": 1, "sibling/c.png": 2})
    target = tmp_path / "target"
    links = {"alias": "real", "real/loop": "..", "up": "..", "x": "../outside", "y": "../outside"}
    for name, destination in (links | {"copy.png": "real/a.png"}).items():
        (target / name).symlink_to(destination)
    found = scan(target)
    assert found.paths == ["copy.png", "real/a.png", "x/b.png"]
    assert len(found) == 2


def test_runs_and_the_cache_are_not_scanned(tmp_path):
    write(tmp_path, {"a.png": 0, "out/run.json": b"{}", "out/x/plot.png": 1, "cache/b.png": 2})
    assert scan(tmp_path, tmp_path / "cache").paths == ["a.png"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("text/a.txt", "is a file"),
        ("text", "holds no images"),
        ("bad", "1 found, all skipped. The first is a.jpg: the file is empty"),
    ],
)
def test_a_folder_without_images_is_refused(tmp_path, name, message):
    write(tmp_path, {"text/a.txt": b"a", "bad/a.jpg": b""})
    with pytest.raises(InputError, match=message):
        scan(tmp_path / name)


def test_copies_share_a_row_and_names_do_not_set_the_order(tmp_path):
    first = scan(write(tmp_path / "1", {"a.png": 0, "b.png": 1, "c.png": 0}))
    second = scan(write(tmp_path / "2", {"a.png": 1, "z/z.png": 0}))
    assert first.digests == second.digests
    assert first.rows[0] == first.rows[2] != first.rows[1]
    assert first.digests[first.rows[1]] == hashlib.sha256(encoded(picture(1))).hexdigest()


def test_hashes_are_remembered_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_SETTLING_NANOSECONDS", 0)
    contents = [encoded(picture(seed, (100, 100)), "BMP") for seed in range(2)]
    target = write(tmp_path / "target", {"a.bmp": contents[0]})
    before = scan(target, tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(hashing, "hashlib", None)
        assert scan(target, tmp_path / "cache").digests == before.digests
    os.utime(write(target, {"a.bmp": contents[1]}) / "a.bmp", (1, 1))
    assert scan(target, tmp_path / "cache").digests == [hashlib.sha256(contents[1]).hexdigest()]
    assert [file.name for file in target.iterdir()] == ["a.bmp"]


def test_a_file_written_just_now_is_not_remembered(tmp_path, monkeypatch):
    target = write(tmp_path / "target", {"a.png": 0})
    written_at = (target / "a.png").stat().st_mtime_ns
    monkeypatch.setattr(hashing, "time", SimpleNamespace(time_ns=lambda: written_at + 10**9))
    scan(target, tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abcdef"), max_size=12), st.sets(st.integers(0, 5)))
def test_dropping_images_keeps_paths_and_digests_paired(digests, dropped):
    digest_by_path = {f"{number}.png": digest for number, digest in enumerate(digests)}
    images = ImageSet.from_digests(None, digest_by_path, [Skipped("x", "earlier")])
    reasons = {index: f"bad {images.digests[index]}" for index in dropped if index < len(images)}
    rest = images.without(reasons)
    assert len(rest) == len(images) - len(reasons)
    assert sorted(rest.paths + [path for path, _ in rest.skipped]) == [*images.paths, "x"]
    assert [rest.digests[row] for row in rest.rows] == [digest_by_path[p] for p in rest.paths]
    assert all(why == f"bad {digest_by_path[path]}" for path, why in rest.skipped[:-1])
    assert rest.rows.dtype == np.int64
