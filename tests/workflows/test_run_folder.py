"""No failure or mistake costs a finished run, and each one names its fix."""

import errno
import os
from itertools import count
from pathlib import Path

import pytest
import torch

from bbda.models.embedder import Embedder
from bbda.sources.caching.recognition import MOST_IMAGES
from bbda.training.checkpoints import Checkpoint
from tests.models.full_disk import files_limited_to
from tests.workflows import scenes
from tests.workflows.scenes import METHODS, assert_refused, contents, table_of


def test_a_finished_run_is_replaced_only_by_force(adapt, server):
    adapt("iterlnl")
    Path("run/notes.txt").write_text("mine")
    before = contents("run")
    assert_refused(adapt("universal"), "finished run", "--force")
    server.handle = lambda _: (401, "")
    assert adapt("universal", "--force", source=f"{server.url}/other").exit_code == 3
    assert contents("run") == before
    assert adapt("universal", "--force").json["method"] == "universal"
    assert contents("run").keys() == before.keys()


def test_files_about_the_replaced_model_go_with_it(adapt, open_target):
    adapt("universal", images=open_target)
    derived = {"opinions.safetensors", "unseen.safetensors", "groups.csv"}
    for name in ("model.onnx", "acceptance.json"):
        Path("run", name).write_text("stale")
    before = {file.name for file in contents("run")}
    adapt("iterlnl", "--recipe", "paper", "--rounds", 1, "--force")
    gone = before - {file.name for file in contents("run")}
    assert gone == derived | {"model.onnx", "acceptance.json"}


def test_the_reports_commands_name_the_finished_folder(adapt):
    adapt("iterlnl")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<span>review</span> <span>run</span>" in page
    assert ".unfinished" not in page


def test_other_peoples_files_are_not_taken_for_a_run(cli, adapt, server, target, backbone):
    for file in ("run/predictions.csv", "runs/iterlnl-target/run.json"):
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text("{}")
    assert_refused(adapt("iterlnl"), "would be replaced")
    assert_refused(adapt("iterlnl", "--force", "--out", "runs/iterlnl-target"), "did not write it")
    command = ("adapt", "iterlnl", "--source-api", server.url, "--target-dir", target, *backbone)
    folders = [cli(*command, "--epochs", 40, "--force", "--json").json["run"] for _ in range(2)]
    assert folders == ["runs/iterlnl-target-2", "runs/iterlnl-target-3"]
    assert cli("eval", "--json").json["accuracy"] == 1
    assert Path("run/predictions.csv").read_text() == Path(file).read_text() == "{}"


def test_a_disk_that_fills_at_any_write_keeps_the_old_run(adapt, monkeypatch):
    options = ("--epochs", 2, "--checkpoint-seconds", 0, "--force")
    adapt("universal", *options, "--out", "clean")
    adapt("iterlnl")
    old = contents("run")
    for room in count():
        writes = count()

        def sync(descriptor, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", sync)
        outcome = adapt("universal", *options)
        if outcome.exit_code == 0:
            break
        assert_refused(outcome, "run/", "No space left on device")
        assert {file: file.read_bytes() for file in old} == old
    assert room > 5
    assert table_of() == table_of("clean")
    assert contents("run").keys() == old.keys()


@pytest.mark.parametrize("tune", ["head", "full"])
def test_a_disk_that_fills_at_any_stage_is_resumed_from(adapt, server, tune):
    options = ("--tune", tune, "--epochs", 5, "--checkpoint-seconds", 0, "--concurrency", 1)
    for room in (1_500, 10_000, 100_000):
        with files_limited_to(room):
            outcome = adapt("iterlnl", *options)
        assert_refused(outcome, "File too large")
    assert adapt("iterlnl", *options).exit_code == 0
    assert len(server.requests) <= 24 + 2 * (
        1 + MOST_IMAGES
    )  # a stop loses one, and a resume checks
    adapt("iterlnl", *options, "--out", "clean", "--cache-dir", "empty")
    assert table_of() == table_of("clean")


@pytest.mark.parametrize("change", ["nothing", "seed", "answers", "damage"])
def test_a_checkpoint_serves_only_the_run_that_wrote_it(adapt, monkeypatch, change):
    options, save = ["--checkpoint-seconds", 0], Checkpoint.save_if_due

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save_if_due", save_and_stop)
        assert_refused(adapt("universal", *options), "Interrupted", exit_code=130)
    (checkpoint,) = Path("run").rglob("checkpoint.safetensors")
    if change == "damage":
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    options += {"seed": ["--seed", 1], "answers": ["--scale", "logit"]}.get(change, [])
    assert ("Resuming" in adapt("universal", *options).stderr) == (change == "nothing")
    adapt("universal", *options, "--out", "clean")
    assert table_of() == table_of("clean")


def test_a_damaged_cache_is_rebuilt_without_a_call(adapt, server):
    options = ("--tune", "full", "--epochs", 2)
    adapt("iterlnl", *options)
    for file, content in contents("cache").items():
        if "answers" not in file.parts:
            file.write_bytes(content[: len(content) // 2][::-1])
    assert adapt("iterlnl", *options, "--out", "again").exit_code == 0
    assert table_of("again") == table_of()
    assert len(server.requests) == 24


def test_lack_of_memory_names_the_fix(cli, adapt, target, backbone, monkeypatch):
    adapt("iterlnl")
    monkeypatch.setenv("BBDA_CACHE_DIR", "empty")
    monkeypatch.setattr(Embedder, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert_refused(adapt("iterlnl", "--force"), "Out of memory", "--batch-size")
    assert_refused(cli("train-source", target, *backbone), "Out of memory", "--batch-size")
    assert_refused(cli("embed", target, "--out", "e.npz", *backbone), "Out of memory", "--backbone")
    assert_refused(cli("predict", "run", target), "Out of memory", "--device")


@pytest.mark.parametrize("epochs", [0.01, 5])
@pytest.mark.parametrize("method", METHODS)
def test_divergence_names_the_fix_even_in_the_last_step(adapt, method, epochs):
    options = ("--learning-rate", 1e30, "--epochs", epochs, "--recipe", "paper")
    options += ("--rounds", 1) if method == "iterlnl" else ()
    outcome = adapt(method, *options, model=scenes.SMALL_CNN)
    assert_refused(outcome, "diverged", "--learning-rate")
