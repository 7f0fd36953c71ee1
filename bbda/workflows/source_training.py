"""`bbda.train_source`: a classifier from labelled images, to stand in for a black box."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bbda.errors import InputError
from bbda.evaluation.labels import UNLABELLED, class_indices, folder_labels, read_labels
from bbda.methods import supervised
from bbda.methods.recipes import schedule_for
from bbda.predictions import UNANSWERED, Predictions
from bbda.runs import Run
from bbda.settings.training import TrainingSettings
from bbda.workflows.job import starting

logger = logging.getLogger(__name__)


def train_source(
    data: str | Path,
    out: str | Path | None = None,
    labels: str | Path | None = None,
    **options: Any,
) -> Run:
    """Fit a classifier on the class subfolders of `data`, or on a `labels` file of path,label.

    `options` are the fields of `TrainingSettings`.
    """
    settings = TrainingSettings.from_options(options)
    with starting("supervised", settings, data, out) as job:
        named = folder_labels(job.images.paths) if labels is None else read_labels(labels)
        classes = sorted(set(named.values()))
        if len(classes) < 2:
            raise InputError(
                f"{labels or data} names fewer than two classes. Put each class's images in a "
                "subfolder, or pass --labels FILE."
            )
        job.prepare()
        job.lap("embedding")
        images = job.images
        truth = np.full(len(images), UNLABELLED)
        np.maximum.at(truth, images.rows, class_indices(labels, images.paths, classes, images.root))
        rows = np.flatnonzero((truth != UNLABELLED) & (truth < len(classes)))
        if len(rows) < len(images):
            logger.warning(f"{len(images) - len(rows):,} images have no label and are not used.")

        target, targets = job.target(rows, len(classes)), torch.from_numpy(truth[rows])
        schedule = schedule_for("supervised", "default", target.regime, settings)
        trainer = job.trainer(targets)
        student = supervised.train(target, targets, schedule, trainer)
        zeros = np.zeros(len(images.paths), np.float32)
        no_source = Predictions(
            images.paths, classes, np.full(len(zeros), UNANSWERED), zeros, zeros, None
        )
        record = {"sources": [], "schedule": asdict(schedule), "history": trainer.history}
        return job.finish(student, classes, None, no_source, record)
