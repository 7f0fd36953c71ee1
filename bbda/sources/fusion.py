"""Joining the answers of several black boxes, whose classes may differ. Loads no torch."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from bbda.images import ImageSet
from bbda.names import ClassIndex
from bbda.predictions import UNANSWERED, UNKNOWN_THRESHOLD, Predictions
from bbda.sources.answers import Answers

if TYPE_CHECKING:
    from torch import Tensor

Table = TypeVar("Table", np.ndarray, "Tensor")

_ROWS_A_CHUNK = 16_384


def all_classes(class_lists: Sequence[Sequence[str]]) -> list[str]:
    """Every class that any source has, spelled as the first source that has it spells it."""
    classes: list[str] = []
    for own in class_lists:
        index = ClassIndex(classes)
        classes += [name for name in own if len(index.candidates(name)) != 1]
    return sorted(classes)


def class_columns(source: Answers, classes: Sequence[str]) -> np.ndarray:
    """Where each of a source's classes stands in `classes`; -1 if it is none of them."""
    index = ClassIndex(classes)
    found = [index.candidates(name) for name in source.classes]
    return np.array([match[0] if len(match) == 1 else -1 for match in found], dtype=np.int64)


def average(opinions: Sequence[Table], has_class: Sequence[Table]) -> Table:
    """(n, K) from each source's probabilities (n, K), and (K,) whether it has each class.

    A source has no say on a class that it lacks, or on an image whose row it left at zero. Rows
    that nobody answered stay zero.
    """
    total, voters = 0 * opinions[0], 0 * opinions[0]
    for own, classes in zip(opinions, has_class, strict=True):
        total += own
        voters += (own.sum(1) > 0)[:, None] * classes
    total /= voters.clip(min=1)
    return total / total.sum(1)[:, None].clip(min=1e-30)


def mean_answer(answers: Sequence[Answers], classes: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """(len(rows), K): the sources' answers as they were given, averaged."""
    if not answers:
        return np.zeros((len(rows), len(classes)), np.float32)
    if len(answers) == 1 and list(answers[0].classes) == list(classes):
        return answers[0].probabilities()[rows] * answers[0].answered[rows, None]
    opinions = np.zeros((len(answers), len(rows), len(classes)), np.float32)
    has_class = np.zeros((len(answers), len(classes)), bool)
    for index, source in enumerate(answers):
        columns = class_columns(source, classes)
        given = source.probabilities()[rows] * source.answered[rows, None]
        opinions[index][:, columns[columns >= 0]] = given[:, columns >= 0]
        has_class[index, columns[columns >= 0]] = True
    return average(list(opinions), list(has_class))


def source_predictions(
    answers: Sequence[Answers], images: ImageSet, classes: Sequence[str], detects_unknown: bool
) -> Predictions:
    """What the black boxes alone say: the top class, or with `detects_unknown` the SO++ rule."""
    chunks = []
    for rows in np.array_split(np.arange(len(images)), math.ceil(len(images) / _ROWS_A_CHUNK)):
        mean = mean_answer(answers, classes, rows)
        top = mean.max(axis=1)
        entropy = -np.einsum("ik,ik->i", mean, np.log(mean.clip(min=1e-30)))
        best = np.where(top > 0, mean.argmax(axis=1), UNANSWERED)
        chunks.append((best, top, (entropy / math.log(len(classes))).clip(0, 1)))
    best, top, unknown = (np.concatenate(part)[images.rows] for part in zip(*chunks, strict=True))
    threshold = UNKNOWN_THRESHOLD if detects_unknown else None
    return Predictions(images.paths, classes, best, top, unknown, threshold)
