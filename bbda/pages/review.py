"""`bbda.review`: a page on which a person labels a stratified random sample of the images."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bbda.errors import InputError
from bbda.evaluation.classifiers import Classifiers, on_own_images, own_images, with_earlier_run
from bbda.evaluation.commands import Commands
from bbda.evaluation.geometry import unit_rows
from bbda.evaluation.review_plan import MAX_REVIEW, USUAL_REVIEW, ReviewPlan
from bbda.evaluation.strata import disagreeing
from bbda.files.label_files import REVIEW_HEADER
from bbda.files.storage import refuse_overwrite, user_path
from bbda.files.tables import path_cell, read_table, text_cell, write_table
from bbda.images.labels import NONE_OF_THESE
from bbda.pages.rendering import write_page
from bbda.pages.thumbnails import thumbnails
from bbda.runs import Run, open_run

logger = logging.getLogger(__name__)

SAVED_REVIEW = "review.csv"
"""The name that the page saves its answers under."""

_REVIEW_FILE = "review.html"
_PICTURE_SIDE = 512
_SUGGESTIONS = 2


@dataclass(frozen=True)
class Review:
    page: Path
    """The page, or the table to fill in."""
    paths: list[str]
    """The sample, in the order shown."""
    disagreements: int
    """Among all the images that could be drawn."""
    labels: Path
    """The file that will hold the answers."""


def review(
    run: Run | str | Path | None = None,
    out: str | Path | None = None,
    *,
    count: int = USUAL_REVIEW,
    against: Run | str | Path | None = None,
    unknown_threshold: float | None = None,
    force: bool = False,
) -> Review:
    """Write the review page, by default into the run folder. `evaluate` reads what it saves.

    If `out` ends in .csv, it is a table with empty labels instead. If that file holds a shorter
    review of the same run, it keeps its answers and gains the further rows. With `against`, the
    review judges between this run and that earlier one, in place of the source.
    """
    if not 1 <= count <= MAX_REVIEW:
        raise InputError(f"--count must be from 1 to {MAX_REVIEW:,}, not {count}.")
    run, earlier = open_run(run), None if against is None else open_run(against)
    file = run.folder / _REVIEW_FILE if out is None else user_path(out)
    is_table = file.suffix.lower() == ".csv"
    may_extend = is_table and file.is_file() and not force
    refuse_overwrite(file, force or out is None or may_extend)
    classifiers = on_own_images(run, unknown_threshold)
    if earlier is not None:
        classifiers = with_earlier_run(classifiers, earlier, own_images(run))
    if classifiers.is_training_set or classifiers.taught.all():
        raise InputError(
            f"Every image of {run.folder} taught a model, so none can show its accuracy. "
            "Score other images with `bbda eval --data DIR`."
        )
    plan = ReviewPlan(classifiers)
    rows = plan.order[:count].tolist()
    header = ["path", "label", REVIEW_HEADER]
    table = [[path_cell(run.paths[row]), "", plan.mark(len(rows))] for row in rows]
    if not run.target_dir.is_file():  # a row of embeddings has no content hash
        header.append("sha256")
        table = [[*cells, run.digests[row]] for cells, row in zip(table, rows, strict=True)]

    if may_extend:
        _extend_table(file, plan, header, table)
    elif is_table:
        write_table(file, header, table)
    else:
        pictures = _pictures(run, rows)
        items = zip(table, map(pictures.get, rows), _suggestions(classifiers, rows), strict=True)
        classes = classifiers.adapted.classes
        sample = {
            "name": plan.mark(0),  # a longer review takes over a shorter one's answers
            "file": SAVED_REVIEW,
            "header": header,
            "classes": classes,
            "cells": [*map(text_cell, classes), NONE_OF_THESE],
            "items": [dict(zip(("row", "picture", "suggested"), i, strict=True)) for i in items],
        }
        against_folder = None if earlier is None else earlier.folder.resolve()
        commands = Commands(run.folder.resolve(), unknown_threshold, against_folder)
        command = commands.line("eval", "--labels", SAVED_REVIEW)
        write_page(
            file, "review.html", name=run.folder.resolve().name, sample=sample, command=command
        )
    differs = disagreeing(classifiers.adapted, classifiers.baseline) & ~classifiers.taught
    labels = file if is_table else Path(SAVED_REVIEW)
    return Review(file, [run.paths[row] for row in rows], int(differs.sum()), labels)


def _extend_table(file: Path, plan: ReviewPlan, header: list[str], table: list[list[str]]) -> None:
    """Add to a shorter review's file the rows of `table` that it lacks. Refuse any other file."""
    taken = InputError(
        f"{file} already exists, and is no shorter review of this run. Name another file, or pass "
        "--force to replace it."
    )
    saved = read_table(file)
    if saved is None or (marks := saved.column(REVIEW_HEADER)) is None:
        raise taken
    rows = dict(saved.full_rows())  # by line number
    count = plan.marked_count(cells[marks] for cells in rows.values())
    if not 0 < count < len(table):
        raise taken
    columns = list(map(saved.column, header))
    if min(rows) != 2 or columns[0] is None:  # rewriting would lose any lines above the header
        raise InputError(
            f"To extend the review in {file}, make its first line the header, with the column "
            "`path`, and its second line the first image."
        )
    added = (dict(zip(columns, cells, strict=True)) for cells in table[count:])
    new_rows = ([cells.get(at, "") for at in range(len(saved.header))] for cells in added)
    write_table(file, saved.header, [*rows.values(), *new_rows])


def _pictures(run: Run, rows: list[int]) -> dict[int, str]:
    pictures = thumbnails(run, rows, _PICTURE_SIDE)
    if not pictures:
        raise InputError(
            f"A review page shows the run's image files, and they are not in {run.target_dir}. Put "
            f"them back, or pass --out {SAVED_REVIEW} for a table of the images to label."
        )
    if len(pictures) < len(rows):
        logger.warning("%d image(s) have gone or changed since the run.", len(rows) - len(pictures))
    return pictures


def _suggestions(classifiers: Classifiers, rows: list[int]) -> list[list[int]]:
    """Two classes for each image: the models', and where those are fewer, the most similar others.

    A lone suggestion would invite a nod, and so flatter the model.
    """
    models, features = (classifiers.adapted, classifiers.baseline), classifiers.run.features
    class_count = len(classifiers.adapted.classes)
    sums = np.zeros((class_count, features.shape[1]), np.float32)
    for model in models:
        np.add.at(sums, model.best_class[model.answered], features[model.answered])
    similarity = unit_rows(features[rows]) @ unit_rows(sums).T
    for model in models:
        for position, label in enumerate(model.class_indices[rows].tolist()):
            if 0 <= label < class_count:
                similarity[position, label] = np.inf
    # Sorted, so that neither the page nor its source tells which model said what.
    return np.sort(np.argsort(-similarity, axis=1)[:, :_SUGGESTIONS], axis=1).tolist()
