"""`bbda shrink`, and the runtimes that its export must load in."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file

import bbda
from bbda import progress
from bbda.evaluation.acceptance import read_acceptance
from bbda.settings.shrinking import SMALL_BACKBONE
from bbda.settings.training import TrainingSettings
from bbda.shipping.server import serving
from tests.shipping.clients import assert_opencv_agrees, call
from tests.shipping.colours import COLOURS, guess_colour
from tests.workflows.scenes import assert_refused


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The default small network, with random weights, so that nothing is downloaded."""
    torch.manual_seed(0)
    network = timm.create_model(SMALL_BACKBONE, num_classes=0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.data += 2  # nearly linear, since a deep random network is chaotic
    with torch.no_grad():
        network(torch.randn(64, 3, 1, 1) + 0.2 * torch.randn(64, 3, 64, 64))
    weights = tmp_path_factory.mktemp("weights") / "small.safetensors"
    save_file(network.state_dict(), weights)
    return {"weights": weights, "image_size": 64, "epochs": 2}


@pytest.fixture(scope="module")
def small(run, options, tmp_path_factory):
    return bbda.shrink(run, tmp_path_factory.mktemp("shrunk") / "small", **options)


@pytest.fixture(scope="module")
def exported(small):
    """The ONNX file, some pixels, and the scores that it gives them."""
    file, preprocessing = bbda.export(small).file, bbda.load(small).preprocessing
    pixels = np.stack([preprocessing.pixels(small.target_dir / path) for path in small.paths[::9]])
    return file, pixels, onnxruntime.InferenceSession(file).run(None, {"pixels": pixels})


def test_the_small_model_keeps_the_classes_and_the_unknown(run, small):
    random = np.random.default_rng(1)
    new = random.normal(np.repeat([*COLOURS.values()], 5, 0)[:, None, None], 25, (35, 20, 24, 3))
    new = new.clip(0, 255).astype(np.uint8)
    expected, found = (bbda.predict(each, new).labels for each in (run, small))
    assert small.classes == run.classes and "unknown" in expected and "unknown" in found
    assert np.mean(np.array(expected) == found) >= 0.85


def test_the_agreement_is_that_of_the_images_held_back(run, small):
    is_same = run.predictions.class_indices == small.predictions.class_indices
    assert small.record["shrink"]["held_back"] == small.held_back.sum() == 13
    assert small.record["shrink"]["agreement"] == is_same[small.held_back].mean()


def test_it_is_an_ordinary_run(cli, run, small):
    assert bbda.predict(small, run.target_dir).labels == small.predictions.labels
    scores = cli("eval", small.folder, "--json").json
    assert scores["accuracy"] > 0.8 and scores["source"]["accuracy"] is not None
    with serving(small) as url:
        reply = call(url, (run.target_dir / run.paths[0]).read_bytes())[1]
    assert reply[0]["label"] == small.predictions.labels[0]


def test_the_small_model_gets_a_threshold_of_its_own(cli, run, options, tmp_path):
    large = shutil.copytree(run.folder, tmp_path / "large")
    assert cli("eval", large, "--precision", "60%").exit_code == 0
    quick = ("--weights", options["weights"], "--image-size", 64, "--epochs", 0)
    outcome = cli("shrink", large, "--out", tmp_path / "small", *quick)
    assert "13 images that it did not train on" in outcome.stdout
    before, after = read_acceptance(large), read_acceptance(tmp_path / "small")
    assert (before.labelled, after.labelled, after.precision) == (84, 13, 0.6)


def test_the_export_is_small_and_runs_in_opencv(exported):
    file, pixels, _ = exported
    assert file.stat().st_size < 6e6 and onnx.load(file).ir_version == 8
    assert_opencv_agrees(file, pixels)


def test_given_labels_are_kept_by_the_run_by_predict_and_by_the_export(images, options, tmp_path):
    labels = {"red/0.png": "cyan", "cyan/1.png": "red", "yellow/2.png": "unknown"}
    tiny = {"backbone": "small-cnn", "image_size": 16, "names": False, "epochs": 5}
    large = bbda.adapt("universal", guess_colour, images, tmp_path / "large", labels=labels, **tiny)
    small = bbda.shrink(large, tmp_path / "small", **options | {"epochs": 0})
    model, rows = bbda.load(small), [small.paths.index(path) for path in labels]
    assert [small.predictions.labels[row] for row in rows] == [*labels.values()]
    assert model.predict([images / path for path in labels]).labels == [*labels.values()]
    assert model.predict(images / "red/1.png").labels == ["red"]

    file = bbda.export(small).file
    pixels = np.stack([model.preprocessing.pixels(images / path) for path in labels])
    scores, unknown_scores = onnxruntime.InferenceSession(file).run(None, {"pixels": pixels})
    assert [small.classes[best] for best in scores.argmax(axis=1)[:2]] == ["cyan", "red"]
    assert (unknown_scores > model.unknown_threshold).tolist() == [False, False, True]
    assert_opencv_agrees(file, pixels)


def test_an_interrupted_shrink_resumes_to_the_same_model(
    run, small, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(TrainingSettings, "checkpoint_seconds", 0)
    steps_to_do = []

    @contextmanager
    def interrupting_the_third_step(description, total):
        steps_to_do.extend([total] * (description == "Training"))
        done = []

        def advance(count):
            done.append(count)
            if description == "Training" and len(steps_to_do) == 1 and len(done) == 3:
                raise KeyboardInterrupt

        yield advance

    with progress.listening(interrupting_the_third_step):
        with pytest.raises(KeyboardInterrupt):
            bbda.shrink(run, tmp_path / "small", **options)
        resumed = bbda.shrink(run, tmp_path / "small", **options)
    assert steps_to_do == [5, 3]
    assert resumed.record["history"] == small.record["history"]
    saved = [(each.folder / "model.safetensors").read_bytes() for each in (resumed, small)]
    assert saved[0] == saved[1]


OLD_RUNTIMES = {
    "onnxruntime==1.15.0": "import onnxruntime\n"
    "session = onnxruntime.InferenceSession(file, providers=['CPUExecutionProvider'])\n"
    "scores = session.run(['scores'], {'pixels': pixels})[0]",
    "opencv-python-headless==4.10.0.84": "import cv2\n"
    "network = cv2.dnn.readNetFromONNX(file)\n"
    "network.setInput(pixels)\n"
    "scores = network.forward('scores')",
}


@pytest.mark.install
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="ONNX Runtime 1.15 needs Python 3.11")
@pytest.mark.parametrize("runtime", OLD_RUNTIMES)
def test_the_export_runs_in_old_runtimes(exported, runtime, tmp_path):
    file, pixels, (scores, _) = exported
    packages = ["--target", tmp_path, "--no-deps", runtime, "numpy==1.26.4"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *packages], check=True)
    np.save(tmp_path / "pixels.npy", pixels[:1])
    script = (
        "import numpy, sys; file, pixels = sys.argv[1], numpy.load('pixels.npy')\n"
        f"{OLD_RUNTIMES[runtime]}\nprint(scores.tolist())"
    )
    # Python looks for modules in the current folder first, so these versions are the ones used.
    printed = subprocess.check_output([sys.executable, "-c", script, file], cwd=tmp_path)
    assert np.array(json.loads(printed)) == pytest.approx(scores[:1], abs=1e-3)


def test_the_large_run_is_never_replaced_and_its_images_are_needed(cli, run, options, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    assert_refused(cli("shrink", copy, "--out", copy, "--force"), "would be lost")
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(record | {"target_dir": str(tmp_path / "moved")}))
    where = ("--out", tmp_path / "small", "--cache-dir", tmp_path / "cache")
    assert_refused(cli("shrink", copy, *where, "--weights", options["weights"]), "Put them back")
    assert not (tmp_path / "small").exists()
