"""Which images a review asks about, and how its saved answers are known for that sample again.

A saved review marks each row `review-RUN-STRATA-COUNT`, where RUN and STRATA are short hashes.
bbda 0.1.0 reviewed disagreements alone, and marked them `sample-HASH`.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bbda.errors import InputError
from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.strata import LEFT_OUT, Strata, disagreeing, stratify
from bbda.images.labels import Truth

USUAL_REVIEW = 60
MAX_REVIEW = 2_000

_MARK = re.compile(r"review-(?P<run>[0-9a-f]+)-(?P<strata>[0-9a-f]+)-(?P<count>[0-9]{1,9})")
_DISAGREEMENT_MARK = "sample-"
_ROWS_ADDED = (
    "Rows were added to this review, so it is no longer a random sample. "
    "Keep them in a label file of their own."
)


@dataclass(frozen=True, eq=False)
class ReviewPlan:
    classifiers: Classifiers

    @cached_property
    def strata(self) -> Strata:
        classifiers = self.classifiers
        return stratify(classifiers.adapted, classifiers.baseline, ~classifiers.taught)

    @cached_property
    def name(self) -> str:
        """Names these very images and strata."""
        return _short_hash(b"\0".join(self._paths) + self.strata.of_image.astype("<i2").tobytes())

    def mark(self, count: int) -> str:
        """For the rows of a review of `count` images."""
        return f"review-{self._run_name}-{self.name}-{count}"

    @cached_property
    def order(self) -> np.ndarray:
        """Every image that may be asked about, in the same order on every machine."""
        return interleaved(self.strata, _shuffled(self._paths, self.name))

    def refuse_other_reviews(self, marks: Collection[str]) -> None:
        """Stop if one of a label file's `marks` belongs to another sample."""
        for mark in marks:
            if (match := _MARK.fullmatch(mark)) and match["strata"] != self.name:
                is_of_this_run = match["run"] == self._run_name
            elif mark.startswith(_DISAGREEMENT_MARK) and mark != self._disagreement_mark:
                is_of_this_run = False
            else:
                continue
            if is_of_this_run:
                raise InputError(
                    "This review was drawn with other options, so it is no random sample here. "
                    "Give the --unknown-threshold and --against that `bbda review` was given, as "
                    "the review page shows, and neither --data nor --source-api."
                )
            other = "" if match else ", or of another --unknown-threshold"
            raise InputError(
                f"These labels are a review of another run than {self.classifiers.run.folder}"
                f"{other}, so they are no random sample here. Name that run, or use `bbda review` "
                "on this one."
            )

    def marked_count(self, marks: Iterable[str]) -> int:
        """The length of the review of this plan that `marks` name, or 0 if they name none."""
        matches = filter(None, map(_MARK.fullmatch, marks))
        return max((int(m["count"]) for m in matches if m["strata"] == self.name), default=0)

    def drawn(self, truth: Truth) -> np.ndarray | None:
        """(n,) bool: the sample, if the labels are a review's; else None.

        A review is known by its mark or, if that is gone, by listing exactly the first images.
        """
        marked = self.marked_count(truth.review_marks)
        rows = self.order[: marked or np.argmin(truth.listed[self.order])].tolist()
        # Labels are joined by content, so they also reach the copies of a drawn image.
        digests = self.classifiers.digests
        listed = {digests[row] for row in np.flatnonzero(truth.listed).tolist()}
        if listed <= {digests[row] for row in rows}:
            return np.isin(np.arange(len(digests)), rows)
        if marked:
            raise InputError(_ROWS_ADDED)
        return None

    def is_review_of_disagreements(self, truth: Truth) -> bool:
        """Whether the labels are a review from bbda 0.1.0, by their mark or by their paths."""
        rows = self._disagreements
        only_disagreements = truth.listed[rows].sum() == truth.listed.sum()
        if any(mark.startswith(_DISAGREEMENT_MARK) for mark in truth.review_marks):
            if not only_disagreements:
                raise InputError(_ROWS_ADDED)
            return True
        if not only_disagreements or truth.listed.all():
            return False
        paths = [self._paths[row] for row in rows.tolist()]
        order = rows[_shuffled(paths, self._disagreement_mark)]
        return bool(truth.listed[order[: truth.listed.sum()]].all())

    @cached_property
    def _paths(self) -> list[bytes]:
        return [path.encode(errors="surrogateescape") for path in self.classifiers.adapted.paths]

    @property
    def _run_name(self) -> str:
        return _short_hash(self.classifiers.run.record["finished_at"].encode())

    @cached_property
    def _disagreements(self) -> np.ndarray:
        return np.flatnonzero(disagreeing(self.classifiers.adapted, self.classifiers.baseline))

    @cached_property
    def _disagreement_mark(self) -> str:
        paths = (self._paths[row] for row in self._disagreements.tolist())
        return _DISAGREEMENT_MARK + _short_hash(b"\0".join(paths))


def interleaved(strata: Strata, shuffled: np.ndarray) -> np.ndarray:
    """Deal out the `shuffled` positions so that every beginning gives each stratum its share.

    So a half-finished review is a stratified sample too, and a longer one extends a shorter one.
    Past the usual length, the strata take turns by their size: a long review is for finding which
    predictions can be accepted, and that takes many labels among the safe ones.
    """
    turns, size = np.full(len(shuffled), np.inf), (strata.of_image != LEFT_OUT).sum()
    for stratum, share in enumerate(strata.review_shares.tolist()):
        members = strata.of_image[shuffled] == stratum
        places = np.arange(members.sum()) + 0.5
        early = np.minimum(places, USUAL_REVIEW * share)
        turns[members] = early / share + (places - early) * size / len(places)
    return shuffled[np.argsort(turns, kind="stable")][:size]


def _shuffled(paths: Sequence[bytes], salt: str) -> np.ndarray:
    """A permutation that, unlike NumPy's, no new version of a library can change."""
    prefix = salt.encode()
    keys = b"".join(hashlib.sha256(prefix + path).digest()[:8] for path in paths)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
