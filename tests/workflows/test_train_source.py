"""`train-source`."""

import shutil
from pathlib import Path

from tests.workflows import scenes
from tests.workflows.scenes import accuracy, assert_refused, labels_of, write_rows


def test_train_source_takes_its_classes_from_the_labels_of_images_that_exist(cli, target, backbone):
    names = {"across": ["Back Pack", "back_pack"], "down": ["mug", "mug"], "ring": ["", ""]}
    rows = [[f"{folder}\\{n}.png", names[folder][n % 2]] for folder in names for n in range(8)]
    write_rows("labels.csv", [["File", "Class"], *rows, ["gone.png", "bike"]])
    outcome = cli(
        "train-source", target, "--labels", "labels.csv", *backbone, "--out", "run", "--json"
    )
    assert outcome.json["classes"] == ["back_pack", "mug"]
    assert "8 images have no label" in outcome.stderr
    assert (labels_of()["across/0.png"], labels_of()["down/0.png"]) == ("back_pack", "mug")


def test_train_source_learns_from_no_disputed_or_empty_class(cli, target, backbone):
    shutil.copytree(target, "data")
    shutil.copy("data/across/0.png", "data/ring/misfiled.png")
    command = ("train-source", "data", *backbone, "--epochs", 40, "--out", "run", "--force")
    assert "different labels" in cli(*command).stderr
    assert labels_of()["ring/misfiled.png"] == "across"
    assert accuracy(labels_of()) == 24 / 25

    Path("data/broken").mkdir()
    Path("data/broken/text.png").write_text("no image")
    assert_refused(cli(*command), "No image of 'broken'")
    assert_refused(cli("train-source", "data/ring", *backbone), "fewer than two classes")


def test_a_list_file_names_its_classes_by_their_folders(cli, adapt, target, backbone):
    numbers = {"across": 10, "down": 2, "ring": 1}
    lines = [f"{path} {numbers[path.partition('/')[0]]}\r\n" for path in scenes.paths_in(target)]
    Path("list.txt").write_text("".join(lines), newline="")
    cli("train-source", target, "--labels", "list.txt", *backbone, "--out", "source")
    assert accuracy(labels_of("source")) == 1
    record = adapt("iterlnl", "--validation-labels", "list.txt").json
    assert record["history"]["noise_rates"] == [0]
    assert cli("eval", "--labels", "list.txt", "--json").json["accuracy"] == 1
