import csv
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import bbda
from bbda.pages.report import write_report
from tests.evaluation.made_runs import (
    answer_table,
    answered_review,
    graded_run,
    improved_run,
    make_run,
    write_labels,
)


def sections(file):
    return set(re.findall(r'<section[^>]* id="([\w-]+)"', file.read_text()))


def test_every_part_is_drawn_offline_and_names_stay_text(cli, open_page, tmp_path):
    classes = ["<img src=x onerror=alert(1)>", '"><svg onload=alert(2)>', "{{ 猫 }}" + "w" * 100]
    truth = np.arange(100) % 5
    adapted = truth.clip(max=3)
    source = np.where(np.arange(100) < 40, 1, adapted)
    run = make_run(tmp_path, truth, adapted, source, classes, universal=True)
    assert cli("report", run.folder, "--json").json == {"report": str(run.folder / "report.html")}
    assert sections(run.folder / "report.html") == {
        *("verdict", "scores", "checks", "changed", "map", "counts"),
        *("per-class", "confusion", "unsure"),
        *("unknown-scores", "new-classes", "training"),
    }
    page = open_page(run.folder / "report.html")
    assert "Better than the source" in page.inner_text("#verdict")
    assert all(name in page.inner_text("#counts") for name in classes)
    groups = page.locator("#new-classes h3").all_inner_texts()
    assert groups == ["Group 1 20 images", "Group 2 20 images"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [24] * 64
    for width in (1366, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_scores_appear_only_with_labels_that_support_them(run, tmp_path):
    assert "95.0%" in bbda.report(run).read_text()
    assert "Mean class" not in write_report(run).read_text()
    page = bbda.report(run, write_labels(tmp_path / "review.csv", bbda.review(run).paths))
    assert "Better than the source" in page.read_text()
    assert "An estimate from 60 labels" in page.read_text() and "confusion" not in sections(page)


def test_the_next_steps_lead_from_no_labels_to_a_served_model(
    cli, open_page, tmp_path, monkeypatch
):
    run = graded_run(tmp_path / "a run", has_source=False, universal=True)
    monkeypatch.chdir(tmp_path)
    labels = write_labels(tmp_path / "one.csv", run.paths[:1])
    cli("report", run.folder, "--labels", labels, "--unknown-threshold", 0.7)
    commands = []
    while len(commands) < 10 and "serve" not in commands:
        page = open_page(run.folder / "report.html")
        for line in page.locator("#next code").all_inner_texts():
            _, command, *arguments = shlex.split(line)
            commands.append(command)
            assert arguments[-2:] == ["--unknown-threshold", "0.7"]
            assert command == "serve" or cli(command, *arguments).exit_code == 0
            if command == "review":
                answer_table(tmp_path / "review.csv")
            if command == "eval":
                bbda.report(run, "review.csv", unknown_threshold=0.7)
    assert commands[:3] == ["review", "report", "review"] and commands[-2:] == ["eval", "serve"]
    assert "at least 95% of those are right" in page.inner_text("#automated")
    page.set_viewport_size({"width": 1366, "height": 768})
    assert page.evaluate("next.getBoundingClientRect().bottom") < 768


def test_it_shows_the_teachers_and_the_doubted_labels(open_page, tmp_path):
    shares = {"mug": 0.9, "bike": 0.2}
    teachers = [
        {"name": "<api>", "kind": "source", "images": 3, "weight": 0.7, "by_class": shares},
        {"name": "mine.csv", "kind": "labels", "images": 1, "weight": None, "by_class": {}},
    ]
    doubted = [{"path": "bike/0001.png", "label": "bike", "likely": "mug"}]
    labels = {"file": "mine.csv", "count": 1, "doubted": doubted}
    run = make_run(tmp_path, *[[0, 1, 2]] * 3, taught=[1], teachers=teachers, labels=labels)
    page = open_page(write_report(run))
    text = page.inner_text("#teachers")
    assert all(part in text for part in ("<api>", "70%", "Most for mug (90%)", "Always believed"))
    assert "Labelled bike\nLooks like mug" in page.inner_text("#doubted")
    assert page.locator("#doubted img").count() == 1 and page.locator("#unsure img").count() == 2


def test_every_group_is_shown_and_listed(open_page, tmp_path):
    truth = np.arange(160) % 20
    source = np.where(np.arange(160) < 80, truth.clip(max=3), -1)
    run = make_run(tmp_path, truth, truth.clip(max=3), source, universal=True, files=False)
    page = open_page(write_report(run))
    assert page.locator("#new-classes h3").count() == 17
    assert page.locator(".legend li").all_inner_texts()[3:] == [
        "unknown",
        "the source was not asked",
    ]
    assert "4 → 4 (8)" in page.inner_text("#counts")
    with (run.folder / "groups.csv").open(newline="") as text:
        rows = list(csv.DictReader(text))
    assert len(rows) == 136 and len({(r["path"].split("/")[0], r["group"]) for r in rows}) == 17
    bbda.report(run, unknown_threshold=0.9)
    assert not (run.folder / "groups.csv").exists()


def test_a_collapse_heads_the_page(tmp_path):
    truth = np.arange(60) % 3
    run = make_run(tmp_path, truth, truth * 0, truth, files=False)
    assert "collapsed" in sections(write_report(run))


def test_a_second_report_needs_no_image_file(tmp_path):
    run = improved_run(tmp_path)
    first = write_report(run).read_text()
    shutil.rmtree(run.target_dir)
    assert write_report(run).read_text() == first and "data:image/jpeg" in first


def test_a_refresh_loads_no_scikit_learn_and_names_the_run_as_the_user_did(tmp_path):
    truth = np.arange(100) % 5
    run = make_run(tmp_path, truth, truth.clip(max=3), truth * 0, universal=True, files=False)
    review = answered_review(run, tmp_path / "review.csv")
    review.write_text(re.sub(r",other\d,", ",unknown,", review.read_text()))
    first = bbda.report(run, review).read_text()
    code = "import bbda, sys; bbda.report('run', 'review.csv'); sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (run.folder / "report.html").read_text() == first.replace(f"{tmp_path}/", "")


def test_a_file_replaced_since_the_run_is_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("BBDA_CACHE_DIR", str(tmp_path / "cache"))
    run = make_run(tmp_path, [0, 1], [0, 1], [0, 1])
    Image.new("RGB", (8, 8)).save(run.target_dir / run.paths[0])
    assert write_report(run).read_text().count("<img") == 1


@pytest.mark.parametrize("source", [[0], [-1], [3]])
@pytest.mark.parametrize("adapted", [[0], [3]])
def test_one_image(tmp_path, adapted, source):
    page = bbda.report(make_run(tmp_path, [0], adapted, source, universal=True))
    assert "map" in sections(page) and not re.search(r"\bnan\b", page.read_text())


def test_a_large_run_of_embeddings_stays_small(tmp_path):
    random, classes = np.random.default_rng(0), [f"class{number}" for number in range(1000)]
    truth, source = random.integers(1200, size=(2, 50_000))
    labels = truth.clip(max=1000), source.clip(max=1000)
    page = bbda.report(make_run(tmp_path, truth, *labels, classes, universal=True, files=False))
    assert page.stat().st_size < 1_000_000
    assert {"confusion", "new-classes"} <= sections(page) and "<img" not in page.read_text()
