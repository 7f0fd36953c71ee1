"""Marking answers as accepted, in `predict`, `serve` and `export`."""

import csv
import io
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient

import bbda
from bbda.evaluation.acceptance import Acceptance, write_acceptance
from bbda.shipping.server import serving
from tests.shipping.clients import call


@pytest.fixture(scope="module")
def checked(run, tmp_path_factory):
    """A copy of the run that accepts the surer half of its images: its folder, and which."""
    folder = shutil.copytree(run.folder, tmp_path_factory.mktemp("checked") / "run")
    ordered = np.sort(run.predictions.confidence)
    widest_gap = 20 + np.diff(ordered[20:-20]).argmax()
    least = float(ordered[widest_gap : widest_gap + 2].mean())
    promise = {"precision": 0.95, "assurance": 0.9, "coverage": 0.5, "labelled": 80}
    write_acceptance(folder, Acceptance(confidence=least, unknown_threshold=0.5, **promise))
    return folder, (run.predictions.confidence >= least).tolist()


def test_predict_marks_answers_only_for_the_decisions_that_were_checked(cli, run, checked):
    folder, expected = checked

    def table(*arguments):
        outcome = cli("predict", *arguments, run.target_dir)
        return list(csv.DictReader(io.StringIO(outcome.stdout))), outcome.stderr

    assert [row["accepted"] == "true" for row in table(folder)[0]] == expected
    result = cli("predict", folder, run.target_dir, "--json").json
    assert [row["accepted"] for row in result["predictions"]] == expected
    assert result["accepted"] == sum(expected)

    plain = ["path", "label", "confidence", "unknown_score", "source_label"]
    assert list(table(run.folder)[0][0]) == plain
    rows, said = table("--unknown-threshold", 0.9, folder)
    assert list(rows[0]) == plain and "checked with --unknown-threshold 0.5" in said


def test_the_server_marks_answers_in_both_protocols(run, checked, url):
    folder, expected = checked
    files = [(run.target_dir / path).read_bytes() for path in run.paths]
    images = triton.InferInput("image", [len(files)], "BYTES")
    images.set_data_from_numpy(np.array(files, dtype=object))
    with serving(folder) as marking:
        assert [call(marking, file)[1][0]["accepted"] for file in files] == expected
        assert InferenceClient(marking, token="unused").image_classification(files[0])[0].label
        client = triton.InferenceServerClient(marking.removeprefix("http://"))
        assert client.infer("any", [images]).as_numpy("accepted").tolist() == expected
    assert set(call(url, files[0])[1][0]) == {"label", "score"}
    with serving(folder, unknown_threshold=0.9) as other:
        assert set(call(other, files[0])[1][0]) == {"label", "score"}


def test_the_onnx_metadata_lets_a_program_mark_answers(run, checked):
    folder, expected = checked
    session = onnxruntime.InferenceSession(bbda.export(folder).file)
    acceptance = json.loads(session.get_modelmeta().custom_metadata_map["acceptance"])
    assert acceptance["precision"] == 0.95
    assert (run.predictions.confidence >= acceptance["confidence"]).tolist() == expected
