import json

import numpy as np
import pytest

from bbda.evaluation.checks import label_free_checks
from bbda.evaluation.geometry import clusters, layout
from tests.evaluation.made_runs import features_of, predictions_of

CLASSES = [f"class{number}" for number in range(10)]
TRUTH = np.arange(300) % 10


def checks_of(adapted, source=TRUTH, truth=TRUTH, **options):
    both = (predictions_of(labels, CLASSES, **options) for labels in (adapted, source))
    checks = label_free_checks(*both, features_of(truth))
    json.dumps(checks, allow_nan=False)
    return checks


def test_a_sound_run_has_no_warning():
    checks = checks_of(TRUTH, np.where(np.arange(300) < 60, (TRUTH + 1) % 10, TRUTH))
    assert (checks["source_agreement"], checks["cluster_agreement"]) == (0.8, 1)
    assert checks["source_cluster_agreement"] < 0.8
    assert checks["warnings"] == [] and not checks["collapsed"]


@pytest.mark.parametrize("adapted", [TRUTH * 0, TRUTH % 2, TRUTH * 0 + 10])
def test_a_collapsed_run_says_so(adapted):
    checks = checks_of(adapted, universal=True)
    assert checks["collapsed"] and "collapsed" in checks["warnings"][0]


def test_a_folder_of_one_class_is_no_collapse():
    source = np.where(np.arange(300) < 30, TRUTH, 0)
    assert not checks_of(TRUTH * 0, source, TRUTH * 0)["collapsed"]


def test_vanished_and_swelled_classes_are_named():
    checks = checks_of(np.where(TRUTH < 3, 0, TRUTH))
    assert checks["vanished_classes"] == ["class1", "class2"]
    assert checks["swelled_classes"] == ["class0"]
    assert len(checks["warnings"]) == 2


def test_a_class_that_the_source_overused_has_not_vanished():
    assert checks_of(TRUTH, TRUTH * 0)["vanished_classes"] == []


def test_rejections_and_unanswered_images_raise_no_alarm():
    source = np.where(np.arange(300) < 30, TRUTH, -1)
    checks = checks_of(np.where(TRUTH < 4, 10, TRUTH), source, universal=True)
    assert checks["unknown_rate"] == 0.4 and checks["warnings"] == []


def test_rejecting_most_images_is_flagged():
    checks = checks_of(np.where(TRUTH < 8, 10, TRUTH), universal=True)
    assert "80% of the images are called unknown" in checks["warnings"][0]


def test_labels_that_ignore_the_features_are_flagged():
    shuffled = np.random.default_rng(0).permutation(TRUTH)
    assert "Similar images" in checks_of(shuffled, shuffled)["warnings"][0]


def test_one_unanswered_image():
    assert checks_of([0], [-1], np.array([0]))["source_agreement"] is None


def test_clusters_and_the_layout_keep_clumps_apart():
    features = features_of(TRUTH)
    found = sorted(sorted(set(TRUTH[rows])) for rows in clusters(features))
    assert found == [[label] for label in range(10)]
    plane = layout(features)
    distances = np.linalg.norm(plane[:, None] - plane, axis=2) + np.eye(300)
    assert (TRUTH[distances.argmin(axis=1)] == TRUTH).mean() > 0.98
