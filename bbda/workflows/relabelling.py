"""Teaching a finished run with more labels, without asking its teachers again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch

from bbda import runs
from bbda.errors import InputError
from bbda.evaluation.classifiers import found_by_content
from bbda.files.label_files import labels_by_digest
from bbda.images import ImageSet
from bbda.images.labels import NONE_OF_THESE
from bbda.labelling.beliefs import Beliefs, believe
from bbda.labelling.choosing import worth_labelling
from bbda.labelling.opinions import Opinions
from bbda.methods.supervision import Supervision
from bbda.predictions import UNANSWERED, UNLABELLED, Predictions
from bbda.settings.adaptation import SETTINGS_BY_METHOD
from bbda.workflows.given import matched_labels
from bbda.workflows.job import Job, starting
from bbda.workflows.learning import keep_for_labelling, learn


@dataclass(frozen=True, eq=False)
class Learnt:
    """The beliefs after some labels, one row for each of the session's images.

    Attributes:
        names: The C labels, with NONE_OF_THESE last where an image may be unknown.
        beliefs: (n, C) probabilities.
        is_labelled: (n,) bool.
        doubted: For each label that looks mistaken, its row and the likelier class.
    """

    names: list[str]
    beliefs: np.ndarray
    is_labelled: np.ndarray
    doubted: list[tuple[int, int]]


class LabellingSession:
    """
    Attributes:
        digests, paths: The distinct images that may be asked about.
        space: (n, d) unit rows, in which similar images are near.
        given: The labels that the run was taught with, by content hash.
    """

    def __init__(self, run: runs.Run | str | Path | None = None) -> None:
        self.run = run = runs.open_run(run)
        if run.record["method"] not in SETTINGS_BY_METHOD:
            origin = run.record.get("shrink", {}).get("from")
            advice = f"Label the run that it was made from, {origin}." if origin else ""
            raise InputError(f"{run.folder} was not made by `bbda adapt`. {advice}".strip())
        stored = run.folder / runs.OPINIONS_FILE
        self._opinions, self.digests = Opinions.load(stored) if stored.exists() else _guessed(run)
        path_of = dict(zip(reversed(run.digests), reversed(run.paths), strict=True))
        self.paths = [path_of[digest] for digest in self.digests]
        self.space: np.ndarray = self._opinions.space.numpy()
        self._row_of = {digest: row for row, digest in enumerate(self.digests)}
        names = [*run.classes, NONE_OF_THESE]
        self.given = {
            run.digests[at]: names[run.given_labels[at]]
            for at in np.flatnonzero(run.given_labels != UNLABELLED).tolist()
        }

    def learn(self, labels: Mapping[str, str]) -> Learnt:
        """`labels` are by content hash, and come on top of `given`."""
        beliefs = self._believe(self._opinions, self._row_of, labels)
        is_labelled = (beliefs.labels != UNLABELLED).numpy()
        return Learnt(
            beliefs.label_names, beliefs.probabilities.numpy(), is_labelled, list(beliefs.doubted)
        )

    def choose(self, learnt: Learnt, count: int, skipped: Collection[int] = ()) -> list[int]:
        """The rows that are most worth labelling next, the best first."""
        is_done = torch.tensor(learnt.is_labelled)
        is_done[list(skipped)] = True
        beliefs = torch.from_numpy(learnt.beliefs)
        return worth_labelling(self._opinions.space, beliefs, is_done, count).tolist()

    def finish(
        self,
        labels_file: Path,
        out: str | Path | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> runs.Run:
        """Train a new run with the labels in `labels_file`, and make it the latest.

        `labels`, by content hash, are the file's if the caller has read it already.
        """
        labels = labels_by_digest(labels_file) if labels is None else labels
        old, settings_type = self.run, SETTINGS_BY_METHOD[self.run.record["method"]]
        # How the source was asked has no bearing now, and its files may be gone.
        known = {field.name for field in fields(settings_type)} - _NOT_CARRIED_OVER
        options = {name: value for name, value in old.record["settings"].items() if name in known}
        settings = settings_type.from_options(options | {"labels": labels_file})
        images = old.target_dir if old.record["backbone"] is None else old.images
        with starting(settings.method, settings, images, out) as job:
            job.prepare()
            job.lap("embedding")
            pairs = [
                (row, self._row_of[digest])
                for row, digest in enumerate(job.images.digests)
                if digest in self._row_of
            ]
            if len(pairs) < 2:
                raise InputError(f"{old.target_dir} no longer holds the images of {old.folder}.")
            rows, own_rows = np.array(_with_labelled(pairs, job, labels)).T
            opinions = self._opinions.of_rows(torch.tensor(own_rows))
            row_of = {job.images.digests[row]: at for at, row in enumerate(rows.tolist())}
            beliefs = self._believe(opinions, row_of, labels)
            keep_for_labelling(job, rows, opinions, beliefs.labels)
            sources, names = old.record["sources"], old.record.get("names", "off")
            source = _source_predictions(old, job.images, beliefs.classes)
            supervision = Supervision(beliefs.probabilities)
            run = learn(job, settings, rows, beliefs, supervision, source, sources, names)
        runs.remember_as_latest(run.folder)
        return run

    def _believe(
        self, opinions: Opinions, row_of: Mapping[str, int], labels: Mapping[str, str]
    ) -> Beliefs:
        every = {**self.given, **labels}
        named = {row_of[digest]: label for digest, label in every.items() if digest in row_of}
        return believe(opinions, matched_labels(named, self.run.classes))


_NOT_CARRIED_OVER = {
    *("force", "device", "recipe", "without", "class_shares", "validation_labels"),
    *("classes", "class_map", "protocol", "api_key_command", "client_cert", "client_key"),
}


def _with_labelled(
    pairs: list[tuple[int, int]], job: Job, labels: Collection[str]
) -> list[tuple[int, int]]:
    """`pairs` of an image's row and the row of its stored opinion. Of a very large run only a
    sample is stored, so a labelled image outside it borrows the opinion about the nearest one."""
    stored = dict(pairs)
    space = torch.nn.functional.normalize(job.features[list(stored)])
    for row, digest in enumerate(job.images.digests):
        if digest in labels and row not in stored:
            stored[row] = pairs[int((space @ job.features[row]).argmax())][1]
    return sorted(stored.items())


def _guessed(run: runs.Run) -> tuple[Opinions, list[str]]:
    """For a run that stored no opinions, its own predictions stand in."""
    digests, rows = np.unique(run.digests, return_index=True)
    predictions, class_count = run.predictions, len(run.classes)
    top = torch.from_numpy(predictions.class_probability[rows])[:, None]
    probabilities = ((1 - top) / (class_count - 1)).repeat(1, class_count)
    probabilities.scatter_(1, torch.from_numpy(predictions.best_class[rows])[:, None], top)
    is_closed = predictions.unknown_threshold is None
    opinions = Opinions(
        classes=run.classes,
        space=torch.nn.functional.normalize(torch.from_numpy(run.features[rows]).float()),
        probabilities=probabilities,
        unknown=None if is_closed else torch.from_numpy(predictions.unknown_score[rows]),
    )
    return opinions, digests.tolist()


def _source_predictions(old: runs.Run, images: ImageSet, classes: list[str]) -> Predictions:
    """The old run's record of the source's answers about `images`, over the new `classes`."""
    digests = [images.digests[row] for row in images.rows.tolist()]
    source = found_by_content(old.source_predictions, old.digests, digests, images.paths)
    index_of = {name: index for index, name in enumerate(classes)}
    renumbered = np.array([*(index_of.get(name, UNANSWERED) for name in old.classes), UNANSWERED])
    return replace(source, classes=classes, best_class=renumbered[source.best_class])
