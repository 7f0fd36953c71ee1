"""RUN/report.html: how far the model can be trusted, what the run changed, and what to do next."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbda.evaluation.acceptance import read_acceptance
from bbda.evaluation.classifiers import Classifiers, on_own_images
from bbda.evaluation.commands import Commands
from bbda.evaluation.comparison import OnlyTaughtImages, compare, read_labels_for
from bbda.evaluation.geometry import sample_rows
from bbda.evaluation.groups import unknown_groups, write_groups
from bbda.evaluation.results import Evaluation
from bbda.evaluation.strata import disagreeing
from bbda.files.storage import user_path
from bbda.files.tables import TableSource
from bbda.images.labels import NoClassFolders
from bbda.pages import charts, overview
from bbda.pages.caching import cached_call
from bbda.pages.rendering import write_page
from bbda.pages.thumbnails import thumbnails
from bbda.predictions import UNLABELLED
from bbda.runs import REPORT_FILE, Run, open_run

_THUMBNAIL_SIDE = 160
_GALLERY_IMAGES = 24
_GROUP_IMAGES = 8


@dataclass(frozen=True)
class _Gallery:
    """The first few of `size` images."""

    rows: list[int]
    size: int


@dataclass(frozen=True)
class _Scoring:
    evaluation: Evaluation
    truth: np.ndarray
    """(n,) the labels that were scored, and UNLABELLED elsewhere."""
    options: list[str | Path]
    """What gives `bbda eval` the same labels."""


def report(
    run: Run | str | Path | None = None,
    labels: TableSource | None = None,
    *,
    assume_random: bool = False,
    unknown_threshold: float | None = None,
) -> Path:
    """Refresh a run's report, with scores from `labels` or else from class subfolders, if any."""
    run = open_run(run)
    classifiers = on_own_images(run, unknown_threshold)
    try:
        scoring = _score(classifiers, labels, assume_random)
    except (NoClassFolders, OnlyTaughtImages):
        if labels is not None:
            raise
        scoring = None
    return _write(classifiers, Commands(run.folder, unknown_threshold), scoring)


def write_report(run: Run, final_folder: Path | None = None) -> Path:
    """The report without scores, and the groups. Name `final_folder` if the run will be moved."""
    return _write(on_own_images(run), Commands(final_folder or run.folder), None)


def _score(classifiers: Classifiers, labels: TableSource | None, assume_random: bool) -> _Scoring:
    truth = read_labels_for(classifiers, labels)
    evaluation = compare(classifiers, truth, assume_random, overview.USUAL_PRECISION)
    options: list[str | Path] = ["--assume-random"] if assume_random else []
    if isinstance(labels, str | Path):
        options += ["--labels", user_path(labels)]
    scored = np.where(classifiers.taught, UNLABELLED, truth.class_indices)
    return _Scoring(evaluation, scored, options)


def _write(classifiers: Classifiers, commands: Commands, scoring: _Scoring | None) -> Path:
    run, adapted, source = classifiers.run, classifiers.adapted, classifiers.source
    record, evaluation = run.record, scoring.evaluation if scoring else None
    is_unknown = adapted.class_indices == len(run.classes)
    found = cached_call(run, unknown_groups, run.features, is_unknown) if is_unknown.any() else []
    write_groups(run.folder, run.paths, found)

    groups = [_Gallery(rows[:_GROUP_IMAGES].tolist(), len(rows)) for rows in found]
    changed = np.flatnonzero(disagreeing(adapted, source))
    changes = _Gallery(changed[sample_rows(len(changed), _GALLERY_IMAGES)].tolist(), len(changed))
    by_confidence = np.argsort(adapted.confidence, kind="stable")
    unsure = by_confidence[~classifiers.taught[by_confidence]][:_GALLERY_IMAGES].tolist()
    doubted = (record.get("labels") or {}).get("doubted", [])
    doubts = _by_row(run, doubted[:_GALLERY_IMAGES])
    shown = [*changes.rows, *unsure, *doubts, *(row for group in groups for row in group.rows)]
    pictures = thumbnails(run, shown, _THUMBNAIL_SIDE)

    kept = read_acceptance(run.folder)
    if kept and kept.unknown_threshold != adapted.unknown_threshold:
        kept = None
    # A review holds more than its share of mistakes, so its counts would mislead.
    has_counts = scoring and scoring.evaluation.adapted and scoring.evaluation.coverage != "review"
    curves = {name: charts.curve(values) for name, values in record["history"]["curves"].items()}
    options = scoring.options if scoring else []
    file = run.folder / REPORT_FILE
    write_page(
        file,
        "report.html",
        name=run.folder.resolve().name,
        folder=run.target_dir.name,
        record=record,
        checks=record["checks"],
        commands=commands,
        image_count=len(adapted),
        answered_count=int(source.answered.sum()),
        is_training_set=classifiers.is_training_set,
        evaluation=evaluation,
        kept=kept,
        weakest=overview.weakest_classes(classifiers, evaluation),
        step=overview.next_step(classifiers, evaluation, kept, commands, options, bool(pictures)),
        confusion=scoring and has_counts and charts.confusion(adapted, source, scoring.truth),
        counts=charts.class_counts(adapted, source),
        feature_map=charts.feature_map(run, adapted, source),
        histogram=None if adapted.unknown_threshold is None else charts.unknown_histogram(adapted),
        noise_rates=record["history"]["noise_rates"],
        curves={name: curve for name, curve in curves.items() if curve},
        changes=changes,
        unsure=unsure,
        doubts=doubts,
        doubt_count=len(doubted),
        groups=groups,
        has_pictures=bool(pictures),
        images=_captions(classifiers, shown, pictures),
    )
    return file


def _by_row(run: Run, doubted: list[dict[str, str]]) -> dict[int, dict[str, str]]:
    by_path = {doubt["path"]: doubt for doubt in doubted}
    rows = {path: row for row, path in enumerate(run.paths) if path in by_path}
    return {rows[path]: doubt for path, doubt in by_path.items() if path in rows}


def _captions(
    classifiers: Classifiers, rows: list[int], pictures: dict[int, str]
) -> dict[int, dict[str, Any]]:
    adapted, source = classifiers.adapted, classifiers.source
    names, decisions, confidence = adapted.label_names, adapted.class_indices, adapted.confidence
    is_source_unsure = source.class_indices == len(source.classes)
    return {
        row: {
            "path": adapted.paths[row],
            "picture": pictures.get(row),
            "label": names[decisions[row]],
            "confidence": float(confidence[row]),
            "is_given": bool(classifiers.taught[row]),
            "source_label": names[source.best_class[row]],
            "is_source_unsure": bool(is_source_unsure[row]),
        }
        for row in rows
    }
