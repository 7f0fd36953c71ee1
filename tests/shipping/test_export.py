import csv
import json
import shutil
import socket

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import bbda
from bbda.shipping import onnx_export
from tests.evaluation.made_runs import features_of


def test_the_onnx_file_alone_reproduces_the_predictions(cli, run, tmp_path):
    file = tmp_path / "model.onnx"
    assert cli("export", run.folder, "--out", file, "--json").json["largest_difference"] < 1e-3
    assert list(tmp_path.iterdir()) == [file] and b"site-packages" not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    stored = session.get_modelmeta().custom_metadata_map
    classes, threshold, preprocessing = (
        json.loads(stored[key]) for key in ("classes", "unknown_threshold", "preprocessing")
    )
    size = (preprocessing["size"],) * 2
    images = [Image.open(run.target_dir / path).resize(size) for path in run.paths]
    scores, unknown_score = session.run(["scores", "unknown_score"], {"pixels": np.stack(images)})
    labels = np.where(unknown_score > threshold, "unknown", np.array(classes)[scores.argmax(1)])
    assert labels.tolist() == run.predictions.labels

    before = file.read_bytes()
    assert cli("export", run.folder, "--out", file).exit_code == 2
    assert file.read_bytes() == before


def test_a_model_of_embeddings_exports_its_head_and_refuses_to_serve(cli, tmp_path):
    embeddings = features_of(np.arange(40) % 2).astype(np.float32)
    np.save(tmp_path / "embeddings.npy", embeddings)
    rows = (f"{row},{0.9 - 0.8 * (row % 2):.1f},{0.1 + 0.8 * (row % 2):.1f}" for row in range(40))
    (tmp_path / "answers.csv").write_text("\n".join(["path,even,odd", *rows]))
    files = (tmp_path / name for name in ("answers.csv", "embeddings.npy", "run"))
    run = bbda.adapt("iterlnl", *files)
    session = onnxruntime.InferenceSession(bbda.export(run).file)
    assert session.run(None, {"embeddings": embeddings})[0].argmax(1).tolist() == [0, 1] * 20
    outcome = cli("serve", run.folder, "--port", 0)
    assert outcome.exit_code == 2 and "takes no images" in outcome.stderr


def test_a_file_that_fails_the_check_is_not_kept(run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "TOLERANCE", -1)
    with pytest.raises(bbda.BbdaError, match="differ from PyTorch's"):
        bbda.export(run, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_copied_run_predicts_with_no_network_or_cache(run, tmp_path, monkeypatch):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    monkeypatch.setattr(socket, "socket", None)
    predictions = bbda.load(copy).predict(run.target_dir, cache_dir=tmp_path / "empty")
    with (copy / "predictions.csv").open(encoding="utf-8", newline="") as table:
        rows = list(csv.DictReader(table))
    assert [(row["path"], row["label"]) for row in rows] == list(
        zip(predictions.paths, predictions.labels, strict=True)
    )
    confidence = [float(row["confidence"]) for row in rows]
    assert predictions.confidence == pytest.approx(confidence, abs=1e-4)
