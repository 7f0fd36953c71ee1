"""Estimating a share, such as an accuracy, from labelled images that were drawn at random."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bbda.evaluation.strata import LEFT_OUT

Z_95 = 1.959964

# Each stratum's variance counts this many more images, with the share of the whole sample. Without
# them, a stratum in which no mistake happened to be seen would claim to be certain.
_PRIOR_IMAGES = 1.0
# In images. With the usual half, the interval is as wide as an exact one and covers about 97%.
_CONTINUITY = 0.15


@dataclass(frozen=True, eq=False)
class Sample:
    """Within each stratum, every image had the same chance to be labelled."""

    strata: np.ndarray
    """(n,) a stratum, or LEFT_OUT."""
    has_label: np.ndarray
    """(n,) bool."""

    @classmethod
    def plain(cls, eligible: np.ndarray, has_label: np.ndarray) -> Self:
        return cls(np.where(eligible, 0, LEFT_OUT), has_label)

    def within(self, kept: np.ndarray) -> Self:
        """The sample of the images where `kept` (n,) is true, which must not depend on labels."""
        return replace(self, strata=np.where(kept, self.strata, LEFT_OUT))

    @cached_property
    def rows(self) -> np.ndarray:
        """The positions of the labelled images."""
        return np.flatnonzero(self.has_label & (self.strata != LEFT_OUT))

    @cached_property
    def stratum_sizes(self) -> np.ndarray:
        return np.bincount(self.strata[self.strata != LEFT_OUT])

    @cached_property
    def _stratum_weights(self) -> np.ndarray:
        """How many images one label stands for in each stratum, as a share of the most."""
        images = self.stratum_sizes / self._totals().clip(min=1)
        return images / images.max()

    @property
    def weights(self) -> np.ndarray:
        """The weight of each of `rows`."""
        return self._stratum_weights[self.strata[self.rows]]

    def share(self, flags: np.ndarray) -> float:
        """The estimated share of all the images for which `flags`, one for each of `rows`, hold."""
        return float(np.average(flags, weights=self.weights))

    def interval(self, flags: np.ndarray) -> tuple[float, float]:
        """Wilson's 95% interval for `share`, at the effective size."""
        estimate, size = self.share(flags), self.effective_size(flags, outcomes=(0, 1))
        return 1 - _wilson_upper(1 - estimate, size), _wilson_upper(estimate, size)

    def effective_size(self, values: np.ndarray, outcomes: tuple[int, ...]) -> float:
        """The size of a plain random sample that would give the mean of `values` as precisely.

        There is a value for each of `rows`, and it is one of `outcomes`.
        """
        labelled, count, levels = self._totals(), len(self.rows), np.array(outcomes)
        seen = labelled > 0
        parts = self.stratum_sizes[seen] / self.stratum_sizes[seen].sum()
        tallies = np.column_stack([self._totals(values == level)[seen] for level in outcomes])
        overall = (count * parts @ (tallies / labelled[seen, None]) + 1) / (count + len(outcomes))
        chances = (tallies + _PRIOR_IMAGES * overall) / (labelled[seen, None] + _PRIOR_IMAGES)
        means, squares = chances @ levels, chances @ levels**2
        variance = parts**2 @ ((squares - means**2) / labelled[seen])
        plain_variance = parts @ squares - (parts @ means) ** 2
        # Strata with no label are taken to be like the rest, with the doubt of a single label.
        unsampled = self.stratum_sizes[~seen].sum() / self.stratum_sizes.sum()
        return float(1 / (variance / plain_variance + unsampled**2))

    def _totals(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.strata[self.rows], values, len(self.stratum_sizes))


def _wilson_upper(share: float, size: float) -> float:
    if (share := share + _CONTINUITY / size) >= 1:
        return 1.0
    pull = Z_95**2 / size
    return (share + pull / 2 + math.sqrt(pull * share * (1 - share) + pull**2 / 4)) / (1 + pull)
