"""`bbda.evaluate`: gathering the labels and both classifiers' answers for a folder."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bbda.evaluation.comparison import Evaluation, compare
from bbda.evaluation.labels import read_truth
from bbda.images import ImageSet
from bbda.predictions import UNANSWERED, Predictions
from bbda.runs import Run, open_run


def evaluate(
    run: Run | str | Path | None = None,
    data: str | Path | None = None,
    labels: str | Path | None = None,
    *,
    unknown_threshold: float | None = None,
    assume_random: bool = False,
    device: str = "auto",
    cache_dir: str | Path | None = None,
) -> Evaluation:
    """Score a run's model and its source against true labels.

    Args:
        run: By default the latest run.
        data: A folder of images, or a file of embeddings, to score in place of the run's own.
        labels: A label file or a saved review. By default, the images' class subfolders.
        unknown_threshold: Replaces the model's. The source keeps the SO++ rule.
        assume_random: The images in `labels` were drawn at random.
    """
    run = open_run(run)
    if data is None:
        adapted, source, root = run.predictions, run.source_predictions, run.target_dir
    else:
        from bbda.models.model import load

        adapted, images = load(run.folder, device).predict_images(data, None, cache_dir)
        source, root = _answers_in_run(run, images), images.root
    truth = read_truth(labels, adapted.paths, run.classes, root)
    return compare(adapted.with_threshold(unknown_threshold), source, truth, assume_random)


def _answers_in_run(run: Run, images: ImageSet) -> Predictions:
    """What the source said about those of `images` that the run holds too, under any name."""
    source = run.source_predictions
    row_by_digest = {run.digests[row]: row for row in np.flatnonzero(source.answered).tolist()}
    rows = np.array([row_by_digest.get(digest, -1) for digest in images.digests])[images.rows]
    return replace(
        source,
        paths=images.paths,
        best_class=np.where(rows < 0, UNANSWERED, source.best_class[rows]),
        class_probability=source.class_probability[rows],
        unknown_score=source.unknown_score[rows],
    )
