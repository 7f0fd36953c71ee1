"""Writes answers as a file of saved answers, which can stand in for the black box."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bbda.files.storage import replacing
from bbda.files.tables import path_cell, text_cell, write_table
from bbda.files.text import JSON_SUFFIXES
from bbda.images import ImageSet
from bbda.sources.answers import Answers


def export_answers(answers: Answers, images: ImageSet, file: Path) -> int:
    """Write JSON Lines, a JSON list or wide CSV, by the suffix; returns the number of rows.

    Scores are probabilities over the user's classes. Unseen classes are left out.
    """
    rows = [
        (path, row)
        for path, row in zip(images.paths, images.rows.tolist(), strict=True)
        if answers.answered[row]
    ]
    if file.suffix.lower() in JSON_SUFFIXES:
        records = (json.dumps({"path": path} | _answer(answers, row)) for path, row in rows)
        with replacing(file) as scratch, scratch.open("w", encoding="utf-8") as text:
            if file.suffix.lower() == ".json":
                text.writelines(["[\n", ",\n".join(records), "\n]\n"])
            else:
                text.writelines(f"{record}\n" for record in records)
    elif answers.label_only:
        labelled = ((path, next(_seen(answers, row))[0]) for path, row in rows)
        cells = ([path_cell(path), text_cell(label)] for path, label in labelled)
        write_table(file, ["path", "label"], cells)
    else:
        blank = dict.fromkeys(answers.classes, "")
        cells = (
            [path_cell(path), *(blank | dict(_seen(answers, row))).values()] for path, row in rows
        )
        write_table(file, ["path", *answers.classes], cells)
    return len(rows)


def _answer(answers: Answers, row: int) -> dict[str, object]:
    scores = {name: float(score) for name, score in _seen(answers, row)}
    return {"label": next(iter(scores))} if answers.label_only else {"scores": scores}


def _seen(answers: Answers, row: int) -> Iterator[tuple[str, str]]:
    columns = np.flatnonzero(answers.seen[row])
    scores = answers.probabilities()[row, columns].tolist()
    names = (answers.classes[column] for column in columns.tolist())
    return zip(names, map("{:.7g}".format, scores), strict=True)
