"""Which predictions need no check at a wanted precision, and what to do with the rest."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbda.evaluation.acceptance import Acceptance
from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.new_images import graded_for_threshold
from bbda.evaluation.review_plan import MAX_REVIEW
from bbda.evaluation.sample import Sample
from bbda.evaluation.thresholds import ASSURANCE, labels_needed, lowest_threshold
from bbda.evaluation.verdict import Gain, estimate_gain

_ON_THE_REST = {
    "better": "The source would do worse on the rest",
    "worse": "The source would do better on the rest",
    "undecided": "The labels do not show whether the source would do better on the rest",
}


@dataclass(frozen=True, kw_only=True)
class Automation:
    """The answer to `eval --precision`."""

    precision: float
    is_random: bool = True
    """Without a random sample of labels there is no answer."""
    acceptance: Acceptance | None = None
    labels_needed: int | None = None
    """Roughly how many more, where these were too few."""
    review_count: int | None = None
    """The length of a review that has that many more, if there can be one."""
    gain_on_rest: Gain | None = None
    """The model's accuracy minus the source's, on the images that are not accepted."""

    def to_dict(self) -> dict[str, Any]:
        found, gain = self.acceptance, self.gain_on_rest
        return {
            "precision": self.precision,
            "assurance": ASSURANCE,
            "confidence": found and found.confidence,
            "coverage": found and found.coverage,
            "labels_needed": self.labels_needed,
            "verdict_on_rest": gain and gain.verdict,
            "gain_on_rest": gain and gain.estimate,
            "gain_on_rest_interval": gain and [gain.low, gain.high],
        }

    def describe(self) -> list[str]:
        wanted = f"{100 * self.precision:g}%"
        if self.acceptance:
            return [
                f"Accept predictions with a confidence of {self.acceptance.confidence:.7g} or "
                f"more: that is {self.acceptance.coverage:.1%} of the images, and with "
                f"{ASSURANCE:.0%} assurance at least {wanted} of them are right.",
                *self._describe_rest(),
            ]
        if not self.is_random:
            return [
                f"A promise of {wanted} precision needs a random sample of images that did not "
                "teach the model. Use `bbda review`, or --assume-random if these labels are one."
            ]
        refusal = f"These labels cannot promise {wanted} precision at any confidence."
        if self.labels_needed is None:
            return [
                f"{refusal} Even the most confident predictions are wrong too often. Ask for less, "
                "or improve the model with `bbda label`."
            ]
        advice = (
            f"Extend the sample, as with `bbda review --count {self.review_count}`."
            if self.review_count
            else "No review of these images is that long: label others for --data, ask for less, "
            "or improve the model with `bbda label`."
        )
        return [f"{refusal} It needs about {self.labels_needed:,} more labels. {advice}"]

    def _describe_rest(self) -> list[str]:
        if (gain := self.gain_on_rest) is None:
            return []
        return [
            f"{_ON_THE_REST[gain.verdict]}: there, the model's accuracy is {100 * gain.low:+.1f} "
            f"to {100 * gain.high:+.1f} points against the source's (95% interval)."
        ]


def find_automation(
    classifiers: Classifiers, truth: np.ndarray, sample: Sample, precision: float
) -> Automation:
    """`sample` must be weighted as it was drawn."""
    # Images are held back from a shrunk model at random, so their labels are still a sample.
    adapted, eligible = classifiers.adapted, ~classifiers.taught & ~classifiers.memorised
    sample = replace(sample, has_label=sample.has_label & eligible)
    if not len(rows := sample.rows):
        return Automation(precision=precision, is_random=False)
    graded = graded_for_threshold(classifiers, truth, sample)
    threshold = lowest_threshold(graded, precision)
    if threshold is None:
        needed, room = labels_needed(graded, precision), min(eligible.sum(), MAX_REVIEW)
        count = len(rows) + needed if needed and len(rows) + needed <= room else None
        return Automation(precision=precision, labels_needed=needed, review_count=count)
    is_accepted = adapted.confidence >= threshold
    acceptance = Acceptance(
        confidence=threshold,
        precision=precision,
        assurance=ASSURANCE,
        coverage=float(((classifiers.unseen or adapted).confidence >= threshold)[eligible].mean()),
        labelled=len(rows),
        unknown_threshold=adapted.unknown_threshold,
    )
    rest = sample.within(~is_accepted)
    gain = estimate_gain(adapted, classifiers.source, truth, rest, is_random=True)
    return Automation(precision=precision, acceptance=acceptance, gain_on_rest=gain)
