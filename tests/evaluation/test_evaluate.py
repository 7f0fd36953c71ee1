import numpy as np
import pytest

import bbda
from tests.evaluation.made_runs import answered_review, improved_run, make_run, write_labels

TRUE_GAIN = 85 / 300


def test_class_folders_give_both_scores_and_the_paired_interval(cli, run):
    result = cli("eval", run.folder, "--json").json
    assert result["accuracy"] == 0.95
    assert result["source"]["accuracy"] == pytest.approx(2 / 3)
    assert result["h_score"] is result["source"]["h_score"] is None
    assert (result["coverage"], result["verdict"]) == ("full", "better")
    assert result["gain"] == pytest.approx(TRUE_GAIN)
    assert result["gain_interval"] == pytest.approx([0.22, 0.345], abs=0.01)
    text = cli("eval", run.folder, "--per-class").stdout
    assert all(part in text for part in ("95.0%", "66.7%", "Verdict: better", "+28.3", "bike"))


def test_a_review_gives_both_accuracies_beside_the_verdict(cli, run, tmp_path):
    labels = write_labels(tmp_path / "review.csv", sorted(bbda.review(run).paths))
    result = cli("eval", run.folder, "--labels", labels, "--json").json
    assert (result["coverage"], result["verdict"]) == ("review", "better")
    assert result["gain_interval"][0] < TRUE_GAIN < result["gain_interval"][1]
    for scores, accuracy in ((result, 0.95), (result["source"], 2 / 3)):
        low, high = scores["accuracy_interval"]
        assert low < accuracy < high < low + 0.2
    assert result["gain"] == pytest.approx(result["accuracy"] - result["source"]["accuracy"])
    assert "estimates for 300 images" in cli("eval", run.folder, "--labels", labels).stdout


@pytest.mark.parametrize("mark", ["sample-854169b59d", ""])
def test_a_review_from_the_first_release_keeps_its_verdict(run, tmp_path, mark):
    # The sample and the interval are those that bbda 0.1.0 gives for this run.
    rows = [174, 51, 60, 249, 162, 177, 189, 45, 264, 64, 190, 231, 279, 294]
    lines = [f"{run.paths[row]},{run.paths[row].split('/')[0]},{mark}" for row in rows]
    (tmp_path / "review.csv").write_text("\n".join(["path,label,review", *lines]))
    evaluation = bbda.evaluate(run, labels=tmp_path / "review.csv", precision=0.9)
    assert (evaluation.coverage, evaluation.verdict) == ("review", "better")
    assert evaluation.to_dict()["gain_interval"] == pytest.approx([0.0619609, 0.3585409])
    assert evaluation.accuracy is None and not evaluation.automation.is_random


def test_only_a_random_sample_gives_an_interval(run, tmp_path):
    paths = np.random.default_rng(0).choice(run.paths, 80, replace=False)
    labels = write_labels(tmp_path / "labels.csv", paths)
    assert bbda.evaluate(run, labels=labels).accuracy_interval is None
    evaluation = bbda.evaluate(run, labels=labels, assume_random=True)
    assert evaluation.accuracy_interval[0] < 0.95 < evaluation.accuracy_interval[1]
    assert evaluation.source.accuracy_interval[0] < 2 / 3 < evaluation.source.accuracy_interval[1]


def test_images_that_taught_the_model_are_neither_scored_nor_reviewed(cli, tmp_path):
    truth, rows = np.arange(100) % 3, np.arange(100)
    adapted = np.where(rows < 70, truth, (truth + 1) % 3)
    run = make_run(tmp_path, truth, adapted, truth * 0, files=False, taught=range(40))
    result = cli("eval", run.folder, "--json").json
    assert (result["accuracy"], result["left_out"], result["labelled"]) == (0.5, 40, 60)
    assert (result["coverage"], result["tally"]["images"]) == ("full", 60)
    assert "taught the model: 40, 40 of them labelled" in cli("eval", run.folder).stdout
    assert set(bbda.review(run, tmp_path / "all.csv", count=100).paths) == set(run.paths[40:])
    taught = write_labels(tmp_path / "taught.csv", run.paths[:40])
    outcome = cli("eval", run.folder, "--labels", taught, "--assume-random")
    assert outcome.exit_code == 2 and "All 40 labelled images taught" in outcome.stderr


def test_a_run_without_a_source_is_reviewed_for_its_accuracy(tmp_path):
    truth = np.arange(200) % 3
    adapted = np.where(np.arange(200) % 10, truth, (truth + 1) % 3)
    run = make_run(tmp_path, truth, adapted, [-1] * 200, files=False, taught=[1], sources=[])
    evaluation = bbda.evaluate(run, labels=answered_review(run, tmp_path / "review.csv"))
    assert evaluation.verdict is evaluation.source is None
    assert evaluation.accuracy_interval[0] < 0.9 < evaluation.accuracy_interval[1]


