"""What a run's model, its source and an earlier run each say about the same images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bbda.errors import InputError
from bbda.images import ImageSet
from bbda.names import ClassIndex, some_of
from bbda.predictions import UNANSWERED, UNLABELLED, Predictions
from bbda.runs import MODEL_FILE, Run

if TYPE_CHECKING:
    from bbda.sources import Source

_SAME_CONFIDENCE = 0.02  # embeddings made in half precision move a confidence by less


@dataclass(frozen=True, eq=False, kw_only=True)
class Classifiers:
    """The predictions that are compared. All of them have the same paths and classes."""

    run: Run
    root: Path
    """The folder or the embeddings file that the paths are relative to."""
    digests: Sequence[str]
    adapted: Predictions
    source: Predictions
    unseen: Predictions | None = None
    """What the model would say had it not been adapted to these images, if that is known."""
    earlier: Predictions | None = None
    """The run that `--against` names."""
    taught: np.ndarray
    """(n,) bool: the image's label taught one of the runs, so it is evidence about neither."""
    given_labels: np.ndarray | None = None
    """(n,) the labels that the run was taught with, where these are its own images."""
    memorised: np.ndarray
    """(n,) bool: a shrunk model was trained to copy its teacher's answer and confidence here."""
    is_training_set: bool = False
    """These are the images of `train-source`, which are scored only to show the fit."""
    is_source_asked_now: bool = False
    """The source was asked about the labelled images alone."""

    @property
    def has_adapted_images(self) -> bool:
        return not frozenset(self.run.digests).isdisjoint(self.digests)

    @property
    def baseline(self) -> Predictions:
        """What the verdict compares the model with."""
        return self.source if self.earlier is None else self.earlier


def own_images(run: Run) -> ImageSet | Path:
    """The images that `run` was adapted to, as a model takes them."""
    return run.target_dir if run.target_dir.is_file() else run.images


def on_own_images(run: Run, unknown_threshold: float | None = None) -> Classifiers:
    """From the run folder alone: this needs neither the images nor torch."""
    unseen = run.unseen_predictions
    return Classifiers(
        run=run,
        root=run.target_dir,
        digests=run.digests,
        adapted=run.predictions.with_threshold(unknown_threshold),
        unseen=unseen and unseen.with_threshold(unknown_threshold),
        source=run.source_predictions,
        taught=_among(run.digests, run.taught_digests) & (not run.is_supervised),
        memorised=memorised_by(run, run.digests),
        given_labels=run.given_labels,
        is_training_set=run.is_supervised,
    )


def on_images(run: Run, adapted: Predictions, images: ImageSet) -> Classifiers:
    """The model has just labelled `images`. The source's answers are those that the run holds."""
    digests = _digests(images)
    return Classifiers(
        run=run,
        root=images.root,
        digests=digests,
        adapted=adapted,
        unseen=_unseen_among(run, adapted, digests),
        source=found_by_content(run.source_predictions, run.digests, digests, images.paths),
        taught=_taught(run, adapted, digests, images.root),
        memorised=memorised_by(run, digests),
    )


def with_source_asked(
    classifiers: Classifiers, sources: Sequence["Source"], images: ImageSet, asked: np.ndarray
) -> Classifiers:
    """Put `sources` in place of the run's own. They are asked where `asked` (n,) is true."""
    from bbda.sources.fusion import source_predictions

    run = classifiers.run
    answers = [source.ask(images, images.rows[asked & ~classifiers.taught]) for source in sources]
    index, names = ClassIndex(run.classes), {name for one in answers for name in one.classes}
    # Dropping a source's other classes would correct its mistakes for it.
    if others := sorted(name for name in names if not index.candidates(name)):
        raise InputError(
            f"--source-api answers with classes that the run lacks: {some_of(others)}. "
            "Pass the --classes or --class-map that the run was made with."
        )
    is_universal = run.source_predictions.unknown_threshold is not None
    source = source_predictions(answers, images, run.classes, is_universal)
    source = _with_classes(source, classifiers.adapted.classes)
    return replace(classifiers, source=source, is_source_asked_now=True)


