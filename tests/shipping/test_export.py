import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import bbda
from bbda.models import default_vits
from bbda.models.encoder import restore_encoder
from bbda.models.heads import Head, HeadShape
from bbda.models.model import Model
from bbda.shipping import onnx_export
from tests.evaluation.made_runs import features_of
from tests.shipping.clients import assert_opencv_agrees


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


def test_the_default_network_runs_in_opencv(run, tmp_path, monkeypatch):
    monkeypatch.setattr(default_vits, "_DEPTH", 1)  # the other blocks have the same operators
    torch.manual_seed(0)
    layout = default_vits.DefaultViT(default_vits.DESIGNS[default_vits.DINOV2]).state_dict()
    weights = {name: 0.1 * torch.randn(each.shape) for name, each in layout.items()}
    encoder = restore_encoder(default_vits.DINOV2, default_vits.IMAGE_SIZE, weights)
    head = Head(HeadShape(feature_size=384, class_count=len(run.classes), projected_size=16))
    head.projection.components.normal_()
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    Model(encoder, head, run.classes, None).save(copy / "model.safetensors")
    pixels = np.stack([encoder.preprocessing.pixels(run.target_dir / p) for p in run.paths[::40]])
    assert_opencv_agrees(bbda.export(copy).file, pixels)
