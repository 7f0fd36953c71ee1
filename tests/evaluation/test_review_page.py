import csv
import shlex

import pytest

import bbda
from tests.evaluation.made_runs import improved_run, make_run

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
    assert (result["verdict"], result["accuracy"], result["labelled"]) == (
        "better",
        pytest.approx(0.95, abs=0.06),
        60,
    )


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

    added = min(set(run.paths) - set(made.paths))
    for extra, cause in ((f"{added};mug", "were added"), (f"{rows[0][0]};2-Jan", "2-Jan")):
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


def saved_labels(page, tmp_path):
    return [row[1] for row in save(page, "Control+s", tmp_path / "review.csv")[1:]]


def test_two_tabs_add_to_each_others_answers(run, open_page, tmp_path):
    made = bbda.review(run)
    first, second = open_page(made.page), open_page(made.page)
    answer_truly(first, made.paths[:20])
    second.locator("#progress", has_text="20 of 60 answered").wait_for()
    second.keyboard.press("Space")
    second.keyboard.press("0")
    first.locator("#steps button").nth(1).click()
    first.locator("#none.chosen").wait_for()
    expected = [path.split("/")[0] for path in made.paths[:20]]
    expected[1] = "(none of these)"
    assert saved_labels(second, tmp_path) == expected + [""] * 40


@pytest.mark.parametrize("button", ["#suggested button", "#classes button", "#none", "#skip"])
def test_a_double_click_answers_one_image(run, open_page, button):
    page = open_page(bbda.review(run).page)
    page.locator(button).first.dblclick()
    assert page.inner_text("#progress").startswith("Image 2 of")


def test_the_search_finds_unknown_and_an_empty_one_answers_nothing(run, open_page, tmp_path):
    page = open_page(bbda.review(run).page)
    for key in ("m", "Backspace", "Space", "Enter", "_", "Enter", "Escape"):
        page.keyboard.press(key)
    page.keyboard.type("unkn\nnone\n")
    assert saved_labels(page, tmp_path)[:4] == ["", "(none of these)", "(none of these)", ""]


@pytest.mark.parametrize(("classes", "keys"), [("0179", "1-07"), (["1", "10", "7"], "1\n-10\n7\n")])
def test_a_digit_gives_the_class_that_it_spells(open_page, tmp_path, classes, keys):
    page = open_page(bbda.review(make_run(tmp_path, *[[2] * 4] * 3, classes)).page)
    page.keyboard.type(keys)
    third = "0" if "0" in classes else "10"
    assert saved_labels(page, tmp_path) == ["1", "(none of these)", third, "7"]


def test_space_skips_after_a_click_on_save(run, open_page):
    page = open_page(bbda.review(run).page)
    page.click("#save")
    page.keyboard.press("Space")
    assert page.inner_text("#progress").startswith("Image 2 of")


def test_a_phone_shows_every_answer_and_can_go_back(run, open_page):
    page = open_page(bbda.review(run).page)
    page.set_viewport_size({"width": 390, "height": 750})
    page.click("#none")
    page.click("#back")
    assert page.locator("#none.chosen").is_visible()
    assert page.evaluate("skip.getBoundingClientRect().bottom") < 750
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_last_screen_prints_a_command_that_works(cli, open_page, tmp_path, monkeypatch):
    run = improved_run(tmp_path / "it's a run", universal=True)
    earlier = improved_run(tmp_path / "earlier")
    made = bbda.review(run, count=2, against=earlier, unknown_threshold=0.1)
    page = open_page(made.page)
    page.keyboard.type("00")
    save(page, "Enter", tmp_path / "review.csv")
    monkeypatch.chdir(tmp_path)
    result = cli(*shlex.split(page.inner_text("#done code"))[1:], "--json").json
    assert (result["coverage"], result["tally"]["wins"]) == ("review", 2)


def test_an_agreement_looks_like_a_disagreement(open_page, tmp_path):
    page = open_page(bbda.review(make_run(tmp_path, [2, 1], [2, 1], [2, 0])).page)
    for _ in range(2):
        suggested = [text[2:] for text in page.locator("#suggested button").all_inner_texts()]
        assert len(suggested) == 2 and suggested == sorted(suggested)
        page.keyboard.press("Space")


def test_it_says_when_there_is_nothing_to_show_and_overwrites_nothing(cli, run, tmp_path):
    outcome = cli("review", make_run(tmp_path / "a", [0], [0], [0], taught=[0]).folder)
    assert outcome.exit_code == 2 and "taught" in outcome.stderr
    outcome = cli("review", make_run(tmp_path / "b", [0], [0], [1], files=False).folder)
    assert outcome.exit_code == 2 and "--out review.csv" in outcome.stderr
    (tmp_path / "mine.html").write_text("mine")
    assert cli("review", run.folder, "--out", tmp_path / "mine.html").exit_code == 2
    assert (tmp_path / "mine.html").read_text() == "mine"
