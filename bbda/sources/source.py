"""What every kind of black box has in common."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from bbda.errors import BbdaError, InputError, SourceError
from bbda.images import ImageSet
from bbda.settings.querying import QuerySettings
from bbda.sources.answers import Answers, distributions
from bbda.sources.reading.completion import completed
from bbda.sources.reading.scales import LABEL_ONLY, rows_out_of_range, settle_scale
from bbda.sources.reading.scores import ScoreTable
from bbda.sources.reading.vocabulary import Vocabulary, natural_order

logger = logging.getLogger(__name__)


class RawResults(NamedTuple):
    """Raw answers. Row i of `table` is about image `owners[i]`."""

    table: ScoreTable
    owners: np.ndarray
    failures: dict[int, str]
    facts: dict[str, Any]


class Source(ABC):
    """A black box. `name` holds no secret, so it is what logs and run folders should show."""

    _error: type[BbdaError] = SourceError

    def __init__(self, name: str, protocol: str, settings: QuerySettings) -> None:
        self.name, self.protocol, self.settings = name, protocol, settings
        self.vocabulary = Vocabulary.from_settings(settings)
        self.may_keep_labels = False

    @abstractmethod
    def known(self, images: ImageSet) -> np.ndarray:
        """(n,) bool: which images have an answer already, free of charge."""

    @abstractmethod
    def _collect(self, images: ImageSet, wanted: np.ndarray, stop: threading.Event) -> RawResults:
        """The answers about the sorted indices `wanted`."""

    def _still_known(
        self, images: ImageSet, wanted: np.ndarray, stop: threading.Event
    ) -> np.ndarray:
        """`known`, once it is settled that the model which is asked about `wanted` gave them."""
        return self.known(images)

    def ask(
        self,
        images: ImageSet,
        wanted: np.ndarray | None = None,
        stop: threading.Event | None = None,
        with_known: bool = False,
    ) -> Answers:
        """Get the answers, blocking until they are in. It may run in any thread.

        Args:
            wanted: Indices or a mask. No other image is sent, and no other answer is used.
            stop: Once set, no further call is made, and the answers so far are returned.
            with_known: Use the answers that are paid for too. Unlike adding `known` to `wanted`,
                this does not pay for them again if the model turns out to have changed.
        """
        indices = np.arange(len(images))
        indices = indices if wanted is None else np.unique(indices[wanted] if len(wanted) else [])
        stop = stop or threading.Event()
        indices = indices.astype(np.int64)
        if with_known:
            indices = np.union1d(indices, np.flatnonzero(self._still_known(images, indices, stop)))
        table, owners, failures, facts = self._collect(images, indices, stop)
        description = {"name": self.name, "protocol": self.protocol, "asked": len(indices)} | facts
        if len(owners) == 0:
            if len(indices) and not stop.is_set():
                raise self._error(f"{self.name} gave no answer: {_commonest(failures)}.")
            nothing = np.zeros((len(images), 0), np.float32)
            return Answers(
                (), np.zeros(len(images), bool), nothing > 0, False, description, nothing
            )

        table, scale = completed(table, self.settings.scale, self.vocabulary)
        scale = self._scale(table, scale, owners, images)
        is_whole, vocabulary = _is_whole_vocabulary(table), self.vocabulary
        if self.may_keep_labels and vocabulary.needs_map(table.labels, is_whole):
            description["unmapped_classes"] = sorted(vocabulary.listed, key=natural_order)
            vocabulary = Vocabulary([], {})
        assignment = vocabulary.assign(table.labels, is_whole)
        result, seen, answered = distributions(table, owners, len(images), scale, assignment)
        failures |= dict.fromkeys(
            owners[~answered[owners]].tolist(), "the answer scores none of the classes"
        )
        top_k = int(table.counts.max())
        description |= {
            "scale": scale,
            "top_k": None if is_whole else top_k,
            "labels": len(table.labels),
            "classes": len(assignment.classes),
            "answered": int(answered.sum()),
            "unanswered": len(failures),
        }
        _log_summary(description, failures)
        label_only = scale == LABEL_ONLY or (scale == "logit" and top_k == 1)
        return Answers(
            assignment.classes, answered, seen, label_only, description, result, failures
        )

    def _scale(self, table: ScoreTable, given: str, owners: np.ndarray, images: ImageSet) -> str:
        is_settled = given != "auto" and not np.isnan(table.values).all()
        scale = given if is_settled else settle_scale(table)
        odd = np.flatnonzero(rows_out_of_range(table, scale))
        if len(odd):
            values = table.take(odd[:1]).values
            raise InputError(
                f"The scores of {self.name} are read as {scale}, but those for "
                f"{images.file(owners[odd[0]])} run from {values.min():g} to {values.max():g}. "
                "Correct them, or say what they are with --scale."
            )
        return scale


def _is_whole_vocabulary(table: ScoreTable) -> bool:
    """Whether every answer names every label, as opposed to the best few."""
    return len(table.labels) > 1 and bool((table.counts == len(table.labels)).all())


def _commonest(failures: dict[int, str]) -> str:
    return Counter(failures.values()).most_common(1)[0][0].rstrip(".")


def _log_summary(description: dict[str, Any], failures: dict[int, str]) -> None:
    reading = f"scale {description['scale']}"
    if description["scale"] == LABEL_ONLY:
        reading = "labels only"
    elif description["top_k"]:
        reading += f", top {description['top_k']}"
    name, answered, classes = (description[key] for key in ("name", "answered", "classes"))
    logger.info(f"{name}: {answered:,} answers over {classes:,} classes ({reading}).")
    if failures:
        logger.warning(f"{len(failures):,} images have no answer, mostly: {_commonest(failures)}.")
