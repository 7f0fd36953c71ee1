"""Saved answers, scales, class lists and class maps, as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbda import InputError
from bbda.files.class_files import read_class_list
from bbda.images import ImageSet
from tests.sources.fakes import ask, open_source

IMAGES = ImageSet.from_digests(Path("/data/photos"), {"x/a.jpg": "1", "x/b é.jpg": "2"})
CLEAN = [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]
WIDE = "path,bird,cat,dog\nx/a.jpg,0.7,0.2,0.1\nx/b é.jpg,0.1,0.3,0.6\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="answers.csv", images=IMAGES, **options):
        (tmp_path / name).write_bytes(text.encode())
        return ask(tmp_path / name, images, **options)

    return read


def wide(rows, classes=("bird", "cat", "dog")):
    lines = [["path", *classes], *([p, *row] for p, row in zip(IMAGES.paths, rows, strict=True))]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def triples():
    for name, column in zip(("dog", "bird", "cat"), (2, 0, 1), strict=True):
        yield from ((path, name, CLEAN[row][column]) for row, path in enumerate(IMAGES.paths))


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "\ufeff" + WIDE.replace("\n", "\r\n"),
        WIDE.replace(",", ";").replace("0.", "0,"),
        WIDE.replace(",", "\t"),
        "Answers of March\n\n" + WIDE.replace("\n", "\n,,,\n\n"),
        WIDE.replace("path", "Path").replace("/", "\\"),
        WIDE.replace("é", "e\u0301").replace("x/", "./x/"),
        WIDE.replace("x/", "/data/photos/x/"),
        WIDE.replace("x/", "photos/x/"),
        WIDE + "x/a.jpg,0.7,0.2,0.1\n",
        WIDE.replace("x/b", "path,bird,cat,dog\nx/b"),
        wide([["70%", "20%", "10%"], ["10%", "30%", "60%"]]),
        wide([row[::-1] for row in CLEAN], ["dog", "cat", "bird"]),
        ",path,label,bird,cat,dog\n0,x/a.jpg,bird,0.7,0.2,0.1\n1,x/b é.jpg,dog,0.1,0.3,0.6\n",
        "Path,Label,Score\n" + "".join(f"{p},{n},{v}\n" for p, n, v in triples()),
    ],
)
def test_csv_forms_give_the_clean_result(read, text):
    answers = read(text)
    assert answers.classes == ("bird", "cat", "dog")
    np.testing.assert_allclose(answers.probabilities(), CLEAN, atol=1e-6)


@pytest.mark.parametrize(
    "shape",
    [
        lambda scores: {"scores": scores},
        lambda scores: scores,
        lambda scores: {"labels": list(scores), "scores": list(scores.values())},
        lambda scores: {"predictions": [{"label": k, "score": v} for k, v in scores.items()]},
        lambda scores: {"logits": np.log(list(scores.values())).tolist()},
    ],
)
def test_json_lines(read, shape):
    named = (dict(zip(("bird", "cat", "dog"), row, strict=True)) for row in CLEAN)
    lines = [json.dumps({"path": p} | shape(s)) for p, s in zip(IMAGES.paths, named, strict=True)]
    answers = read("\n\n".join(lines), "answers.jsonl", classes="bird,cat,dog")
    np.testing.assert_allclose(answers.probabilities(), CLEAN, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        ("x/a.jpg,photo\nx/b é.jpg,drawing\n", "has no header"),
        ("path,a,b\n", "holds no answers"),
        (WIDE.replace("0.3", "high"), "line 3: the score 'high' is not a number"),
        (WIDE.replace("0.3", "inf"), "line 3: x/b é.jpg has an infinite score"),
        (WIDE.replace("0.3", "0,3"), "line 3: 5 cells under a header of 4"),
        (WIDE[:-5], "line 3: 3 cells"),
        (WIDE + "x/a.jpg,0.1,0.2,0.7\n", "line 4: x/a.jpg has two different answers"),
        ("path,label\nx/a.jpg,cat\nx/a.jpg,dog\n", "line 2: x/a.jpg has two different answers"),
        (WIDE.replace("x/", "y/"), "the file has 'y/a.jpg', the folder 'x/a.jpg'"),
    ],
)
def test_bad_file_is_explained(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_images_without_answers_and_answers_without_images(read, caplog):
    answers = read(WIDE.replace("x/a.jpg", "x/gone.jpg"))
    assert answers.answered.tolist() == [False, True]
    np.testing.assert_allclose(answers.probabilities()[0], 1 / 3)
    facts = answers.description
    assert (facts["unanswered"], facts["answers_without_image"]) == (1, 1)
    assert "1 images have no answer" in caplog.text and "there is no image" in caplog.text


def test_only_wanted_rows_are_used(tmp_path):
    (tmp_path / "a.csv").write_text(WIDE)
    source = open_source(tmp_path / "a.csv")
    assert source.known(IMAGES).all()
    assert source.ask(IMAGES, np.array([False, True])).answered.tolist() == [False, True]


@pytest.mark.parametrize(
    ("scale", "rows"),
    [
        ("probability", np.array(CLEAN) * 0.99),
        ("percent", np.array(CLEAN) * 100),
        ("logit", np.log(CLEAN) + np.array([[1], [4]])),
        ("logit", np.log(CLEAN) + 9),
        ("log-probability", np.log(CLEAN)),
        ("independent", np.array(CLEAN) * [[1.4], [0.3]]),
        ("independent-percent", np.array(CLEAN) * [[140], [1]]),  # row 2 alone: probabilities
    ],
)
def test_scale_is_settled_once_for_the_source(read, scale, rows):
    answers = read(wide(rows))
    assert answers.description["scale"] == scale
    np.testing.assert_allclose(answers.probabilities(), CLEAN, atol=1e-5)


def test_scores_that_contradict_the_given_scale(read):
    with pytest.raises(InputError, match=r"a.jpg run from 10 to 70.*--scale"):
        read(wide(np.array(CLEAN) * 100), scale="probability")


def test_missing_class_is_unseen_and_not_zero(read):
    answers = read(wide([[0.7, "", "NaN", ""], [0.6, 0.4, "", ""]], "abcd"))
    assert answers.seen.tolist() == [[True, False, False, False], [True, True, False, False]]
    np.testing.assert_allclose(answers.probabilities()[0], [0.7, 0.1, 0.1, 0.1], atol=1e-6)
    assert (answers.probabilities() > 0).all() and not answers.label_only


@pytest.mark.parametrize("row", [["NaN"] * 3, [0, 0, 0], [""] * 3])
def test_row_without_scores_is_no_answer(read, row):
    assert read(wide([row, CLEAN[1]])).answered.tolist() == [False, True]


@pytest.mark.parametrize("form", ["{}", "{:.1f}", "{:.18e}"])
def test_labels_only(read, form):
    text = f"path,label\nx/a.jpg,{form}\nx/b é.jpg,{form}\n".format(10, 2)
    answers = read(text, classes="1,10,2")
    assert answers.label_only and answers.classes == ("1", "2", "10")
    assert answers.probabilities().argmax(axis=1).tolist() == [2, 1]


def test_none_is_a_class(read):
    assert read("path,label\nx/a.jpg,None\nx/b é.jpg,Mild\n").classes == ("Mild", "None")


def test_equal_names_commas_and_unknown_stay_apart(read):
    answers = read(wide([[0.1, 0.2, 0.3, 0.4]] * 2, ["crane", '"a, b"', "unknown", "crane"]))
    assert answers.classes == ("a, b", "crane", "crane (2)", "unknown")
    np.testing.assert_allclose(answers.probabilities()[0], [0.2, 0.1, 0.4, 0.3], atol=1e-6)


def test_class_list_restricts_by_name_in_any_spelling(read):
    text = wide(CLEAN, ["back_pack", "cat", "dog"])
    answers = read(text, classes="Dog,Back Pack")
    assert answers.classes == ("Back Pack", "Dog")
    np.testing.assert_allclose(answers.probabilities()[0], [7 / 8, 1 / 8], atol=1e-6)
    with pytest.raises(InputError, match="Did you mean 'back_pack'"):
        read(text, classes="dog,back_pak")
    with pytest.raises(InputError, match="labels are 'back_pack', 'cat', 'dog'"):
        read(text, classes="fish,fowl")


@pytest.mark.parametrize(
    ("classes", "options", "first_row"),
    [
        (["bird", "cat", "dog"], {}, [0.7, 0.3]),
        (["bird", "cat", "dog"], {"scale": "independent"}, [7 / 9, 2 / 9]),
        (["0", "1", "2"], {"classes": "bird,cat,dog"}, [0.7, 0.3]),
    ],
)
def test_class_map_merges(read, tmp_path, classes, options, first_row):
    (tmp_path / "map.csv").write_text("Label;Class\r\nCat;pet\r\ndog;pet\r\nbird;fowl\r\n")
    answers = read(wide(CLEAN, classes), class_map=tmp_path / "map.csv", **options)
    assert answers.classes == ("fowl", "pet")
    np.testing.assert_allclose(answers.probabilities()[0], first_row, atol=1e-6)


def test_spellings_of_one_label(read, caplog):
    text = "path,label\nx/a.jpg,Cat\nx/b é.jpg,cat\n"
    assert read(text).classes == ("Cat", "cat") and "differ only in spelling" in caplog.text
    assert read(text, classes="cat,dog").seen[:, 0].all()
    full = read(wide(CLEAN, ["Cardigan", "cardigan", "mug"]), classes="cardigan,mug")
    np.testing.assert_allclose(full.probabilities()[0], [2 / 3, 1 / 3], atol=1e-6)


def test_answer_with_none_of_the_classes_is_no_answer(read):
    answers = read("path,label,score\nx/a.jpg,cat,0.9\nx/b é.jpg,mug,0.9\n", classes="cat,dog")
    assert answers.answered.tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffzebra\r\n\r\ntench, Tinca\r\n"),
        ("a.txt", "1 tench, Tinca\n0 zebra\n"),
        ("a.txt", 'zebra,"tench, Tinca"'),
        ("a.csv", 'Class\nzebra\n"tench, Tinca"\n'),
        ("a.csv", "id;name\n1;tench, Tinca\n0;zebra\n"),
        ("a.json", '["zebra", "tench, Tinca"]'),
        ("a.json", '{"id2label": {"1": "tench, Tinca", "0": "zebra"}}'),
    ],
)
def test_class_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_list([str(tmp_path / name)]) == ["zebra", "tench, Tinca"]


def test_too_many_classes(read):
    with pytest.raises(InputError, match="more than 30,000 classes"):
        read("path,label\n" + "".join(f"{n}.jpg,{n}\n" for n in range(30_001)))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(3, 12), st.integers(1, 12), st.sampled_from([1, 100, 0]))
def test_top_k_keeps_the_ranking_on_every_scale(tmp_path_factory, seed, count, top_k, factor):
    full = np.random.default_rng(seed).dirichlet(np.ones(count), 2)
    best = np.argsort(-full, axis=1)[:, :top_k]
    scores = full * factor if factor else np.log(full) + 5
    file = tmp_path_factory.getbasetemp() / "ranking.csv"
    rows = (f"{p},c{c},{scores[r, c]}\n" for r, p in enumerate(IMAGES.paths) for c in best[r])
    file.write_text("path,label,score\n" + "".join(rows), encoding="utf-8")
    scale = {1: "probability", 100: "percent", 0: "logit"}[factor]
    result = ask(file, IMAGES, classes=[f"c{c}" for c in range(count)], scale=scale).probabilities()
    np.testing.assert_allclose(result.sum(axis=1), 1, atol=1e-5)
    assert (np.argsort(-result, axis=1)[:, :top_k] == best).all() and (result > 0).all()
    if factor:
        kept, true = (np.take_along_axis(each, best, axis=1) for each in (result, full))
        np.testing.assert_allclose(kept, true, atol=2e-3)
