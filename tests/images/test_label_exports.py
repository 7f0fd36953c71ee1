"""Labels as tools export them, as Python holds them, and as folders give them."""

import json
from pathlib import Path

import pandas as pd
import pytest

from bbda import InputError
from bbda.files.label_files import labels_by_digest
from bbda.images import ImageSet
from bbda.images.folders import folder_labels
from bbda.images.labels import read_labels, read_truth

CLASSES = ["cat", "dog"]
PATHS = ["x/a.jpg", "x/b.jpg", "x/c.jpg"]
A, B, C, GONE = (letter * 64 for letter in "abcd")
IMAGES = ImageSet.from_digests(Path("/data"), dict(zip(PATHS, (A, B, C), strict=True)))
LABELS = {"x/a.jpg": "dog", "x/b.jpg": "cat"}


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="labels.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return saved


def truth(labels, classes=CLASSES, **options):
    found = read_truth(labels, PATHS, classes, IMAGES.root, digests=[A, B, C], **options)
    return found.class_indices.tolist()


def task(name, *choices, **fields):
    result = [{"type": "choices", "value": {"choices": list(choices)}}]
    return {
        "id": 1,
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name}"},
        "annotations": [{"result": result, **fields}],
        "predictions": [{"result": [{"type": "choices", "value": {"choices": ["cat"]}}]}],
    }


EXPORTS = {
    "na.csv": "path,label\nx/a.jpg,dog\nx/b.jpg,cat\nx/c.jpg,NA\n",
    "truth.csv": "path,label,true_label\nx/a.jpg,cat,dog\nx/b.jpg,dog,cat\n",
    "both.csv": "id,file_name,label,label_name\n1,a.jpg,0,dog\n2,b.jpg,1,cat\n",
    "pandas.csv": ",label\nx/a.jpg,dog\nx/b.jpg,cat\n",
    "_classes.csv": "filename, cat, dog, Unlabeled\na.jpg, 0, 1, 0\nb.jpg, 1, 0, 0\nc.jpg, 0, 0, 1",
    "savetxt.csv": "path,cat,dog\nx/a.jpg,0.000e+00,1.000e+00\nx/b.jpg,1.000e+00,0.000e+00\n",
    "metadata.jsonl": '{"file_name": "x/a.jpg", "label": "dog"}\n{"file_name": "x/b.jpg", '
    '"label": "cat"}\n{"file_name": "x/c.jpg", "label": null}\n',
    "studio.csv": "annotation_id,annotator,created_at,id,image,lead_time,pet\n"
    "1,1,2024-01-01,1,/data/upload/1/0a1b2c3d-a.jpg,1.5,dog\n"
    "2,1,2024-01-01,2,/data/upload/1/0a1b2c3d-b.jpg,2.5,cat\n",
    "studio.json": [
        task("a.jpg", "dog"),
        task("b.jpg", "cat"),
        task("c.jpg", "cat", was_cancelled=True),
    ],
    "studio-min.json": [{"id": 1, "image": path, "choice": name} for path, name in LABELS.items()],
    "fiftyone.json": {"classes": ["dog", "cat"], "labels": {"a": 0, "b": 1, "c": None}},
    "confident.json": {"classes": None, "labels": {"a": {"label": "dog"}, "b": ["cat"]}},
    "samples.json": {
        "samples": [
            {"filepath": f"/home/kim/pets/{path[2:]}", "tags": [], "ground_truth": {"label": name}}
            for path, name in LABELS.items()
        ]
    },
    "coco.json": {
        "images": [{"id": 5, "file_name": "a.jpg"}, {"id": 6, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [{"image_id": 5, "category_id": 1}, {"image_id": 6, "category_id": 2}],
    },
    "plain.json": LABELS,
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_give_their_labels(saved, name):
    file = saved(EXPORTS[name], name)
    assert truth(file) == [1, 0, -1]
    assert read_labels(file, IMAGES) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        {Path("/data/x/a.jpg"): "dog", "x/b.jpg": "cat", "x/c.jpg": None},
        {"path": PATHS, "label": ["dog", "cat", float("nan")]},
        list(LABELS.items()),
        pd.Series(LABELS),
        pd.DataFrame({"image": PATHS, "label": pd.array(["dog", "cat", pd.NA], dtype="string")}),
        pd.DataFrame({"label": ["dog", "cat"]}, index=list(LABELS)),
    ],
)
def test_labels_from_python(labels):
    assert truth(labels) == [1, 0, -1]


def test_images_in_memory_are_labelled_by_position():
    for labels in ({0: "dog", 1: "cat"}, ["dog", "cat"], pd.Series(["dog", "cat"])):
        assert read_truth(labels, ["0", "1"], CLASSES).class_indices.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (7, "a dict or a data frame, not int"),
        (
            {"path": PATHS, "cat": [1, 0, "?"], "dog": [0, 1, 0]},
            "row 3: 'cat' holds '.', not 0 or 1",
        ),
        ({}, "holds no label"),
        (["dog", "cat", "cat"], "is for one of the images"),
        ({"x/a.jpg": ["cat", "dog"]}, "row 1: x/a.jpg has several labels"),
        ([{"path": "x/a.jpg", "cat": 1, "dog": 1}], "several labels"),
        (pd.DataFrame({"path": PATHS, "prediction": "cat"}), "Call the one with the classes"),
    ],
)
def test_unclear_labels_are_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        truth(labels)


