"""From beliefs to a finished run: the part that `adapt` and `label` share."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbda import runs
from bbda.labelling.beliefs import Beliefs
from bbda.labelling.opinions import Opinions
from bbda.methods import training_of
from bbda.methods.recipes import RECIPES
from bbda.methods.supervision import Supervision
from bbda.models.heads import Head
from bbda.models.remembered import RememberedAnswers
from bbda.predictions import UNKNOWN_THRESHOLD, UNLABELLED, Predictions
from bbda.settings.adaptation import AdaptSettings
from bbda.training.loop import Trainer
from bbda.training.world import World
from bbda.workflows.cross_fitting import LEAST_IMAGES, MOST_IMAGES, cross_fitted_scores
from bbda.workflows.job import Job
from bbda.workflows.record import Record, teaching_record

logger = logging.getLogger(__name__)

_MOST_EXCEPTIONS = 2000
_MOST_STORED_IMAGES, _MOST_STORED_CELLS = 20_000, 2**22
_LEAST_CALIBRATING_LABELS = 20
_DOUBTED_SHOWN = 5


def learn(
    job: Job,
    settings: AdaptSettings,
    rows: np.ndarray,
    beliefs: Beliefs,
    supervision: Supervision,
    source: Predictions,
    sources: list[Record],
    names: str,
) -> runs.Run:
    """Train the method on the images at `rows`, and write the run.

    `sources` describe the black boxes, and `names` says whether the class names taught.
    """
    recipe, device = RECIPES[settings.recipe], job.world.device
    target = job.target(rows, len(beliefs.classes))
    trainer = job.trainer(beliefs.probabilities, supervision.validation)
    method, supervision = training_of(settings.method), supervision.to(device)
    student = method(target, supervision, settings, recipe, trainer)
    schedule = recipe.schedule(settings.method, target.regime, settings)

    finds_unknown = settings.finds_unknown or beliefs.has_unknown
    model, features = job.model(
        student, beliefs.classes, UNKNOWN_THRESHOLD if finds_unknown else None
    )
    # A network that was trained whole has learnt from augmentation what the beliefs could not.
    follows_beliefs = recipe.uses_label_model and target.regime == "head"
    _remember_exceptions(model.head, features, torch.from_numpy(rows), beliefs, follows_beliefs)
    is_whole = len(rows) == len(job.images)
    if follows_beliefs and is_whole and job.folder and LEAST_IMAGES <= len(rows) <= MOST_IMAGES:
        alone = World(device)
        scores = cross_fitted_scores(
            lambda *part: method(*part, settings, recipe, Trainer(alone, settings.seed)),
            replace(target, world=alone),
            supervision,
        )
        by_path = [column[job.images.rows] for column in scores]
        runs.write_unseen_scores(job.folder.added_file(runs.UNSEEN_FILE), by_path)
        job.lap("estimating for new images")

    given = np.full(len(job.images), UNLABELLED)
    given[rows] = beliefs.labels.numpy()
    label_count = int((given != UNLABELLED).sum())
    record = teaching_record(
        schedule,
        len(rows),
        trainer.history,
        sources=sources,
        names=names,
        teachers=beliefs.teachers,
        labels=_describe_labels(job, settings, rows, beliefs) if label_count else None,
        is_calibrated=recipe.uses_label_model and label_count >= _LEAST_CALIBRATING_LABELS,
    )
    return job.finish(model, features, source, record, given[job.images.rows])


def keep_for_labelling(job: Job, rows: np.ndarray, opinions: Opinions, labels: Tensor) -> None:
    """Store the opinions, so that `bbda label` needs neither the source nor SigLIP. Of very many
    images a sample is kept, with all that have `labels` (n,)."""
    if job.folder is None:
        return
    most = min(_MOST_STORED_IMAGES, _MOST_STORED_CELLS // len(opinions.classes))
    is_kept = torch.arange(len(rows)) % -(-len(rows) // most) == 0
    kept = (is_kept | (labels != UNLABELLED)).nonzero()[:, 0]
    digests = [job.images.digests[row] for row in rows[kept.numpy()].tolist()]
    opinions.of_rows(kept).save(job.folder.added_file(runs.OPINIONS_FILE), digests)


@torch.no_grad()
def _remember_exceptions(
    head: Head, features: Tensor, rows: Tensor, beliefs: Beliefs, follows_beliefs: bool
) -> None:
    """Make `head` give the labelled images their labels and, if it `follows_beliefs`, the other
    images at `rows` the decisions that it could not learn."""
    is_given = beliefs.labels != UNLABELLED
    if not (follows_beliefs or is_given.any()):
        return
    device = head.sharpness.device
    probabilities, unknown = (part.cpu() for part in head(features[rows].to(device)))
    wanted, wanted_unknown = beliefs.as_model_outputs()
    differs = probabilities.argmax(dim=1) != wanted.argmax(dim=1)
    if wanted_unknown is None:  # the head's score stays, but a labelled image is of its class
        wanted_unknown = unknown.masked_fill(is_given, 0)
        differs |= is_given & (unknown > UNKNOWN_THRESHOLD)
    else:
        is_unknown = wanted_unknown > UNKNOWN_THRESHOLD
        differs = (differs & ~is_unknown) | (is_unknown != (unknown > UNKNOWN_THRESHOLD))

    urgency = differs * (follows_beliefs * beliefs.probabilities.amax(dim=1) + 2 * is_given)
    urgency += 0.001 * is_given  # for their confidence alone
    count = max(
        int((differs & is_given).sum()), min(int(urgency.count_nonzero()), _MOST_EXCEPTIONS)
    )
    if count:
        kept = urgency.argsort(descending=True, stable=True)[:count]
        exceptions = RememberedAnswers.of(features, rows[kept], wanted[kept], wanted_unknown[kept])
        head.exceptions = exceptions.to(device)
        head.shape = replace(head.shape, exception_count=count)


def _describe_labels(
    job: Job, settings: AdaptSettings, rows: np.ndarray, beliefs: Beliefs
) -> dict[str, Any]:
    images, names = job.images, beliefs.label_names
    path_of = dict(zip(images.rows.tolist(), images.paths, strict=True))
    doubted = [
        {"path": path_of[rows[at]], "label": names[beliefs.labels[at]], "likely": names[likely]}
        for at, likely in beliefs.doubted
    ]
    if doubted:
        shown = "; ".join(
            f"{each['path']} is labelled {each['label']!r} but looks like {each['likely']!r}"
            for each in doubted[:_DOUBTED_SHOWN]
        )
        logger.warning(
            f"{len(doubted):,} of the labels may be mistaken. They are kept, and the report lists "
            f"them: {shown}."
        )
    return {
        "file": None if settings.labels_file is None else str(settings.labels_file.absolute()),
        "count": int((beliefs.labels != UNLABELLED).sum()),
        "doubted": doubted,
    }
