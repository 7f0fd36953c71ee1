"""`bbda.train_source`: a classifier from labelled images, to stand in for a black box."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bbda.errors import InputError
from bbda.files.tables import TableSource
from bbda.images import ImageSet
from bbda.images.folders import folder_labels
from bbda.images.labels import NONE_OF_THESE, read_labels
from bbda.methods import supervised
from bbda.methods.recipes import DEFAULT
from bbda.names import some_of, spelling_key
from bbda.predictions import UNANSWERED, UNLABELLED, Predictions
from bbda.runs import Run
from bbda.settings.training import TrainingSettings
from bbda.workflows.given import class_indices
from bbda.workflows.job import starting
from bbda.workflows.record import teaching_record

logger = logging.getLogger(__name__)


def train_source(
    data: str | Path,
    out: str | Path | None = None,
    labels: TableSource | None = None,
    *,
    classes: str | Path | Sequence[str] = (),
    **options: Any,
) -> Run:
    """Fit a classifier on the class subfolders of `data`, or on `labels`.

    Args:
        labels: A label file, a dict of path to label, or a data frame.
        classes: A class list, which names labels that are numbers.
        options: The fields of `TrainingSettings`.
    """
    settings = TrainingSettings.from_options(options)
    with starting("supervised", settings, data, out) as job:
        class_list = [str(classes)] if isinstance(classes, str | Path) else classes
        if labels is not None:
            labels = read_labels(labels, job.images, class_list)
        classes = _classes(job.images, labels)
        job.prepare()
        job.lap("embedding")
        images, truth = job.images, class_indices(labels, job.images, classes)
        rows = np.flatnonzero((truth != UNLABELLED) & (truth < len(classes)))
        if empty := [classes[index] for index in np.setdiff1d(range(len(classes)), truth)]:
            raise InputError(
                f"No image of {some_of(empty)} can be used: they are unreadable, or copies of "
                "another class's. Add some, or remove the class."
            )
        if len(rows) < len(images):
            logger.warning(f"{len(images) - len(rows):,} images have no label and are not used.")

        target, targets = job.target(rows, len(classes)), torch.from_numpy(truth[rows])
        schedule = DEFAULT.schedule("supervised", target.regime, settings)
        trainer = job.trainer(targets)
        student = supervised.train(target, targets, schedule, trainer)
        zeros = np.zeros(len(images.paths), np.float32)
        no_source = Predictions(
            images.paths, classes, np.full(len(zeros), UNANSWERED), zeros, zeros, None
        )
        record = teaching_record(schedule, len(rows), trainer.history)
        return job.finish(*job.model(student, classes, None), no_source, record)


def _classes(images: ImageSet, labels: dict[str, str] | None) -> list[str]:
    named = folder_labels(images.paths) if labels is None else labels
    classes = sorted(set(named.values()) - {NONE_OF_THESE})
    if labels is not None:  # in a table, `Mug` beside `mug` is a slip of the hand
        classes = sorted({spelling_key(name): name for name in classes}.values())
    if len(classes) < 2:
        raise InputError(
            f"The images in {images.root} have fewer than two classes. Put each class's images in "
            "a subfolder, or pass --labels FILE."
        )
    return classes
