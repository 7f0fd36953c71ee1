"""Whether the adapted model beats a baseline: the gain in accuracy, with a 95% interval.

Where two classifiers agree, both are right or both are wrong. So the gain is (wins - losses) over
the number of images, where a win is a disagreement on which the adapted model alone is right.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bbda.evaluation.sample import Z_95, Sample
from bbda.evaluation.strata import LEFT_OUT, disagreeing
from bbda.predictions import Predictions

_BISECTIONS = 40


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Counts over the images that both classifiers answered."""

    images: int
    disagreements: int
    labelled: int
    """The disagreements that have a label."""
    wins: int
    losses: int


@dataclass(frozen=True)
class Gain:
    """Adapted minus baseline accuracy. There is no estimate from labels of unknown origin."""

    estimate: float | None
    low: float
    high: float
    tally: Tally

    @property
    def verdict(self) -> Literal["better", "worse", "undecided"]:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "undecided"


def estimate_gain(
    adapted: Predictions, baseline: Predictions, truth: np.ndarray, sample: Sample, is_random: bool
) -> Gain | None:
    """The gain over all the images of `sample` that the baseline answered; None if there are none.

    Unless the labelled disagreements are a random sample, nothing is assumed about the others:
    the interval's low end counts them all as losses, and its high end as wins.
    """
    images = int((baseline.answered & (sample.strata != LEFT_OUT)).sum())
    if not images:
        return None
    # Labels of unequal weight make finer steps, which need less of a correction.
    continuity = 0.25 if len(sample.stratum_sizes) > 1 else 0.5
    sample = sample.within(disagreeing(adapted, baseline))
    won, lost = (
        one.class_indices[sample.rows] == truth[sample.rows] for one in (adapted, baseline)
    )
    tally = Tally(
        images=images,
        disagreements=int(sample.stratum_sizes.sum()),
        labelled=len(sample.rows),
        wins=int(won.sum()),
        losses=int(lost.sum()),
    )
    wins, losses, unlabelled = tally.wins, tally.losses, tally.disagreements - tally.labelled
    if is_random and unlabelled and tally.labelled:
        size = sample.effective_size(won.astype(int) - lost, outcomes=(-1, 0, 1))
        win_rate, loss_rate = sample.share(won), sample.share(lost)
        low, high = paired_interval(size * win_rate, size * loss_rate, size, continuity)
        share = tally.disagreements / images
        return Gain(share * (win_rate - loss_rate), share * low, share * high, tally)
    low = paired_interval(wins, losses + unlabelled, images)[0]
    high = paired_interval(wins + unlabelled, losses, images)[1]
    return Gain(None if unlabelled else (wins - losses) / images, low, high, tally)


def paired_interval(
    wins: float, losses: float, pairs: float, continuity: float = 0.5
) -> tuple[float, float]:
    """Tango's score interval (1998) for P(win) - P(loss), with a continuity correction.

    Unlike the normal approximation it keeps its coverage when nearly every pair is a win, which is
    the usual case here.
    """
    low = -_upper_limit(losses, wins, pairs, continuity)
    return low, _upper_limit(wins, losses, pairs, continuity)


def _upper_limit(wins: float, losses: float, pairs: float, continuity: float) -> float:
    inside, outside = (wins - losses) / pairs, 1.0
    for _ in range(_BISECTIONS):
        gain = (inside + outside) / 2
        # The likeliest P(loss), given this gain, is the larger root of a quadratic.
        linear = (2 * pairs - wins + losses) * gain - wins - losses
        discriminant = linear**2 + 8 * pairs * losses * gain * (1 - gain)
        loss_rate = (math.sqrt(max(discriminant, 0)) - linear) / (4 * pairs)
        deviation = math.sqrt(max(pairs * (2 * loss_rate + gain * (1 - gain)), 0))
        if pairs * gain - (wins - losses) - continuity <= Z_95 * deviation:
            inside = gain
        else:
            outside = gain
    return outside