def with_earlier_run(
    classifiers: Classifiers,
    earlier: Run,
    images: ImageSet | str | Path,
    device: str = "auto",
    cache_dir: Path | None = None,
) -> Classifiers:
    """Add an earlier run's predictions. Its model labels the `images`, unless it saw them all."""
    paths, digests = classifiers.adapted.paths, classifiers.digests
    predictions = found_by_content(earlier.predictions, earlier.digests, digests, paths)
    if not predictions.answered.all():
        from bbda.models.model import load_model

        model = load_model(earlier.folder / MODEL_FILE, device)
        fresh, found = model.predict_images(images, None, cache_dir)
        predictions = found_by_content(fresh, _digests(found), digests, paths)
    classes = list(classifiers.adapted.classes)
    index = ClassIndex(classes)
    classes += [name for name in earlier.classes if len(index.candidates(name)) != 1]
    if (given := classifiers.given_labels) is not None:  # unknown comes after the last class
        given = np.where(given == len(classifiers.run.classes), len(classes), given)
    return replace(
        classifiers,
        given_labels=given,
        adapted=_with_classes(classifiers.adapted, classes),
        source=_with_classes(classifiers.source, classes),
        unseen=classifiers.unseen and _with_classes(classifiers.unseen, classes),
        earlier=_with_classes(predictions, classes),
        taught=classifiers.taught | _taught(earlier, predictions, digests, classifiers.root),
    )


def _unseen_among(run: Run, adapted: Predictions, digests: Sequence[str]) -> Predictions | None:
    """`adapted`, but as if unseen for the run's own images; None if there are none of those."""
    if (stored := run.unseen_predictions) is None:
        return None
    own = found_by_content(stored, run.digests, digests, adapted.paths)
    if not own.answered.any():
        return None
    return replace(
        adapted,
        best_class=np.where(own.answered, own.best_class, adapted.best_class),
        class_probability=np.where(own.answered, own.class_probability, adapted.class_probability),
        unknown_score=np.where(own.answered, own.unknown_score, adapted.unknown_score),
        probabilities=None,
    )


def _taught(run: Run, predictions: Predictions, digests: Sequence[str], root: Path) -> np.ndarray:
    """(n,) bool: which of the images that `run` made `predictions` for had taught it."""
    rows = np.flatnonzero((run.given_labels != UNLABELLED) | run.is_supervised).tolist()
    taught = _among(digests, frozenset(run.digests[row] for row in rows))
    if run.record["backbone"] is not None and not root.is_file():
        return taught
    # A row of embeddings has no content hash that holds outside its file, so its path counts too.
    own_row, own = {run.paths[row]: row for row in rows}, run.predictions
    namesake = np.array([own_row.get(path, -1) for path in predictions.paths])
    is_same_row = namesake >= 0
    if run.is_supervised:  # or a test set with the training set's names would be left out whole
        gap = np.abs(own.class_probability[namesake] - predictions.class_probability)
        is_same_row &= own.best_class[namesake] == predictions.best_class
        is_same_row &= gap <= _SAME_CONFIDENCE
    return taught | is_same_row


def memorised_by(run: Run, digests: Sequence[str]) -> np.ndarray:
    """(n,) bool: `run` came from `shrink`, and the image was not held back from its training."""
    if (held_back := run.held_back) is None:
        return np.zeros(len(digests), dtype=bool)
    return _among(
        digests, frozenset(run.digests[row] for row in np.flatnonzero(~held_back).tolist())
    )


def _among(digests: Sequence[str], wanted: frozenset[str]) -> np.ndarray:
    return np.array([digest in wanted for digest in digests], dtype=bool)


def _digests(images: ImageSet) -> list[str]:
    return [images.digests[row] for row in images.rows.tolist()]


def found_by_content(
    held: Predictions, held_digests: Sequence[str], digests: Sequence[str], paths: Sequence[str]
) -> Predictions:
    """What `held` says about the images with `digests`, under any name; else UNANSWERED."""
    held_row = {held_digests[row]: row for row in np.flatnonzero(held.answered).tolist()}
    rows = np.array([held_row.get(digest, -1) for digest in digests])
    best_class = np.where(rows < 0, UNANSWERED, held.best_class[rows])
    scores = held.class_probability[rows], held.unknown_score[rows]
    return Predictions(paths, held.classes, best_class, *scores, held.unknown_threshold)


def _with_classes(predictions: Predictions, classes: Sequence[str]) -> Predictions:
    """The same decisions, numbered by `classes`, which include theirs."""
    index = ClassIndex(classes)
    numbers = np.array([*(index.candidates(name)[0] for name in predictions.classes), UNANSWERED])
    best_class = numbers[predictions.best_class]
    return replace(predictions, classes=classes, best_class=best_class, probabilities=None)
