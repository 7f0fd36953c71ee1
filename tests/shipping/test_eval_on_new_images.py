"""`bbda eval --data`, which needs a run with a real model."""

import shutil

import pytest
from PIL import Image, ImageOps

import bbda
from tests.evaluation.made_runs import write_labels
from tests.shipping.colours import guess_colour


@pytest.fixture
def data(run, tmp_path):
    """Two new images of each colour, under names that the run has too."""
    for path in run.paths:
        if path.endswith(("/0.png", "/1.png")):
            (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
            ImageOps.mirror(Image.open(run.target_dir / path)).save(tmp_path / "data" / path)
    return tmp_path / "data"


def test_the_runs_answers_are_found_by_content_not_by_name(cli, run, data):
    result = cli("eval", run.folder, "--data", data, "--json").json
    assert result["images"] == 14 and result["accuracy"] > 0.8
    assert result["source"]["accuracy"] is result["verdict"] is None
    assert "no answers of the source" in cli("eval", run.folder, "--data", data).stdout

    shutil.copy(run.target_dir / "red/5.png", data / "red/renamed.png")
    source = bbda.evaluate(run, data).source
    assert (source.images, source.per_class_accuracy) == (1, {"red": 1})


def test_a_source_is_asked_about_the_labelled_images_only(run, data, tmp_path):
    asked = []

    def source(image):
        asked.append(image)
        return guess_colour(image)

    labels = write_labels(tmp_path / "labels.csv", ["red/0.png", "grey/0.png"])
    evaluation = bbda.evaluate(run, data, labels, source_api=source)
    assert len(asked) == 2 and evaluation.source.h_score == 1
    with pytest.raises(bbda.InputError, match="classes that the run lacks: 'cat'"):
        bbda.evaluate(run, data, labels, source_api=lambda image: {"red": 0.2, "cat": 0.8})


def test_only_a_source_on_the_command_line_is_used(cli, run, data, monkeypatch):
    source = "python:tests.shipping.colours:guess_colour"
    monkeypatch.setenv("BBDA_SOURCE_API", source)
    arguments = ("eval", run.folder, "--data", data, "--json")
    assert cli(*arguments).json["source"]["images"] is None
    assert cli(*arguments, "--source-api", source).json["source"]["images"] == 14
