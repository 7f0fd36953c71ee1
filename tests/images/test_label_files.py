import unicodedata
from pathlib import Path

import pytest

from bbda import InputError
from bbda.images.folders import folder_labels
from bbda.images.labels import read_labels, read_truth

CLASSES = ["mug", "back_pack", "café, large"]
PATHS = ["a/1 b.jpg", "a/é.jpg", "=c.jpg"]
CLEAN = 'path,label\na/1 b.jpg,back_pack\na/é.jpg,"café, large"\n=c.jpg,mug\n'


@pytest.fixture
def join(tmp_path):
    def joined(text, paths=PATHS, classes=CLASSES):
        file = tmp_path / "labels.csv"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_truth(file, paths, classes, Path("/data")).class_indices.tolist()

    return joined


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "path;label;size\na/1 b.jpg;back_pack;1,5\na/é.jpg;café, large;2,5\n=c.jpg;mug;3\n",
        CLEAN.replace("\n", "\n\n,\n"),
        "My labels\n\n" + CLEAN,
        CLEAN.replace("path,label", "Path, LABEL"),
        CLEAN.replace("/", "\\"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("label", "species"),
        CLEAN.replace("path,label", "Bild,Klasse"),
        *(CLEAN.replace("path", title) for title in ("filepath", "image_path", "ImageID", "id")),
        CLEAN.replace(".jpg", ""),
        CLEAN.replace("a/", ""),
        CLEAN.replace("a/", "D:/Kim/pics/a/").replace("=c", "D:/Kim/pics/=c"),
        CLEAN.replace("a/", "/data/a/").replace("=c", "./=c"),
        CLEAN.replace("back_pack", "Back Pack"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN + "=c.jpg,mug\ngone.jpg,mug\n",
        "class\tfilename\nmug\t=c.jpg\ncafé, large\ta/é.jpg\nback_pack\ta/1 b.jpg\n",
    ],
)
def test_files_as_people_save_them_give_the_clean_result(join, text):
    assert join(text) == [1, 2, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "=c.jpg,back_pack\n", "line 5: =c.jpg is labelled .* but 'mug' on line 4"),
        (CLEAN.replace('"', ""), "line 3: 3 cells under a header of 2"),
        (CLEAN + ",mug\n", "line 5: a label with no path"),
        ("path,thing,colour\n=c.jpg,mug,red\n", "Call the one with the classes `label`"),
        (CLEAN.removeprefix("path,label\n"), "line 1: cannot read .* header `path,label`"),
        ("path,label\n=c.jpg,\n", "holds no label"),
        ("", "holds no label"),
        ("path,label\nb/é.jpg,mug\n", "line 2: 'b/é.jpg'.* relative to /data"),
        ("a/1 b.jpg 1\n=c.jpg 0\n", "line 1: '1' is not one of the classes"),
    ],
)
def test_ambiguous_files_name_the_cause(join, text, cause):
    with pytest.raises(InputError, match=f"labels.csv.*{cause}"):
        join(text)


def test_list_files_are_labels(join, tmp_path):
    text = "some path/a b.jpg 3\nc.jpg\t10\n"
    assert join(text, ["c.jpg", "some path/a b.jpg"], ["10", "3"]) == [0, 1]
    assert read_labels(tmp_path / "labels.csv") == {"some path/a b.jpg": "3", "c.jpg": "10"}


def test_a_lists_numbers_are_named_by_its_folders_not_by_position(join):
    paths = ["images/back_pack/1.jpg", "images/mug/1.jpg", "images/pen/1.jpg"]
    text = "".join(f"{path} {number}\n" for number, path in enumerate(paths))
    assert join(text, paths) == [1, 0, 3]
    assert join("1/a.jpg 0\n10/a.jpg 1\n", ["1/a.jpg", "10/a.jpg"], ["1", "2", "10"]) == [0, 2]


def test_numeric_classes_are_joined_by_name_after_a_spreadsheet(join):
    text = "path,label\na,2\nb,10.0\nc,7\n"
    assert join(text, ["a", "b", "c"], ["1", "10", "2", "007"]) == [2, 1, 3]


def test_other_labels_are_unknown_but_never_silently(join, caplog):
    assert join(CLEAN.replace("back_pack", "backpak").replace("mug", "")) == [3, 2, -1]
    assert "'backpak' is counted as unknown. Did you mean 'back_pack'?" in caplog.text


def test_many_near_misses_give_few_warnings(join, caplog):
    paths = [f"{number}.jpg" for number in range(200)]
    rows = [f"{path},class{number}" for number, path in enumerate(paths)]
    join("\n".join(["path,label", *rows]), paths, [f"class{number}" for number in range(100)])
    assert [record.levelname for record in caplog.records].count("WARNING") == 4


def test_rows_without_an_image_are_reported(join, caplog):
    join(CLEAN + "gone.jpg,mug\n")
    assert "Left out 1 row(s)" in caplog.text and "line 5: 'gone.jpg'" in caplog.text


def test_classes_with_similar_names_are_kept_apart(join):
    classes = ["Crane", "crane", "crane (2)"]
    assert join("path,label\na,crane (2)\nb,crane\nc,Crane", list("abc"), classes) == [2, 1, 0]
    with pytest.raises(InputError, match="'CRANE' could be 'Crane' or 'crane'"):
        join("path,label\na,CRANE", ["a"], classes)


def test_a_class_called_unknown_is_kept_apart_from_rejections(join):
    classes, paths = ["mug", "unknown"], ["a", "b"]
    assert join("path,label\na,unknown\nb,(none of these)", paths, classes) == [1, 2]
    assert join("path,label\na,unknown (class)\nb,unknown", paths, classes) == [1, 2]


@pytest.mark.parametrize(
    ("paths", "classes", "labels"),
    [
        (["mug/1.jpg", "pen/old/2.jpg", "3.jpg"], (), ["mug", "pen"]),
        (["images/mug/1.jpg", "images/pen/2.jpg"], (), ["mug", "pen"]),
        (["may/Mug/1.jpg", "june/pen/2.jpg"], ["mug"], ["Mug", "pen"]),
        (["mug/a/1.jpg", "mug/b/2.jpg"], ["mug"], ["mug", "mug"]),
        (["1.jpg"], ["mug"], []),
    ],
)
def test_class_folders_are_found_at_their_level(paths, classes, labels):
    assert list(folder_labels(paths, classes).values()) == labels
