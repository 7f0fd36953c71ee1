"""The lowest confidence above which a wanted precision holds, from a sample of labels.

Each candidate threshold gets the one-sided binomial test that the predictions above it are wrong
less often than allowed. Trying many thresholds gives luck many chances, so each must pass at a
stricter level than 1 - ASSURANCE. That level comes from simulating the worst case, in which every
threshold just misses the precision (Westfall and Young's minP). Nothing is assumed about how
accuracy varies with confidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from bbda.errors import InputError
from bbda.evaluation.sample import Sample
from bbda.predictions import Predictions

ASSURANCE = 0.9

_CANDIDATES = 40  # evenly spaced, and as many again at equal ratios
_SIMULATIONS = 10_000
_TYPICAL_LEVEL = 0.04  # about what `_level` gives, for a forecast that needs no simulation
_GROWTHS = np.geomspace(1.1, 1_000, 150)  # the factors by which a forecast enlarges the sample


def parse_precision(precision: str | float) -> float:
    """From `95%`, `95` or `0.95`."""
    text = str(precision).strip()
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if share > 1 or text.endswith("%"):
        share = round(share / 100, 10)
    if not 0.5 <= share < 1:
        raise InputError(
            f"--precision must be at least 50% and under 100%, such as 95%, not {precision!r}."
        )
    return share


@dataclass(frozen=True, eq=False)
class GradedSample:
    """A model's confidence, and whether it was right, for each of the sample's `rows`."""

    sample: Sample
    confidence: np.ndarray
    correct: np.ndarray

    @classmethod
    def of(cls, model: Predictions, truth: np.ndarray, sample: Sample) -> Self:
        rows = sample.rows
        return cls(sample, model.confidence[rows], model.class_indices[rows] == truth[rows])


def lowest_threshold(graded: Sequence[GradedSample], precision: float) -> float | None:
    """The lowest threshold that passes on every sample, or None. The first gives candidates."""
    # Fewer labels than this prove nothing even if all are right.
    fewest, count = math.ceil(math.log(1 - ASSURANCE) / math.log(precision)), len(graded[0].correct)
    if count < fewest:
        return None
    spacings = (space(fewest, count, _CANDIDATES) for space in (np.linspace, np.geomspace))
    sizes = np.unique(np.concatenate(list(spacings)).round().astype(int))
    thresholds = _accepting(graded[0], sizes)
    right, wrong, variance = _counts(graded, thresholds)
    p_values = _p_values(right, wrong, variance, precision).max(axis=0)
    passed = thresholds[p_values < _level(tuple(sizes.tolist()), precision)]
    return float(passed.min()) if len(passed) else None


def labels_needed(graded: Sequence[GradedSample], precision: float) -> int | None:
    """Roughly how many more labels would let a threshold pass; None if these give no hope.

    New labels are expected to be wrong as often as those so far, pulled towards half the allowed
    rate, since a short run without a mistake does not mean that there are none.
    """
    sizes = np.unique(np.geomspace(1, len(graded[0].correct), _CANDIDATES).round().astype(int))
    right, wrong, variance = _counts(graded, _accepting(graded[0], sizes))
    seen, growth = right + wrong, _GROWTHS[:, None, None]
    new_wrong = (growth - 1) * seen * (wrong + 0.5) / (seen + 1 / (1 - precision))
    wrong, variance = wrong + new_wrong, variance + new_wrong
    p_values = _p_values(growth * seen - wrong, wrong, variance, precision).max(axis=1)
    is_enough = (p_values < _TYPICAL_LEVEL).any(axis=1)
    if not is_enough.any():
        return None
    return 10 * math.ceil(len(graded[0].correct) * (_GROWTHS[is_enough.argmax()] - 1) / 10)


def _accepting(graded: GradedSample, sizes: np.ndarray) -> np.ndarray:
    """The thresholds that accept the `sizes` most confident labelled images, and their ties."""
    return np.sort(graded.confidence)[-sizes]


def _counts(graded: Sequence[GradedSample], thresholds: np.ndarray) -> np.ndarray:
    """(3, samples, thresholds): of the accepted labelled images, the weight of the right ones, of
    the wrong ones, and the wrong ones' squared weight."""
    counts = []
    for one in graded:
        order, weights = np.argsort(-one.confidence), one.sample.weights
        wrong = weights * ~one.correct
        totals = np.stack([weights - wrong, wrong, wrong**2])[:, order].cumsum(axis=1)
        accepted = np.searchsorted(-one.confidence[order], -thresholds, "right")
        counts.append(np.where(accepted > 0, totals[:, accepted - 1], 0))
    return np.stack(counts, axis=1)


def _p_values(
    right: np.ndarray, wrong: np.ndarray, wrong_variance: np.ndarray, precision: float
) -> np.ndarray:
    """With equal weights, the chance of so few mistakes if the precision were only just met.

    For unequal weights this follows Fay and Feuer's interval for weighted counts: add one mistake
    of the greatest weight, and rescale the counts so that the mistakes' variance is their mean.
    """
    from scipy.special import betainc

    scale = (wrong + 1) / (wrong_variance + 1)
    return betainc(np.maximum(scale * right, 1e-9), scale * (wrong + 1), precision)


@lru_cache(maxsize=16)
def _level(sizes: tuple[int, ...], precision: float) -> float:
    """The p-value under which a model that just misses `precision` falls one time in ten."""
    added = np.diff(sizes, prepend=0)
    random = np.random.default_rng(0)
    wrong = random.binomial(added, 1 - precision, (_SIMULATIONS, len(sizes))).cumsum(axis=1)
    luckiest = _p_values(np.array(sizes) - wrong, wrong, wrong, precision).min(axis=1)
    return min(float(np.quantile(luckiest, 1 - ASSURANCE, method="lower")), 1 - ASSURANCE)
