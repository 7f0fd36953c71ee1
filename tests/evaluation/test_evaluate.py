import pytest

import bbda
from tests.evaluation.made_runs import make_run, write_labels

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


def test_a_review_gives_a_verdict_but_no_accuracy(cli, run, tmp_path):
    labels = write_labels(tmp_path / "review.csv", sorted(bbda.review(run).paths))
    result = cli("eval", run.folder, "--labels", labels, "--json").json
    assert (result["coverage"], result["verdict"]) == ("review", "better")
    assert result["gain_interval"][0] < TRUE_GAIN < result["gain_interval"][1]
    assert result["accuracy"] is result["source"]["accuracy"] is None
    assert "Mean class" not in cli("eval", run.folder, "--labels", labels).stdout


def test_a_longer_review_extends_a_shorter_one(run):
    short, whole = bbda.review(run, count=10), bbda.review(run, count=500)
    assert whole.paths[:10] == short.paths != [path for path in run.paths if path in short.paths]
    assert len(set(whole.paths)) == whole.disagreements == 115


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


def test_a_review_of_another_run_is_refused(cli, run, tmp_path):
    labels = tmp_path / "review.csv"
    labels.write_text(f"path,label,review\n{run.paths[0]},mug,sample-0123456789\n")
    outcome = cli("eval", run.folder, "--labels", labels)
    assert outcome.exit_code == 2 and "review of another run" in outcome.stderr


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
