"""The class names as a teacher: with the real SigLIP, and wherever it must not be fetched."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch.nn import functional

from bbda.labelling.names import Reading, are_identifiers
from bbda.models import siglip
from tests.methods.clusters import clustered
from tests.workflows import scenes
from tests.workflows.scenes import as_reply, assert_refused, labels_of, read_rows, write_rows

SHAPES = {"blue square": (4, "blue"), "green triangle": (3, "green"), "red circle": (64, "red")}


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    """Four of each shape, in class folders."""
    folder, random = tmp_path_factory.mktemp("drawings"), np.random.default_rng(0)
    for name, (corners, colour) in SHAPES.items():
        (folder / name).mkdir()
        for number in range(4):
            page, (x, y, size) = Image.new("RGB", (128, 128), "white"), random.integers(54, 74, 3)
            ImageDraw.Draw(page).regular_polygon((int(x), int(y), size - 24.0), corners, 0, colour)
            page.save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def local_backbone(tmp_path_factory):
    """A backbone for photos, unlike small-cnn, that needs no download."""
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    save_file(timm.create_model("resnet10t", num_classes=0).state_dict(), file)
    return ("--backbone", "resnet10t", "--weights", file, "--image-size", 32)


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """So that SigLIP sees each drawing and each text once."""
    return tmp_path_factory.mktemp("siglip")


@pytest.fixture
def adapt_drawings(cli, real_siglip, drawings, local_backbone, shared_cache):
    where = ("--target-dir", drawings, "--cache-dir", shared_cache, "--out", "run")
    return lambda *more: cli("adapt", "iterlnl", *where, *local_backbone, "--json", *more)


def answers_about(labels_for):
    """A table of saved answers. `labels_for(class, number)` gives an image's scores by label."""
    rows = [
        [f"{name}/{number}.png", *pair]
        for name in SHAPES
        for number in range(4)
        for pair in labels_for(name, number).items()
    ]
    return write_rows(Path("answers.csv"), [["path", "label", "score"], *rows])


def test_the_text_tower_puts_related_words_together(real_siglip, shared_cache):
    texts = ["a dog", "a lorry", "a violin", "a puppy", "a truck", "eine geige"]
    features = siglip.text_features(texts, shared_cache)
    torch.testing.assert_close(features.norm(dim=1), torch.ones(6))
    assert (features[3:] @ features[:3].T).argmax(dim=1).tolist() == [0, 1, 2]
    assert torch.equal(siglip.text_features(texts[::-1], shared_cache), features.flip(0))


def test_the_names_teach_alone(adapt_drawings):
    record = adapt_drawings("--classes", ",".join(SHAPES)).json
    assert (record["names"], record["sources"]) == ("used", [])
    assert [(each["kind"], each["weight"]) for each in record["teachers"]] == [("names", 1)]
    assert scenes.accuracy(labels_of()) == 1


def test_descriptions_stand_in_for_names_that_say_nothing(adapt_drawings):
    described = dict(zip(("k3", "k1", "k2"), SHAPES, strict=True))
    write_rows("classes.csv", [("class", "description"), *described.items()])
    assert adapt_drawings("--classes", "classes.csv").json["classes"] == ["k1", "k2", "k3"]
    assert scenes.accuracy({path: described[label] for path, label in labels_of().items()}) == 1


def test_real_names_earn_weight_and_meaningless_ones_do_not(adapt_drawings):
    weights = []
    for spelling in (SHAPES, ("zq", "xv", "kw")):
        names = dict(zip(SHAPES, spelling, strict=True))
        source = answers_about(
            lambda own, _, names=names: {names[k]: 0.2 + 0.4 * (k == own) for k in names}
        )
        record = adapt_drawings("--source-api", source, "--force").json
        assert labels_of() == {path: names[path.partition("/")[0]] for path in labels_of()}
        weights.append(record["teachers"][1]["weight"])
    assert weights[0] > 0.2
    assert weights[1] < 0.05


