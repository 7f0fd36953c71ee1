import csv
import dataclasses
import shutil

import pytest

import bbda
from bbda.runs import write_details
from tests.evaluation.made_runs import make_run

ODD_CLASSES = ["</script><img src=x onerror=alert(1)>", '=1+1, "é"', "unknown", "猫"]


def answer_truly(page, paths):
    for path in paths:
        suggested = [
            text.split()[-1] for text in page.locator("#suggested button").all_inner_texts()
        ]
        page.keyboard.press(str(suggested.index(path.split("/")[0]) + 1))


def save(page, key, file):
    with page.expect_download() as download:
        page.keyboard.press(key)
    download.value.save_as(file)
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.reader(text))


def test_a_review_by_keyboard_gives_the_verdict(cli, run, open_page, tmp_path):
    made = cli("review", run.folder, "--json").json
    page = open_page(run.folder / "review.html")
    assert len(made["paths"]) == 60 and page.evaluate("picture.naturalWidth") == 24
    answer_truly(page, made["paths"])
    rows = save(page, "Enter", tmp_path / "review.csv")
    assert [row[:2] for row in rows[1:]] == [[path, path.split("/")[0]] for path in made["paths"]]
    result = cli("eval", run.folder, "--labels", tmp_path / "review.csv", "--json").json
    assert (result["verdict"], result["accuracy"], result["labelled"]) == ("better", None, 60)


def test_half_finished_reloaded_and_saved_again_by_a_spreadsheet(run, open_page, tmp_path):
    made, file = bbda.review(run), tmp_path / "review.csv"
    page = open_page(made.page)
    page.keyboard.press("Space")
    answer_truly(page, made.paths[1:10])
    page.reload()
    answer_truly(page, made.paths[10:31])
    header, *rows = save(page, "Control+s", file)
    original = bbda.evaluate(run, labels=file)
    assert (original.coverage, original.labelled, original.verdict) == ("review", 30, "better")

    sorted_answers = [row for row in sorted(rows) if row[1]]
    for kept in (sorted_answers, [row[:2] for row in rows]):
        lines = [";".join(row).replace("/", "\\") for row in [header[: len(kept[0])], *kept]]
        file.write_text("\r\n".join(lines))
        assert bbda.evaluate(run, labels=file).gain == original.gain

    for extra, cause in ((f"{run.paths[2]};mug", "were added"), (f"{rows[0][0]};2-Jan", "2-Jan")):
        file.write_text("\n".join([*map(";".join, [header, *sorted_answers]), extra]))
        with pytest.raises(bbda.InputError, match=cause):
            bbda.evaluate(run, labels=file)


def test_odd_names_stay_text_and_every_kind_of_answer_is_read_back(open_page, tmp_path):
    paths = [f'=é, <b>"{row}".png' for row in range(4)]
    run = make_run(tmp_path, [0] * 4, [0] * 4, [4] * 4, ODD_CLASSES, universal=True, paths=paths)
    made, file = bbda.review(run), tmp_path / "review.csv"
    page = open_page(made.page)
    assert page.locator("#classes button").all_inner_texts() == ODD_CLASSES
    for key in ("0", "ArrowLeft", "1", "0"):
        page.keyboard.press(key)
    page.keyboard.type("UNK\n")
    page.locator("#classes button").nth(1).click()
    rows = save(page, "Enter", file)
    assert not any(cell.startswith("=") for row in rows for cell in row)
    tally = bbda.evaluate(run, labels=file).gain.tally
    assert (tally.labelled, tally.wins, tally.losses) == (4, 1, 1)


def test_the_page_is_the_same_if_the_models_swap_their_answers(run, tmp_path):
    copy = dataclasses.replace(run, folder=shutil.copytree(run.folder, tmp_path / "run"))
    write_details(copy.folder, run.source_predictions, run.predictions, run.digests, run.features)
    assert bbda.review(copy).page.read_bytes() == bbda.review(run).page.read_bytes()


def test_it_says_when_there_is_nothing_to_show_and_overwrites_nothing(cli, run, tmp_path):
    assert "agree on every" in cli("review", make_run(tmp_path / "a", [0], [0], [0]).folder).stdout
    outcome = cli("review", make_run(tmp_path / "b", [0], [0], [1], files=False).folder)
    assert outcome.exit_code == 2 and "image files" in outcome.stderr
    (tmp_path / "mine.html").write_text("mine")
    assert cli("review", run.folder, "--out", tmp_path / "mine.html").exit_code == 2
    assert (tmp_path / "mine.html").read_text() == "mine"
