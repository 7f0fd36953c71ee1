"""How the labelled images were chosen, which decides how much weight each label gets."""

from enum import Enum, auto

import numpy as np

from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.review_plan import ReviewPlan
from bbda.evaluation.sample import Sample
from bbda.evaluation.strata import REVIEW_STRATA, stratify
from bbda.images.labels import Truth
from bbda.predictions import Predictions

_LABELS_A_STRATUM = 10  # with fewer, a random sample's uneven counts cost more than strata gain


class Draw(Enum):
    ALL = auto()
    REVIEW = auto()
    REVIEW_OF_DISAGREEMENTS = auto()
    """A review that bbda 0.1.0 saved."""
    RANDOM = auto()
    """The user's own sample, with `--assume-random`."""
    UNSTATED = auto()


def post_stratified(
    adapted: Predictions, baseline: Predictions, eligible: np.ndarray, labelled: np.ndarray
) -> Sample:
    """A plain random sample, reweighted to undo its chance surplus of easy or of hard images."""
    count = min(REVIEW_STRATA, int(labelled.sum()) // _LABELS_A_STRATUM)
    if count < 2:
        return Sample.plain(eligible, labelled)
    return Sample(stratify(adapted, baseline, eligible, count).of_image, labelled)


def draw_of(classifiers: Classifiers, truth: Truth, assume_random: bool) -> tuple[Draw, Sample]:
    """How the labelled images were chosen, and the sample with the weights that follow from it."""
    plan, eligible = ReviewPlan(classifiers), ~classifiers.taught
    plan.refuse_other_reviews(truth.review_marks)
    plain, is_complete = Sample.plain(eligible, truth.labelled), truth.labelled[eligible].all()
    if truth.review_marks or not is_complete:
        if plan.is_review_of_disagreements(truth):
            return Draw.REVIEW_OF_DISAGREEMENTS, plain
        if (drawn := plan.drawn(truth)) is not None:
            return Draw.REVIEW, Sample(plan.strata.of_image, truth.labelled & drawn)
    return Draw.ALL if is_complete else Draw.RANDOM if assume_random else Draw.UNSTATED, plain