def test_a_general_apis_labels_are_mapped_to_the_classes(adapt_drawings):
    things = {"blue square": ("=tile", "tray"), "green triangle": ("fir", "tent")}
    things["red circle"] = ("cherry", "sun")
    source = answers_about(lambda own, n: {things[own][n % 2]: 0.6, "paper": 0.1})
    options = ("--source-api", source, "--classes", ",".join(SHAPES))
    first = adapt_drawings(*options)
    assert "run/class_map.csv" in first.stderr
    mapped = {row["label"].lstrip("'"): row["class"] for row in read_rows("run/class_map.csv")}
    assert {(label, name) for name in things for label in things[name]} <= mapped.items()
    assert scenes.accuracy(labels_of()) == 1

    written = Path("run/class_map.csv").read_bytes()
    again = adapt_drawings(*options, "--class-map", "run/class_map.csv", "--no-names", "--force")
    assert again.json["checks"]["source_agreement"] == scenes.accuracy(labels_of()) == 1
    assert Path("run/class_map.csv").read_bytes() == written

    given = adapt_drawings(*options, "--class-map", "run/class_map.csv", "--force")
    assert first.json["teachers"][0]["weight"] < given.json["teachers"][0]["weight"]


def test_labels_map_a_general_api_without_siglip(adapt, serve):
    things = {"across": "zebra crossing", "down": "lamp post", "ring": "picture frame"}
    server = serve(lambda r: as_reply({things[k]: v for k, v in scenes.classify(r.body).items()}))
    options = ("--classes", ",".join(things))
    assert_refused(adapt("iterlnl", *options, source=server.url), "--class-map", "--labels")
    write_rows("labels.csv", [("path", "label"), *((f"{name}/0.png", name) for name in things)])
    assert adapt("iterlnl", *options, "--labels", "labels.csv", source=server.url).exit_code == 0
    assert {row["class"]: row["label"] for row in read_rows("run/class_map.csv")} == things
    assert (scenes.accuracy(labels_of()), len(server.requests)) == (1, 24)


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("--no-names", "off"),
        ("the paper's recipe", "off"),
        ("small-cnn", "not applicable"),
        ("embeddings", "not applicable"),
        ("numbered classes", "identifiers"),
    ],
)
def test_nothing_is_fetched_where_the_names_cannot_teach(
    cli, adapt, serve, target, backbone, local_backbone, case, status
):
    """Any attempt fails the test, through `no_siglip_by_accident`."""
    options = {"--no-names": [case], "the paper's recipe": ["--recipe", "paper"]}.get(case, [])
    given = {"model": backbone if case == "small-cnn" else local_backbone}
    if case == "embeddings":
        cli("embed", target, "--out", "rows.npz", *local_backbone)
        given |= {"images": "rows.npz", "source": scenes.write_answers("answers.csv", target)}
    if case == "numbered classes":
        given["source"] = serve(lambda _: as_reply({"LABEL_0": 0.7, "LABEL_1": 0.3})).url
    record = adapt("universal", *options, "--epochs", 1, **given).json
    assert record["names"] == status
    assert "names" not in [teacher["kind"] for teacher in record["teachers"]]


@pytest.fixture
def offline(siglip_allowed, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_offline_the_run_goes_on_with_one_warning(adapt, offline, local_backbone):
    outcome = adapt("iterlnl", model=local_backbone)
    assert outcome.json["names"] == "unavailable"
    assert outcome.stderr.count("SigLIP") == outcome.stderr.count("Warning") == 1
    assert scenes.accuracy(labels_of()) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--classes", "cat,dog"], "could not be downloaded"),
        (["--classes", "cat,dog", "--no-names"], "--no-names"),
        (["--classes", "k1,k2"], "Describe the classes"),
    ],
)
def test_names_that_cannot_teach_alone_say_why(
    cli, offline, target, local_backbone, options, reason
):
    outcome = cli("adapt", "iterlnl", "--target-dir", target, *local_backbone, *options)
    assert_refused(outcome, "must teach alone", reason)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["LABEL_0", "LABEL_1"], True),
        (["0", "1", "2"], True),
        (["n01440764", "n01443537"], True),
        (["cat", "dog"], False),
        (["猫", "犬"], False),
        (["grade 1", "grade 2", "reject"], False),
    ],
)
def test_identifiers_are_told_from_words(classes, expected):
    assert are_identifiers(classes, {}) == expected


def test_a_reading_of_some_images_is_extended_to_the_others():
    backbone_features, truth = clustered([50] * 4)
    full = functional.normalize(torch.randn(4, 768)[truth] + 0.3 * torch.randn(200, 768))
    seen = torch.arange(0, 200, 5)
    reading = Reading.extended(full[seen], seen, backbone_features)
    assert reading.image_count == 40
    assert (reading.features * full).sum(dim=1).mean() > 0.85  # the mean of all gives 0.5
