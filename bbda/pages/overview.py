"""The report's first screen: what someone who must decide on the model needs to know."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bbda.evaluation.acceptance import Acceptance
from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.commands import Commands
from bbda.evaluation.results import Evaluation
from bbda.evaluation.review_plan import USUAL_REVIEW
from bbda.pages.review import SAVED_REVIEW

USUAL_PRECISION = 0.95
"""What the report tries for, unless `eval --precision` has kept a threshold for another."""

_WEAKEST_SHOWN = 3
_MIN_CLASS_IMAGES = 5  # with fewer, the weakest classes would be the unluckiest


@dataclass(frozen=True)
class WeakClasses:
    is_measured: bool
    """Whether the figures are accuracies from labels, or only the model's mean confidence."""
    rows: list[tuple[str, float, int]]
    """Each class's name, figure and number of images, weakest first."""


@dataclass(frozen=True)
class NextStep:
    advice: str
    commands: list[str]


def weakest_classes(classifiers: Classifiers, evaluation: Evaluation | None) -> WeakClasses:
    """By accuracy, if the labels measure it for most classes that they meet."""
    if evaluation and (metrics := evaluation.adapted):
        sizes = metrics.per_class_images
        rows = [(name, share, sizes[name]) for name, share in metrics.per_class_accuracy.items()]
        if 2 * len(enough := _large(rows)) > len(rows):
            return WeakClasses(True, _weakest([row for row in enough if row[1] < 1]))
    adapted, kept = classifiers.adapted, ~classifiers.taught
    labels, names = adapted.class_indices[kept], adapted.label_names
    counts, totals = np.bincount(labels), np.bincount(labels, adapted.confidence[kept])
    rows = [(names[at], totals[at] / counts[at], counts[at]) for at in np.flatnonzero(counts)]
    return WeakClasses(False, _weakest(_large(rows) or rows))


def next_step(
    classifiers: Classifiers,
    evaluation: Evaluation | None,
    kept: Acceptance | None,
    commands: Commands,
    label_options: list[str | Path],
    has_pictures: bool,
) -> NextStep:
    """`kept` is the run's stored threshold, and `label_options` those that gave `evaluation`."""

    def reviewing(advice: str, *options: str | int) -> NextStep:
        table = () if has_pictures else ("--out", SAVED_REVIEW)
        return NextStep(
            f"{advice} The first command writes a {'page' if has_pictures else 'table'} to fill "
            f"in. Save it as {SAVED_REVIEW} in the folder where you run bbda. The second then "
            "updates this report.",
            [
                commands.line("review", *options, *table),
                commands.line("report", "--labels", SAVED_REVIEW),
            ],
        )

    def teaching(reason: str) -> NextStep:
        advice = f"{reason} Teach the model by labelling the images that it would learn most from."
        return NextStep(advice, [commands.line("label")])

    automation = evaluation.automation if evaluation else None
    if classifiers.is_training_set:
        return NextStep("Score the model on other labelled images, with eval's option --data.", [])
    if evaluation and evaluation.verdict == "worse":
        return teaching("Keep using the source for now.")
    if kept:
        advice = "Put the model to work. Each answer says whether it can be accepted as it is."
        return NextStep(advice, [commands.line("serve")])
    if classifiers.taught.all():
        return NextStep(
            "Every image taught the model. Score others, with eval's option --data.", []
        )
    if automation is None or not automation.is_random:
        return reviewing(f"Measure the accuracy by labelling {USUAL_REVIEW} images.")
    if automation.acceptance:
        return NextStep(
            "Keep the threshold, so that each answer says whether it can be accepted as it is.",
            [commands.line("eval", *label_options, "--precision", f"{USUAL_PRECISION:.0%}")],
        )
    if automation.review_count:
        advice = "Label more images, to find which answers need no check."
        return reviewing(advice, "--count", automation.review_count)
    return teaching("Too few answers can be accepted without a check.")


def _large(rows: list[tuple[str, float, int]]) -> list[tuple[str, float, int]]:
    return [row for row in rows if row[2] >= _MIN_CLASS_IMAGES]


def _weakest(rows: list[tuple[str, float, int]]) -> list[tuple[str, float, int]]:
    return sorted(rows, key=lambda row: row[1])[:_WEAKEST_SHOWN]