def test_copies_of_a_reviewed_image_do_not_join_the_sample(tmp_path):
    copied = improved_run(tmp_path)
    copied.digests[:] = [copied.digests[row - row % 3] for row in range(300)]
    evaluation = bbda.evaluate(copied, labels=answered_review(copied, tmp_path / "review.csv"))
    assert (evaluation.coverage, evaluation.labelled) == ("review", 60)


def test_a_training_set_gives_no_estimate(tmp_path):
    run = make_run(tmp_path, [0, 1], [0, 1], [-1, -1], method="supervised", sources=[])
    evaluation = bbda.evaluate(run, precision=0.5)
    assert evaluation.accuracy == 1 and evaluation.accuracy_interval is None
    assert not evaluation.automation.is_random and "was trained on" in evaluation.notes[0]


def test_a_longer_review_extends_a_shorter_one(run):
    short, whole = bbda.review(run, count=10), bbda.review(run, count=500)
    assert whole.paths[:10] == short.paths != [path for path in run.paths if path in short.paths]
    assert (len(set(whole.paths)), whole.disagreements) == (300, 115)


def test_a_filled_in_table_is_extended_and_never_replaced(run, tmp_path):
    file = answered_review(run, tmp_path / "review.csv", count=20)
    header, *answers = file.read_text().splitlines()
    file.write_text("\n".join([f"note,{header}", *(f"é,{line}" for line in sorted(answers))]))
    before = file.read_text()
    for options in ({"count": 20}, {"count": 50, "unknown_threshold": 0.1}):
        with pytest.raises(bbda.InputError, match="already exists"):
            bbda.review(run, file, **options)
    paths = bbda.review(run, file, count=50).paths
    assert file.read_text().startswith(before)
    assert [line.split(",")[1] for line in file.read_text().splitlines()[21:]] == paths[20:]
    evaluation = bbda.evaluate(run, labels=file)
    assert (evaluation.coverage, evaluation.labelled) == ("review", 20)
    file.write_text(f"My review\n{before}")
    with pytest.raises(bbda.InputError, match="first line the header"):
        bbda.review(run, file, count=50)


def test_chosen_disagreements_are_not_passed_off_as_random(run, tmp_path):
    labels = write_labels(tmp_path / "wins.csv", run.paths[:120:3])
    evaluation = bbda.evaluate(run, labels=labels)
    assert (evaluation.coverage, evaluation.verdict) == ("partial", "undecided")
    assert evaluation.accuracy is evaluation.gain.estimate is None
    assert bbda.evaluate(run, labels=labels, assume_random=True).verdict == "better"


def test_partial_labels_score_only_their_images_and_say_so(run, tmp_path):
    evaluation = bbda.evaluate(run, labels=write_labels(tmp_path / "some.csv", run.paths[:21]))
    assert (evaluation.adapted.images, evaluation.accuracy) == (21, 20 / 21)
    assert evaluation.gain.estimate is None
    assert "only the 21 labelled images of 300" in evaluation.notes[0]


def test_another_review_is_refused_for_the_true_reason(cli, run, tmp_path):
    other = make_run(tmp_path, [0, 1], [0, 1], [0, 0], ["cat", "dog"], finished_at="2027-02-02")
    old = tmp_path / "old.csv"
    old.write_text("path,label,review\ncat/1.png,cat,sample-0123456789\n")
    for labels, cause in (
        (answered_review(other, tmp_path / "other.csv"), "review of another run"),
        (old, "review of another run"),
        (answered_review(run, tmp_path / "own.csv", unknown_threshold=0.1), "--unknown-threshold"),
    ):
        outcome = cli("eval", run.folder, "--labels", labels)
        assert outcome.exit_code == 2 and cause in outcome.stderr
    assert "another run" not in outcome.stderr


def test_unanswered_images_count_for_the_model_but_not_in_the_comparison(tmp_path):
    run = make_run(tmp_path, [0, 1, 2, 2], [0, 1, 2, 0], [0, 0, -1, -1], files=False)
    result = bbda.evaluate(run).to_dict()
    assert (result["accuracy"], result["source"]["accuracy"]) == (0.75, 0.5)
    assert (result["adapted_on_answered"]["accuracy"], result["gain"]) == (1, 0.5)


def test_the_threshold_moves_the_model_and_not_the_source(cli, tmp_path):
    run = make_run(tmp_path, [0, 1, 3, 4], [0, 1, 3, 3], [0, 1, 3, 0], universal=True, files=False)
    assert cli("eval", run.folder, "--json").json["h_score"] == 1
    result = cli("eval", run.folder, "--unknown-threshold", 0.9, "--json").json
    assert (result["h_score"], result["source"]["h_score"]) == (0, pytest.approx(2 / 3))
    assert cli("eval", run.folder, "--unknown-threshold", 2).exit_code == 2


@pytest.mark.parametrize("paths", [["1.png", "2.png"], ["may/1.png", "june/2.png"]])
def test_without_class_folders_it_points_to_review(cli, tmp_path, paths):
    outcome = cli("eval", make_run(tmp_path, [0, 1], [0, 1], [0, 0], paths=paths).folder)
    assert outcome.exit_code == 2 and "bbda review" in outcome.stderr
