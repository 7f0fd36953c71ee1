import pytest

from bbda import InputError
from bbda.shipping.links import write_class_folders
from tests.evaluation.made_runs import make_run


def links_in(folder):
    return {file.relative_to(folder).as_posix(): file.resolve() for file in folder.glob("*/*")}


def test_odd_and_clashing_names_each_get_a_link_inside_the_folder(tmp_path):
    classes = ["../up", "Mug", "mug", "unknown", "é" * 200]
    paths = ["a/b.png", "a_b.png", "A_b.png", "a_b (2).png", "=1.png", "c.png", "d.png"]
    labels = [0, 0, 0, 1, 2, 3, 4]
    run = make_run(
        tmp_path, labels, [*labels[:-1], 5], labels, classes, universal=True, paths=paths
    )
    write_class_folders(run.predictions, run.target_dir, tmp_path / "out")
    names = [
        *("%2E.%2Fup/a_b.png", "%2E.%2Fup/a_b (2).png", "%2E.%2Fup/A_b (3).png"),
        *("Mug/a_b (2) (2).png", "mug (2)/=1.png", "unknown (class)/c.png", "unknown/d.png"),
    ]
    assert links_in(tmp_path / "out") == {
        name: run.target_dir / path for name, path in zip(names, paths, strict=True)
    }
    assert {file.name for file in tmp_path.iterdir()} == {"images", "run", "out"}


def test_predict_writes_class_folders(cli, run, tmp_path):
    outputs = ("--out", tmp_path / "labels.csv", "--links", tmp_path / "out")
    assert cli("predict", run.folder, run.target_dir, *outputs).exit_code == 0
    linked = {target: name.split("/")[0] for name, target in links_in(tmp_path / "out").items()}
    labels = [label.replace(":", "%3A") for label in run.predictions.labels]
    assert [linked[run.target_dir / path] for path in run.paths] == labels


def test_nothing_is_overwritten_or_written_among_the_images(tmp_path):
    run = make_run(tmp_path, [0], [1], [0])
    for out, cause in ((run.folder, "already exists"), (run.target_dir / "links", "inside")):
        with pytest.raises(InputError, match=cause):
            write_class_folders(run.predictions, run.target_dir, out)
    (tmp_path / "empty").mkdir()
    write_class_folders(run.predictions, run.target_dir, tmp_path / "empty")
    assert list(links_in(tmp_path / "empty")) == ["bike/back_pack_0000.png"]
