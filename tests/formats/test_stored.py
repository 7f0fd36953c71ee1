"""Files that version 1 of each format wrote. They never change: a new version adds its own.

`version-1/run` is a universal run on `rows.npz`. `version-1/model.safetensors.gz` is a closed-set
model on the small CNN, whose weights were rounded so that they compress.
"""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.workflows.scenes import assert_refused, contents, read_rows

STORED = Path(__file__).with_name("version-1")
FORMATS_PAGE = Path(__file__).parents[2] / "docs/formats.md"


@pytest.fixture(autouse=True)
def stored(workspace):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def assert_same_predictions(file, expected_file, tolerance):
    found, expected = read_rows(file), read_rows(expected_file)
    assert list(found[0]) == ["path", "label", "confidence", "unknown_score", "source_label"]
    for row, old in zip(found, expected, strict=True):
        assert (row["path"], row["label"]) == (old["path"], old["label"])
        for score in ("confidence", "unknown_score"):
            assert float(row[score]) == pytest.approx(float(old[score]), abs=tolerance)


def change_description(file, **changes):
    with safe_open(file, "numpy") as model:
        description = json.loads(model.metadata()["bbda"]) | changes
    weights = {name: np.array(value) for name, value in load_file(file).items()}
    save_file(weights, file, {"bbda": json.dumps(description)})


def test_the_stored_run_is_predicted_with_scored_and_reported(cli):
    cli("predict", "run", "rows.npz", "--out", "now.csv")
    assert_same_predictions("now.csv", "run/predictions.csv", 1e-4)
    scores = cli("eval", "run", "--json").json
    assert (scores["accuracy"], scores["h_score"]) == (1, 1)
    assert cli("report", "run").exit_code == 0
    assert "café" in Path("run/report.html").read_text(encoding="utf-8")


def test_the_stored_model_labels_images_as_it_did(cli):
    Path("model.safetensors").write_bytes(
        gzip.decompress(Path("model.safetensors.gz").read_bytes())
    )
    cli("predict", "model.safetensors", "images", "--out", "now.csv")
    assert_same_predictions("now.csv", "images.csv", 0.03)  # some processors embed in bfloat16


def test_a_newer_run_is_refused_and_left_alone(cli, adapt):
    Path("run/run.json").write_text('{"format_version": 2}')
    before = contents("run")
    outcomes = [cli(command, "run") for command in ("eval", "report", "review", "export")]
    outcomes += [cli("predict", "run", "rows.npz"), adapt("iterlnl", "--force")]
    for outcome in outcomes:
        assert_refused(outcome, "format version 2", "Upgrade bbda")
    assert contents("run") == before


def test_a_newer_model_is_refused(cli):
    change_description("run/model.safetensors", format_version=2)
    for model in ("run", "run/model.safetensors"):
        assert_refused(cli("predict", model, "rows.npz"), "format version 2", "Upgrade bbda")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format_version": 1, "finished": true}', None])
@pytest.mark.parametrize("name", ["run.json", "details.safetensors", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(cli, name, content):
    Path("run", name).unlink()
    if content is not None:
        Path("run", name).write_bytes(content)
    assert_refused(cli("eval", "run") if "model" not in name else cli("export", "run"), name)


def test_a_description_that_does_not_fit_the_weights_is_refused(cli):
    change_description("run/model.safetensors", head={"feature_size": 3, "class_count": 2})
    assert_refused(cli("predict", "run", "rows.npz"), "damaged")


def test_the_manual_names_every_file_and_key(adapt):
    record = adapt("universal", "--out", "new").json
    with safe_open("new/model.safetensors", "numpy") as model:
        description = json.loads(model.metadata()["bbda"])
    names = {*record, *record["counts"], *record["checks"], *description} - {"run"}
    names |= {file.name for file in Path("new").iterdir()}
    page = FORMATS_PAGE.read_text(encoding="utf-8")
    assert {name for name in names if f"`{name}`" not in page} == set()
