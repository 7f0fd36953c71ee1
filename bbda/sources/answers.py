"""A black box's answers about a set of images, as distributions over the user's classes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bbda.errors import InputError
from bbda.sources.reading.scales import weights
from bbda.sources.reading.scores import ScoreTable
from bbda.sources.reading.vocabulary import DROPPED, ClassAssignment

MAX_CELLS = 10**9
"""The most images times classes: 5 GB as `Answers` holds them."""

_LEAST_WEIGHT = 1e-8  # an unseen class is never impossible, even if rounding leaves it no mass


@dataclass(frozen=True, eq=False)
class Answers:
    """One row for each of `ImageSet.digests`.

    Attributes:
        classes: Sorted by name, whatever order the black box uses.
        answered: (n,) bool.
        seen: (n, K) bool: which classes each answer named.
        label_only: The answers are bare labels, so their distributions are one-hot.
        description: What was asked and how it was read, as JSON with no secret in it.
        failures: Why an image that was asked about has no answer, by row.
    """

    classes: tuple[str, ...]
    answered: np.ndarray
    seen: np.ndarray
    label_only: bool
    description: dict[str, Any]
    distributions: np.ndarray = field(repr=False)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def unmapped_classes(self) -> tuple[str, ...]:
        """The user's classes, if `classes` are still the black box's own labels and need a map."""
        return tuple(self.description.get("unmapped_classes", ()))

    def probabilities(self) -> np.ndarray:
        """(n, K) float32, not a copy. Rows sum to 1, and are uniform where unanswered.

        Unseen classes share the mass that the answer left unassigned.
        """
        return self.distributions


def distributions(
    table: ScoreTable, owners: np.ndarray, image_count: int, scale: str, assignment: ClassAssignment
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Answers`' distributions, seen and answered. Row i of `table` is about image `owners[i]`."""
    class_count = len(assignment.classes)
    if image_count * class_count > MAX_CELLS:
        raise InputError(
            f"{image_count:,} images times {class_count:,} classes is over the limit of "
            f"{MAX_CELLS:,}. Keep fewer classes with --classes or --class-map."
        )
    values, left = weights(table, scale)
    is_kept = assignment.class_of_label != DROPPED
    members = np.bincount(assignment.class_of_label[is_kept], minlength=class_count)
    unseen_labels = len(table.labels) + np.count_nonzero(members == 0) - table.counts
    # An unseen label scored below every seen one, or it would have been in the answer.
    share = np.minimum(left / unseen_labels.clip(min=1), 0.999 * table.by_row(np.minimum, values))
    fill = np.zeros(image_count, np.float32)
    fill[owners] = np.where(unseen_labels > 0, share.clip(min=_LEAST_WEIGHT), 0)

    kept = slice(None) if is_kept.all() else is_kept[table.columns]
    rows, values = table.spread(owners)[kept], values[kept]
    cells = rows * class_count + assignment.class_of_label[table.columns[kept]]
    result: np.ndarray
    if scale.startswith("independent"):  # "dog" and "puppy" are one finding, not two
        result = np.repeat(fill, class_count)
        np.maximum.at(result, cells, values)
    else:
        result = np.outer(fill, members.clip(min=1).astype(np.float32)).ravel()
        np.subtract.at(result, cells, fill[rows])
        np.add.at(result, cells, values)
    seen: np.ndarray = np.zeros(result.shape, bool)
    seen[cells] = True
    answered = np.zeros(image_count, bool)
    answered[rows[values > 0]] = True

    result, seen = result.reshape(-1, class_count), seen.reshape(-1, class_count)
    result[~answered], seen[~answered] = 1, False
    np.maximum(result, 0, out=result)
    result /= result.sum(axis=1, keepdims=True)
    return result, seen, answered
