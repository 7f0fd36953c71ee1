"""Whether the adapted model beats the source: the gain in accuracy, with a 95% interval.

Where two classifiers agree, both are right or both are wrong. So the gain is (wins - losses) over
the number of images, where a win is a disagreement on which the adapted model alone is right.
"""

import math
from dataclasses import dataclass
from typing import Literal

_Z = 1.959964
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
    """Adapted minus source accuracy. There is no estimate from labels of unknown origin."""

    estimate: float | None
    low: float
    high: float
    tally: Tally

    @property
    def verdict(self) -> Literal["better", "worse", "undecided"]:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "undecided"


def estimate_gain(tally: Tally, is_random_sample: bool) -> Gain:
    """The gain over all of `tally.images`.

    Unless the labelled disagreements are a random sample, nothing is assumed about the others:
    the interval's low end counts them all as losses, and its high end as wins.
    """
    wins, losses, unlabelled = tally.wins, tally.losses, tally.disagreements - tally.labelled
    if is_random_sample and unlabelled and tally.labelled:
        share = tally.disagreements / tally.images
        low, high = paired_interval(wins, losses, tally.labelled)
        return Gain(share * (wins - losses) / tally.labelled, share * low, share * high, tally)
    low = paired_interval(wins, losses + unlabelled, tally.images)[0]
    high = paired_interval(wins + unlabelled, losses, tally.images)[1]
    return Gain(None if unlabelled else (wins - losses) / tally.images, low, high, tally)


def paired_interval(wins: int, losses: int, pairs: int) -> tuple[float, float]:
    """Tango's score interval (1998) for P(win) - P(loss), with a continuity correction.

    Unlike the normal approximation it keeps its coverage when nearly every pair is a win, which is
    the usual case here.
    """
    return -_upper_limit(losses, wins, pairs), _upper_limit(wins, losses, pairs)


def _upper_limit(wins: int, losses: int, pairs: int) -> float:
    inside, outside = (wins - losses) / pairs, 1.0
    for _ in range(_BISECTIONS):
        gain = (inside + outside) / 2
        # The likeliest P(loss), given this gain, is the larger root of a quadratic.
        linear = (2 * pairs - wins + losses) * gain - wins - losses
        discriminant = linear**2 + 8 * pairs * losses * gain * (1 - gain)
        loss_rate = (math.sqrt(max(discriminant, 0)) - linear) / (4 * pairs)
        deviation = math.sqrt(max(pairs * (2 * loss_rate + gain * (1 - gain)), 0))
        if pairs * gain - (wins - losses) - 0.5 <= _Z * deviation:
            inside = gain
        else:
            outside = gain
    return outside
