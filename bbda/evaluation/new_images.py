"""What labels for a run's own images say about new images like them.

A model scores too well on its own images for two reasons. First, it was adapted to them, so the
run's `unseen` answers are graded in its place. Second, the hardest images were often picked to
teach it and are missing from any sample, so the given labels are graded as well.
"""

import numpy as np

from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.sample import Sample
from bbda.evaluation.thresholds import GradedSample
from bbda.predictions import UNLABELLED


def _graded_as_new(
    classifiers: Classifiers, truth: np.ndarray, sample: Sample
) -> list[GradedSample]:
    """The unseen answers on `sample` and, if there are given labels, on those images as well.

    Callers go by the worst, so a given label can count against the model but never for it.
    """
    unseen, given = classifiers.unseen, classifiers.given_labels
    if unseen is None:
        return []
    graded = [GradedSample.of(unseen, truth, sample)]
    if given is not None and (is_given := given != UNLABELLED).any():
        strata = np.where(is_given, sample.strata.max() + 1, sample.strata)
        whole = Sample(strata, sample.has_label | is_given)
        graded.append(GradedSample.of(unseen, np.where(is_given, given, truth), whole))
    return graded


def graded_for_threshold(
    classifiers: Classifiers, truth: np.ndarray, sample: Sample
) -> list[GradedSample]:
    """A threshold marks new images and the run's own alike, so it must hold for both."""
    own = GradedSample.of(classifiers.adapted, truth, sample)
    return [*_graded_as_new(classifiers, truth, sample), own]


def accuracy_as_new(
    classifiers: Classifiers, truth: np.ndarray, sample: Sample
) -> tuple[float, tuple[float, float]] | None:
    """The accuracy to expect on new images and its 95% interval, if the run can tell."""
    graded = _graded_as_new(classifiers, truth, sample)
    estimates = [
        (one.sample.share(one.correct), one.sample.interval(one.correct)) for one in graded
    ]
    return min(estimates, default=None)
