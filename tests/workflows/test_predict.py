"""`predict` and `embed`."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.workflows import scenes
from tests.workflows.scenes import assert_refused, labels_of


def predicted(cli, *arguments):
    rows = cli("predict", *arguments, "--json").json["predictions"]
    return {row["path"]: row["label"] for row in rows}


def test_a_copied_model_needs_no_network_cache_or_weights(cli, adapt, weights, monkeypatch):
    adapt("iterlnl", "--weights", shutil.copy(weights, "own.safetensors"))
    shutil.move("run", "moved")
    shutil.rmtree("cache")
    Path("own.safetensors").unlink()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    Path("new").mkdir()
    scenes.scene("ring", 99).save("new/only.png")
    for model in ("moved", shutil.copy("moved/model.safetensors", "alone.safetensors")):
        assert predicted(cli, model, "new") == {"only.png": "ring"}


def test_the_threshold_decides_what_is_unknown(cli, adapt, open_target):
    adapt("universal", images=open_target)
    for threshold, unknown in ((0, 32), (0.5, 8), (1, 0)):
        labels = predicted(cli, "run", open_target, "--unknown-threshold", threshold)
        assert list(labels.values()).count("unknown") == unknown


def test_outputs_are_replaced_only_by_force(cli, adapt, target, backbone):
    adapt("iterlnl")
    commands = {"p.csv": ("predict", "run", target), "e.npz": ("embed", target, *backbone)}
    for file, command in commands.items():
        Path(file).write_bytes(b"mine")
        assert_refused(cli(*command, "--out", file), "--force")
        assert Path(file).read_bytes() == b"mine"
        assert cli(*command, "--out", file, "--force", "--json").json["images"] == 24


def test_embeddings_stand_in_for_the_images(cli, adapt, server, target, backbone):
    cli("embed", target, "--out", "e.npz", *backbone)
    assert_refused(adapt("iterlnl", images="e.npz"), "bbda query --all")
    cli("query", "--source-api", server.url, "--target-dir", target, "--all", "--out", "a.csv")
    assert_refused(
        adapt("iterlnl", "--tune", "full", source="a.csv", images="e.npz"), "needs images"
    )
    adapt("iterlnl", source="a.csv", images="e.npz")
    assert cli("eval", "--json").json["accuracy"] == 1
    assert predicted(cli, "run", "e.npz") == labels_of()
    asking = cli("eval", "--data", "e.npz", "--source-api", server.url)
    assert_refused(asking, "cannot be sent")
    assert_refused(cli("predict", "run", target), "takes no images")
    np.save("narrow.npy", np.ones((3, 7)))
    assert_refused(cli("predict", "run", "narrow.npy"), "500 dimensions, not 7")


def test_another_networks_embeddings_are_refused(cli, adapt, target, backbone):
    cli("embed", target, "--out", "e.npz", *backbone)
    adapt("iterlnl")
    assert predicted(cli, "run", "e.npz") == labels_of()
    adapt("iterlnl", "--tune", "full", "--epochs", 2, "--force")
    assert_refused(cli("predict", "run", "e.npz"), "other weights")


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"features": np.ones((2, 3))}, "numpy.savez"),
        ({"embeddings": np.array([[1], None], dtype=object)}, "numpy.savez"),
        ({"embeddings": np.ones(3)}, "shape (3,)"),
        ({"embeddings": np.ones((2, 3)), "paths": ["a", "a"]}, "distinct path"),
        ({"embeddings": np.ones((2, 3)), "paths": [["a", "b"], ["c", "d"]]}, "distinct path"),
        ({"embeddings": np.full((2, 3), np.nan)}, "NaN"),
    ],
)
def test_bad_embeddings_are_explained(cli, arrays, phrase):
    np.savez("e.npz", **arrays)
    assert_refused(cli("train-source", "e.npz"), phrase)
