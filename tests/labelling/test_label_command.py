import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import bbda
from bbda.files.label_files import labels_by_digest
from bbda.images.labels import NONE_OF_THESE
from bbda.pages.labelling_server import LabellingServer
from tests.labelling.sittings import ask, request, sitting, truths
from tests.labelling.sittings import run as run
from tests.workflows import scenes
from tests.workflows.children import running

FILE = Path("bbda-labels.csv")


def answer_batch(url, names):
    rows = [item["row"] for item in ask(url, "state")["batch"]]
    ask(url, "answer", labels=[[row, names[row]] for row in rows])
    return rows


def test_finishing_makes_a_new_run_that_keeps_every_label(cli, run):
    before, names = scenes.contents(run.folder), truths(run)
    with sitting(run, count=25) as (url, result):
        rows = [item["row"] for item in ask(url, "state")["batch"]]
        private = [row for row in rows if names[row] == scenes.PRIVATE][:4]
        ask(url, "answer", labels=[[row, scenes.PRIVATE] for row in private])
        move = ask(url, "overview")["moves"][0]
        assert {move["to"], *(names[row] for row in move["rows"])} == {scenes.PRIVATE}
        first = answer_batch(url, names)
        assert ask(url, "next_batch")["batch"] == ask(url, "next_batch")["batch"]
        second = answer_batch(url, names)
        assert (len(first), len(second), len({*first, *second})) == (20, 5, 25)
        ask(url, "end", train=True)
        done = result.result()
    assert scenes.contents(run.folder) == before and bbda.open_run().folder.samefile(
        done.run.folder
    )
    predicted = scenes.labels_of(done.run.folder)
    assert len(done.paths) == 25 and all(predicted[p] == p.split("/")[0] for p in done.paths)

    listed = cli("label", "--out", "next.csv", "--count", 99, "--json").json["paths"]
    assert sorted([*listed, *done.paths]) == sorted(run.paths)
    assert scenes.read_rows("next.csv") == [{"path": path, "label": ""} for path in listed]
    scenes.assert_refused(cli("label", "--out", "next.csv"), "already exists")
    scenes.assert_refused(cli("label", "--out", FILE, "--force"), "your labels")


def test_answers_outlive_kill_9_and_follow_renamed_files(run, adapt):
    Path("log.txt").touch()
    with running("label", run.folder, "--no-browser") as process:
        while not (found := re.search(r"http://\S+/\n", Path("log.txt").read_text())):
            assert process.is_alive(), Path("log.txt").read_text()
            time.sleep(0.05)
        answer_batch(found[0].strip(), truths(run))
        process.kill()
    Path("renamed").mkdir()
    for number, path in enumerate(run.paths):
        shutil.copy(run.target_dir / path, f"renamed/{number}.png")
    later = adapt("iterlnl", "--no-names", images="renamed").json["run"]
    with sitting(later) as (url, _):
        state = ask(url, "state")
    assert state["new_labels"] == 20 and all(item["label"] is None for item in state["batch"])


def test_only_the_page_itself_is_answered(run):
    with sitting(run) as (url, _):
        root, given = url.rsplit("/", 2)[0], {"labels": [[0, "ring"]], "rows": [0], "size": "small"}
        strangers = [
            (f"{root}/", {}),
            (f"{root}/guess/", {}),
            (url, {"Host": "other.example"}),
            (url, {"Origin": "http://other.example"}),
            (url, {"Origin": "http://127.0.0.1:1"}),
            (url, {"Origin": "null"}),
        ]
        for address, headers in strangers:
            for action in ("", "pictures", "answer"):
                assert request(address, action, given, **headers)[0] == 403
        assert request(url, "answer", given, **{"Content-Type": "text/plain"})[0] == 415
        assert not FILE.exists()
        assert request(url, "answer", given, Origin=root)[0] == 200


def test_the_address_on_a_browsers_command_line_works_once():
    with LabellingServer(Path("run"), FILE, lambda *_: None).serving(0) as (url, single_use):
        assert [request(address)[0] for address in (single_use, single_use, url)] == [303, 403, 200]


def test_names_are_matched_and_bad_answers_are_refused(run):
    with sitting(run) as (url, _):
        for labels in ([[-1, "ring"]], [[0, "NA"]], [[0, "a\x00"]], [[0, 1]], [[0, "x" * 300]]):
            assert request(url, "answer", {"labels": labels})[0] in (400, 409)
        assert not FILE.exists()
        ask(url, "answer", labels=[[0, "RING"], [1, "Unknown"], [2, NONE_OF_THESE], [3, " a  b"]])
    assert list(labels_by_digest(FILE).values()) == ["ring", NONE_OF_THESE, NONE_OF_THESE, "a b"]


def test_a_filled_in_list_teaches_and_the_file_stays_out_of_the_images(run, monkeypatch):
    scenes.write_rows("filled.csv", [["path", "label"], ["slant\\0.png", "slant"]])
    with sitting(run, labels="filled.csv") as (url, result):
        ask(url, "end", train=True)
        assert scenes.labels_of(result.result().run.folder)["slant/0.png"] == "slant"
    monkeypatch.chdir(run.target_dir / "ring")
    with sitting(run) as (_, result):
        pass
    assert result.result().labels == run.target_dir.resolve().parent / FILE


def test_a_second_list_does_not_cost_the_first_ones_labels(cli, run):
    scenes.write_rows("first.csv", [["path", "label"], ["ring/0.png", "ring"]])
    np.savez("rows.npz", embeddings=run.features.astype(np.float32), paths=run.paths)
    bbda.adapt("iterlnl", run.folder.parent / "answers.csv", "rows.npz", labels="first.csv")
    scenes.assert_refused(cli("label", "--out", "first.csv", "--force"), "taught the run")
    assert "add your 1 earlier label(s)" in cli("label", "--out", "second.csv").stdout


def test_a_run_from_embeddings_gets_a_list_and_no_page(cli, run):
    np.savez("rows.npz", embeddings=run.features.astype(np.float32), paths=run.paths)
    made = bbda.adapt("iterlnl", run.folder.parent / "answers.csv", "rows.npz", epochs=5)
    scenes.assert_refused(cli("label"), "embeddings", "--out")
    assert len(bbda.label(made, "next.csv", count=7).paths) == 7
    with pytest.raises(bbda.InputError, match="--count"):
        bbda.label(made, "other.csv", count=0)
