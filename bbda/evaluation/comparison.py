"""Scoring the classifiers side by side, as far as the way the labels were chosen allows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bbda.errors import InputError
from bbda.evaluation.automation import Automation, find_automation
from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.draws import Draw, draw_of, post_stratified
from bbda.evaluation.metrics import Metrics, measure
from bbda.evaluation.new_images import accuracy_as_new
from bbda.evaluation.notes import scope_notes, verdict_notes
from bbda.evaluation.results import Evaluation, LabelCoverage
from bbda.evaluation.review_plan import ReviewPlan
from bbda.evaluation.strata import disagreeing
from bbda.evaluation.verdict import estimate_gain
from bbda.files.label_files import read_label_file
from bbda.files.tables import TableSource
from bbda.images.labels import Truth, read_truth
from bbda.predictions import Predictions


class OnlyTaughtImages(InputError):
    """Every labelled image taught the model."""


_COVERAGE: dict[Draw, LabelCoverage] = {
    Draw.ALL: "full",
    Draw.REVIEW: "review",
    Draw.REVIEW_OF_DISAGREEMENTS: "review",
}


def read_labels_for(
    classifiers: Classifiers, labels: TableSource | None, class_list: Sequence[str] = ()
) -> Truth:
    """The true labels of the classifiers' images, from `labels` or else from class folders."""
    adapted = classifiers.adapted
    try:
        return read_truth(
            labels,
            adapted.paths,
            adapted.classes,
            classifiers.root,
            digests=classifiers.digests,
            class_list=class_list or classifiers.run.record["settings"].get("classes") or (),
            is_closed_set=adapted.unknown_threshold is None,
        )
    except InputError:
        # Another run's review fails on its paths or classes. Name the real cause instead.
        if labels is not None:
            ReviewPlan(classifiers).refuse_other_reviews(read_label_file(labels).review_marks)
        raise


def compare(
    classifiers: Classifiers,
    truth: Truth,
    assume_random: bool = False,
    precision: float | None = None,
) -> Evaluation:
    """With `precision`, it also seeks the confidence from which that precision holds."""
    adapted, baseline, eligible = classifiers.adapted, classifiers.baseline, ~classifiers.taught
    labels, labelled = truth.class_indices, truth.labelled & eligible
    if not labelled.any():
        raise OnlyTaughtImages(
            f"All {truth.labelled.sum():,} labelled images taught the model, so they cannot show "
            "how accurate it is. Label others with `bbda review`, or score others with --data."
        )
    draw, as_drawn = draw_of(classifiers, truth, assume_random)
    labelled &= as_drawn.has_label

    # Disagreements are the hard images: a score on them alone says nothing about the folder.
    is_hard = disagreeing(adapted, baseline)
    is_biased = draw is not Draw.ALL and is_hard[labelled].all() and not is_hard[eligible].all()
    sample = as_drawn
    if draw is Draw.RANDOM and not is_biased and not classifiers.is_source_asked_now:
        sample = post_stratified(adapted, baseline, eligible, labelled)
    is_random = draw is not Draw.UNSTATED and not classifiers.is_training_set

    def metrics(predictions: Predictions | None, within: np.ndarray = eligible) -> Metrics | None:
        if predictions is None or is_biased:
            return None
        # A review is drawn by confidence, and is too small to judge that confidence as well.
        options = {"is_random": is_random, "judges_confidence": draw is not Draw.REVIEW}
        return measure(predictions, labels, sample.within(within), **options)

    answered, is_typical = classifiers.source.answered, is_random and not is_biased
    on_new_images = accuracy_as_new(classifiers, labels, sample) if is_typical else None
    new_accuracy, new_interval = on_new_images or (None, None)
    evaluation = Evaluation(
        coverage=_COVERAGE.get(draw, "partial"),
        images=len(adapted),
        taught=int(classifiers.taught.sum()),
        labelled=int(labelled.sum()),
        left_out=int((truth.labelled & classifiers.taught).sum()),
        unknown_threshold=adapted.unknown_threshold,
        adapted=metrics(adapted),
        new_images_accuracy=new_accuracy,
        new_images_accuracy_interval=new_interval,
        source=metrics(classifiers.source),
        adapted_on_answered=None if answered[labelled].all() else metrics(adapted, answered),
        earlier=metrics(classifiers.earlier),
        gain=estimate_gain(adapted, baseline, labels, sample, is_random),
    )
    automation = None
    if precision is not None:
        automation = Automation(precision=precision, is_random=False)
        if is_typical:
            automation = find_automation(classifiers, labels, as_drawn, precision)
    notes = scope_notes(evaluation, classifiers, truth, draw)
    notes += verdict_notes(evaluation, classifiers)
    return replace(evaluation, automation=automation, notes=notes)