def test_a_class_called_na_is_a_class():
    assert truth({"x/a.jpg": "NA", "x/b.jpg": "N/A"}, ["EU", "NA"]) == [1, -1, -1]


def test_none_is_a_label_before_the_classes_are_known(saved):
    file = saved("path,label\nx/a.jpg,None\nx/b.jpg,Mild\nx/c.jpg,NA\n")
    assert read_labels(file, IMAGES) == {"x/a.jpg": "None", "x/b.jpg": "Mild"}


def test_class_numbers_go_by_the_class_list(saved):
    numbers = saved("path,label\nx/a.jpg,1.0\nx/b.jpg,2\nx/c.jpg,NaN\n")
    from_one = [str(saved("2 cat\n1 dog\n", "classes.txt"))]
    assert truth(numbers, class_list=from_one) == [1, 0, -1]
    assert read_labels(numbers, IMAGES, from_one) == LABELS
    assert truth(saved("x/a.jpg 0\nx/b.jpg 1\n", "list.txt"), class_list=["dog,cat"]) == [1, 0, -1]
    with pytest.raises(InputError, match="line 3: --classes has no class 2"):
        truth(numbers, class_list=["dog,cat"])
    with pytest.raises(InputError, match="name the numbers with --classes"):
        truth(numbers)


def test_a_folder_never_overrules_a_label():
    def labelled(labels, **options):
        return read_truth(labels, list(labels), CLASSES, **options).class_indices.tolist()

    assert labelled({"cat/1.jpg": "(none of these)"}) == [2]
    assert labelled({"cat/1.jpg": "unknown", "cat/2.jpg": 0, "dog/1.jpg": 1}) == [2, 0, 1]
    assert labelled({"cat/1.jpg": 1}, class_list=["cat,dog"]) == [1]


def test_labels_with_a_hash_follow_the_content(saved, caplog):
    rows = [
        ("old.jpg", "cat", A),
        ("x/c.jpg", "cat", C),
        ("x/c.jpg", "dog", GONE),
        ("old.jpg", "dog", A),
        ("x/c.jpg", "", C),
        ("x/b.jpg", "cat", ""),
    ]
    file = saved("\n".join(map(",".join, [("path", "label", "sha256"), *rows])))
    assert truth(file) == [1, 0, -1] and not caplog.text
    assert read_labels(file, IMAGES) == LABELS
    assert labels_by_digest(file) == {A: "dog", GONE: "dog"}
    assert labels_by_digest(saved("path,label,sha256\n")) == {}


@pytest.mark.parametrize(
    "layout",
    [
        "train/cat train/dog valid/cat valid/dog test/cat",
        "set/Training/cat set/Training/dog set/Testing/dog",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/cat seg_pred/seg_pred",
        "train/cat/images train/dog/images val/images test/images",
        "train/cat train/dog extra/cat no_label",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_classes_are_found_among_splits(layout):
    paths = [f"{folder}/1.jpg" for folder in layout.split()]
    expected = {path: name for path in paths for name in CLASSES if f"{name}/" in path}
    assert folder_labels(paths) == folder_labels(paths, CLASSES) == expected


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["invalid", "valid"], ["flu_test", "covid_test"]]
)
@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_a_class_may_be_named_like_a_split(classes, splits):
    expected = {f"{split}{name}/1.jpg": name for split in splits for name in classes}
    assert folder_labels(list(expected)) == folder_labels(list(expected), classes) == expected


def test_splits_alone_are_no_classes():
    assert folder_labels(["train/1.jpg", "test/1.jpg"]) == {}


def test_a_folder_of_no_class_is_not_scored_as_wrong_in_a_closed_set(caplog):
    paths = ["train/cat/1.jpg", "train/dog/1.jpg", "train/misc/1.jpg", "val/images/1.jpg"]
    assert read_truth(None, paths, CLASSES).class_indices.tolist() == [0, 1, 2, -1]
    closed = read_truth(None, paths, CLASSES, is_closed_set=True)
    assert closed.class_indices.tolist() == [0, 1, -1, -1]
    assert "2 image(s) count as unlabelled" in caplog.text and "'train/misc'" in caplog.text
