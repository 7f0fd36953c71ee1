"""`adapt --labels`: what a person says holds, spreads, and may go beyond every source."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import bbda
from bbda.training.checkpoints import Checkpoint
from tests.labelling.planted import Task, labels_by_path, write_labels
from tests.methods.clusters import clustered, source_logits
from tests.workflows import scenes
from tests.workflows.scenes import METHODS, assert_refused, labels_of, table_of

QUICK = {"epochs": 60}
CONTRARY = {f"{name}/{n}.png": name for name in scenes.CLASSES for n in range(4)}
CONTRARY |= {"across/0.png": "ring", "down/1.png": "unknown"}
"""These two go against the source, and against the labels of similar images."""


@pytest.fixture
def confused():
    """The source is sure that every image of class d is of class a."""
    features, truth = clustered([40] * 4)
    return Task(features, truth, source_logits(truth % 3, 4, signal=4))


@pytest.fixture
def incomplete():
    """The source has no class d, and takes its images for class a."""
    features, truth = clustered([40] * 4)
    return Task(features, truth, source_logits(truth % 3, 3, signal=4))


def onnx_labels(run, inputs):
    session = onnxruntime.InferenceSession(bbda.export(run).file)
    scores, unknown = session.run(None, {session.get_inputs()[0].name: inputs})
    names = np.array(run.classes)[scores.argmax(axis=1)]
    return np.where(unknown > run.record["unknown_threshold"], "unknown", names).tolist()


@pytest.mark.parametrize("regime", ["head", "fine-tune", "scratch", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_given_labels_are_never_overruled(cli, adapt, target, backbone, method, regime):
    options = {"fine-tune": ["--tune", "full"], "paper": ["--recipe", "paper"]}.get(regime, [])
    model = scenes.SMALL_CNN if regime == "scratch" else backbone
    record = adapt(method, "--labels", write_labels(CONTRARY), *options, model=model).json
    assert record["labels"]["count"] == 12
    found = labels_of()
    assert CONTRARY.items() <= found.items()
    assert scenes.accuracy({path: found[path] for path in found.keys() - CONTRARY}) > 0.85
    cli("predict", "run", target, "--cache-dir", "empty", "--out", "again/predictions.csv")
    assert labels_of("again") == found


@pytest.mark.parametrize("method", METHODS)
def test_the_export_remembers_the_labels_too(confused, method):
    labels = {"0000.png": "class c", "0050.png": "unknown"}
    run = confused.adapt(method, labels=labels, **QUICK)
    assert labels.items() <= labels_by_path(run.predictions).items()
    assert onnx_labels(run, confused.features.numpy()) == run.predictions.labels


@pytest.mark.parametrize(("last_class", "count"), [("NA", 2), ("class d", 1)])
def test_the_label_na_is_blank_unless_the_source_has_that_class(confused, last_class, count):
    answers = Path("answers.csv")
    answers.write_text(answers.read_text().replace("class d", last_class))
    run = confused.adapt(labels=write_labels({"0000.png": "class a", "0150.png": "NA"}), **QUICK)
    assert run.record["labels"]["count"] == count
    assert (labels_by_path(run.predictions)["0150.png"] == "NA") == (last_class == "NA")


def test_the_export_of_an_image_model_remembers_the_labels(adapt, target):
    adapt("universal", "--labels", write_labels(CONTRARY))
    run = bbda.open_run("run")
    pixels = np.stack([Image.open(target / path) for path in run.paths])
    assert CONTRARY.items() <= set(zip(run.paths, onnx_labels(run, pixels), strict=True))


def test_a_label_holds_beside_a_near_copy_and_through_rounding(confused):
    features = confused.features.clone()
    features[1] = features[0] + 0.1 * torch.randn(48)
    task = Task(features, confused.truth, confused.logits)
    run = task.adapt(labels={"0000.png": "class c"}, **QUICK)
    rounded = features[:1] + 0.07 * torch.randn(1, 48)
    assert 0.001 < 1 - torch.cosine_similarity(rounded, features[:1]) < 0.002  # as int8 does
    assert bbda.load(run).predict(rounded.numpy()).labels == ["class c"]


@pytest.mark.parametrize("method", METHODS)
def test_labels_spread_to_similar_images_and_to_new_ones(confused, method):
    is_mistaken = confused.truth == 3
    assert confused.accuracy(confused.adapt(method), is_mistaken) < 0.1
    run = confused.adapt(method, labels=confused.labels(5))
    assert confused.accuracy(run, is_mistaken) > 0.85
    assert confused.accuracy(run, ~is_mistaken) > 0.95
    new = confused.features[is_mistaken].mean(dim=0) + 0.9 * torch.randn(40, 48)
    assert bbda.load(run).predict(new.numpy()).labels.count("class d") > 30


@pytest.mark.parametrize("method", METHODS)
def test_labels_add_a_class_that_no_source_has(incomplete, method):
    run = incomplete.adapt(method, labels=incomplete.labels(5))
    assert run.classes == ["class a", "class b", "class c", "class d"]
    assert incomplete.accuracy(run, incomplete.truth == 3) > 0.85
    assert incomplete.accuracy(run, incomplete.truth < 3) > 0.95


@pytest.mark.parametrize("regime", ["fine-tune", "scratch"])
@pytest.mark.parametrize("method", METHODS)
def test_a_whole_network_learns_an_added_class(adapt, open_target, backbone, method, regime):
    labels = {f"{name}/{n}.png": name for name in (*scenes.CLASSES, "slant") for n in range(3)}
    model = scenes.SMALL_CNN if regime == "scratch" else (*backbone, "--tune", "full")
    adapt(method, "--labels", write_labels(labels), images=open_target, model=model)
    new = [scenes.scene("slant", seed) for seed in range(100, 105)]
    assert bbda.load("run").predict(new).labels == ["slant"] * 5
    assert np.mean([path.startswith(label) for path, label in labels_of().items()]) > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_labels_teach_what_is_unknown(incomplete, method):
    incomplete.names[incomplete.truth == 3] = "unknown"
    run = incomplete.adapt(method, labels=incomplete.labels(5))
    assert run.classes == ["class a", "class b", "class c"]
    assert incomplete.accuracy(run, incomplete.truth == 3) > 0.8
    assert incomplete.accuracy(run, incomplete.truth < 3) > 0.95
    assert bbda.load(run).predict("rows.npz").labels == run.predictions.labels


@pytest.mark.parametrize("method", METHODS)
def test_labels_teach_without_any_source(cli, confused, method):
    labels = write_labels(confused.labels(5))
    record = cli("adapt", method, "--target-dir", "rows.npz", "--labels", labels, "--json").json
    assert (record["sources"], record["counts"]["answered"], record["calibrated"]) == ([], 0, True)
    assert [teacher["kind"] for teacher in record["teachers"]] == ["labels"]
    assert confused.accuracy(bbda.open_run()) > 0.95


def test_labels_show_which_source_to_believe():
    features, truth = clustered([40] * 4, noise=50)  # so that only the sources can tell
    Task(features, truth, source_logits((truth + 1) % 4, 4, signal=4))
    Path("answers.csv").replace("wrong.csv")
    task = Task(features, truth, source_logits(truth, 4, signal=4))
    run = task.adapt(source=["wrong.csv", "answers.csv"], labels=task.labels(6), **QUICK)
    wrong, right, person = run.record["teachers"]
    assert (person["images"], person["weight"]) == (24, None)
    assert right["weight"] > 0.7 > 0.2 > wrong["weight"]
    assert task.accuracy(run) > 0.9


def test_confidence_is_calibrated_on_enough_labels():
    features, truth = clustered([100] * 4, noise=3.5)
    task = Task(features, truth, 3 * source_logits(truth, 4, signal=1.2))
    assert not task.adapt(labels=task.labels(1), **QUICK).record["calibrated"]
    run = task.adapt(labels=task.labels(20))
    confidence = run.predictions.confidence[run.given_labels < 0].mean()
    assert run.record["calibrated"]
    assert confidence == pytest.approx(task.accuracy(run), abs=0.08)


def test_a_slip_is_listed_but_kept(confused, caplog):
    assert confused.adapt(labels=confused.labels(8), **QUICK).record["labels"]["doubted"] == []
    run = confused.adapt(labels=confused.labels(8) | {"0041.png": "class c"}, **QUICK)
    slip = {"path": "0041.png", "label": "class c", "likely": "class b"}
    assert run.record["labels"]["doubted"] == [slip]
    assert "0041.png is labelled 'class c' but looks like 'class b'" in caplog.text
    assert labels_by_path(run.predictions)["0041.png"] == "class c"
    assert confused.accuracy(run, confused.truth == 1) > 0.9


def test_every_form_of_labels_gives_the_same_run(confused):
    labels = confused.labels(2)
    frame = pd.DataFrame({"path": list(labels), "label": list(labels.values())})
    review = frame.assign(review="a mark")
    review.to_csv("review.csv", index=False)
    spelled = {path: label.title().replace(" ", "_") for path, label in labels.items()}
    forms = [write_labels(labels), "review.csv", labels, spelled, frame, pd.Series(labels)]
    forms += [frame.to_dict("records")]
    tables = {table_of(confused.adapt(labels=form, epochs=5).folder) for form in forms}
    assert len(tables) == 1
    assert tables != {table_of(confused.adapt(epochs=5).folder)}


def test_a_list_labels_images_in_memory_in_their_order(weights):
    pictures = [scenes.scene(name, seed) for seed in range(4) for name in ("down", "ring")]
    options = {"backbone": "small-cnn", "image_size": scenes.SIDE, "weights": weights}
    run = bbda.adapt("iterlnl", None, pictures, labels=["down", "ring", *[None] * 6], **options)
    assert run.predictions.labels == ["down", "ring"] * 4
    assert run.record["labels"]["file"] is None


def test_a_label_belongs_to_the_content_and_copies_that_disagree_have_none(adapt, target):
    shutil.copytree(target, "photos")
    for name in ("down", "ring"):
        shutil.copy(f"photos/{name}/0.png", f"photos/{name}/copy.png")
    labels = {"down/0.png": "across", "ring/0.png": "down", "ring/copy.png": "across"}
    outcome = adapt("iterlnl", "--labels", write_labels(labels), images="photos")
    assert "different labels" in outcome.stderr
    assert outcome.json["labels"]["count"] == 1
    assert (labels_of()["down/copy.png"], labels_of()["ring/0.png"]) == ("across", "ring")


def test_labels_for_absent_images_are_reported(adapt):
    labels = write_labels({"down/0.png": "down", "dwon/1.png": "down", "rnig/lost.png": "ring"})
    outcome = adapt("iterlnl", "--labels", labels)
    assert "name no usable image" in outcome.stderr


@pytest.mark.parametrize("source", ["answers.csv", None])
def test_a_misspelt_label_gets_a_warning(confused, caplog, source):
    labels = confused.labels(1) | {"0001.png": "clas a"}
    confused.adapt(source=source, labels=labels, classes=sorted({*confused.names}), epochs=1)
    assert "add the class 'clas a'. Did you mean 'class a'?" in caplog.text


def test_class_numbers_are_named_by_classes_and_never_become_new_ones(confused):
    numbers = {"0000.png": 0, "0120.png": 3}
    with pytest.raises(bbda.InputError, match="name the numbers with --classes"):
        confused.adapt(labels=numbers)
    run = confused.adapt(labels=numbers, classes=sorted({*confused.names}), epochs=5)
    assert (len(run.classes), run.predictions.labels[120]) == (4, "class d")


@pytest.mark.parametrize("method", METHODS)
def test_labels_of_one_class_leave_the_other_classes_alone(confused, method):
    run = confused.adapt(method, labels=confused.labels(10, classes=[1]))
    assert confused.accuracy(run, confused.truth < 3) > 0.95
    with pytest.raises(bbda.InputError, match="The only class is 'class b'"):
        confused.adapt(method, source=None, labels=confused.labels(10, classes=[1]))


@pytest.mark.parametrize("source", ["answers.csv", None])
@pytest.mark.parametrize("method", METHODS)
def test_two_images_keep_their_labels(method, source):
    features, truth = clustered([1, 1])
    task = Task(features, truth, source_logits(1 - truth, 2, signal=5))
    run = task.adapt(method, source, labels=task.labels(1), epochs=5)
    assert run.predictions.labels == ["class a", "class b"]


def test_a_sample_holds_every_labelled_image(confused):
    labels = confused.labels(5) | {"0100.png": "class a"}
    run = confused.adapt(labels=labels, sample_size=60, **QUICK)
    assert (run.record["schedule"]["images"], run.record["labels"]["count"]) == (60, 21)
    assert labels.items() <= labels_by_path(run.predictions).items()
    assert confused.accuracy(run) > 0.85


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_run_resumes_unless_its_labels_have_changed(adapt, monkeypatch, is_edited):
    options = ("--labels", write_labels(CONTRARY), "--checkpoint-seconds", 0, "--epochs", 5)
    save = Checkpoint.save_if_due

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save_if_due", save_and_stop)
        assert adapt("iterlnl", *options).exit_code == 130
    if is_edited:
        write_labels(CONTRARY | {"across/0.png": "down"})
    assert ("Resuming" in adapt("iterlnl", *options).stderr) != is_edited
    adapt("iterlnl", *options, "--out", "clean")
    assert table_of() == table_of("clean")


def test_eval_leaves_out_the_images_that_taught(cli, adapt):
    adapt("iterlnl", "--labels", write_labels(CONTRARY))
    assert scenes.accuracy(labels_of()) < 1
    assert cli("eval", "--json").json["accuracy"] == 1


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "Cannot read labels.csv"),
        ("path,label\ndown/0.png,\n", "holds no label"),
        ("path,label\nother.png,down\n", "No label in labels.csv is for one of the images"),
        ("path,label\ndown/0.png,down\ndown/0.png,ring\n", "Keep one"),
    ],
)
def test_a_faulty_label_file_costs_no_call(adapt, server, content, phrase):
    if content:
        Path("labels.csv").write_text(content)
    assert_refused(adapt("iterlnl", "--labels", "labels.csv"), phrase)
    assert server.requests == []


def test_with_no_teacher_at_all_the_three_kinds_are_named(cli, target):
    outcome = cli("adapt", "iterlnl", "--target-dir", target)
    assert_refused(outcome, "--source-api", "--classes", "--labels")


@pytest.mark.parametrize("method", METHODS)
def test_the_estimate_for_new_images_does_not_know_an_images_own_label(confused, method):
    run = confused.adapt(method, labels=confused.labels(8) | {"0041.png": "class c"})
    own, unseen = np.array(run.predictions.labels), np.array(run.unseen_predictions.labels)
    assert (own[41], unseen[41]) == ("class c", "class b")
    assert (own == unseen).mean() > 0.9
