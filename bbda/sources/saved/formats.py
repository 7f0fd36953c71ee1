"""Parses files of saved answers: wide and long tables, JSON Lines and JSON."""

import logging
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from bbda.errors import InputError
from bbda.files.tables import (
    MISSING,
    Content,
    Table,
    cell_of,
    plain_text,
    records_table,
    table_of,
    whole_number,
)
from bbda.files.text import (
    JSON_SUFFIXES,
    is_json_lines,
    json_lines,
    lines_of,
    parse_structure,
    read_text,
)
from bbda.files.titles import Role, path_columns, role_of
from bbda.names import MAX_CLASSES, TOO_MANY_CLASSES
from bbda.sources.reading.scores import NO_SCORE, ONE_SCORE, ScoreTable, with_repeats_numbered
from bbda.sources.reading.shapes import named_scores, read_answer
from bbda.sources.saved.collector import ScoreCollector
from bbda.sources.saved.columns import find_layout

logger = logging.getLogger(__name__)

_ANSWER_KEYS = (
    *("scores", "answer", "predictions", "probabilities", "probs", "logits", "prediction"),
    *("output", "outputs", "result", "results", "response", "labels"),
)
_ROWS_EXAMINED = 5000
_CELLS_EXAMINED = 200_000
_LEAST_ROWS_TO_DOUBT = 10

NumberedRecord = tuple[int, dict[str, Any]]


def read_saved(file: Path, listed: Sequence[str] = ()) -> tuple[list[str], ScoreTable]:
    """The paths that have an answer, and one table row for each. `listed` names the classes."""
    collector = ScoreCollector(str(file))
    if file.suffix.lower() in JSON_SUFFIXES:
        _read_json(collector, file, listed)
    elif table := table_of(Content(str(file), file, read_text(file))):
        _read_table(collector, table, listed)
    else:
        raise InputError(
            f"{file} has no header. Saved answers start with `path` and a column for each class, "
            "or with path,label,score."
        )
    if collector.missing_scores:
        logger.warning(f"{file}: {collector.missing_scores:,} scores are NaN, and count as unseen.")
    paths, scores = collector.finish()
    return paths, _with_both_classes(scores, file) if len(listed) <= 2 else scores


def _read_table(collector: ScoreCollector, table: Table, listed: Sequence[str]) -> None:
    if len(table.header) > 2 * MAX_CLASSES:
        raise InputError(f"{table.origin} cannot be used: {TOO_MANY_CLASSES}.")
    table = replace(table, rows=table.full_rows(may_be_short=False))
    first, table = table.peek(min(_ROWS_EXAMINED, _CELLS_EXAMINED // max(len(table.header), 1)))
    if not first:
        return
    if (path := table.path_column(first)) is None:
        raise table.error(first[0][0], 'no field names the image. Add "path"')
    layout = find_layout(table, first, path, listed)
    if layout.pairs:
        _read_long(collector, table, path, layout.pairs, listed)
    else:
        _read_wide(collector, table, path, layout.classes or {layout.one_score or 0: ONE_SCORE})


def _read_long(
    collector: ScoreCollector,
    table: Table,
    path: int,
    pairs: list[tuple[int, int | None]],
    listed: Sequence[str],
) -> None:
    last_path, column_of = None, dict[str, int]()
    no_label = MISSING - set(listed)
    for line, cells in table.rows:
        if cells[path] != last_path:
            last_path = cells[path]
            collector.start(plain_text(last_path), line)
        for label, score in pairs:
            name, value = cells[label], NO_SCORE
            if score is not None and cells[score]:
                try:
                    value = float(cells[score])
                except ValueError:
                    value = collector.number(cells[score], line)
                if value != value:
                    collector.missing_scores += 1
                    continue
            elif name in no_label:
                continue
            if name:
                if name not in column_of:
                    column_of[name] = collector.labels[_label_text(name, listed)]
                collector.columns.append(column_of[name])
                collector.values.append(value)


def _label_text(cell: str, listed: Sequence[str]) -> str:
    """pandas writes the class 2 as 2.0 once its column has a gap, and NumPy as 2.0e+00."""
    is_float = (cell.endswith(".0") or "e+" in cell.lower()) and cell not in listed
    return (is_float and whole_number(cell)) or plain_text(cell)


def _read_wide(collector: ScoreCollector, table: Table, path: int, names: dict[int, str]) -> None:
    classes, labels = list(names), with_repeats_numbered(list(names.values()))
    every_column = collector.labels.columns(labels).tolist()
    span = slice(classes[0], classes[-1] + 1)
    for line, cells in table.rows:
        collector.start(plain_text(cells[path]), line)
        texts, columns = cells[span], every_column
        if len(texts) != len(classes):
            texts = [cells[at] for at in classes]
        if not all(texts):
            texts, columns = list(filter(None, texts)), list(compress(columns, texts))
        try:
            values = list(map(float, texts))
        except ValueError:
            values = [collector.number(text, line) for text in texts]
        if math.isnan(sum(values)):  # like an empty cell, NaN leaves the class unseen
            columns = list(compress(columns, (value == value for value in values)))
            collector.missing_scores += len(values) - len(columns)
            values = [value for value in values if value == value]
        collector.columns.fromlist(columns)
        collector.values.fromlist(values)


def _with_both_classes(table: ScoreTable, file: Path) -> ScoreTable:
    """The better of two classes has at least half, so `cat,0.03` and `dog,0.97` give P(dog)."""
    values, is_second = table.values, table.columns == 1
    is_top_one = len(table.labels) == 2 and (table.counts == 1).all()
    if not (is_top_one and (values >= 0).all() and (values <= 1).all()):
        return table
    means = [values[~is_second].mean(), values[is_second].mean()]
    is_too_few = len(values) < _LEAST_ROWS_TO_DOUBT and max(means) <= 0.5
    if min(means) >= 0.5 or is_too_few:
        return table
    is_higher = is_second == (means[1] > means[0])
    if (values[is_higher] < 0.5).any() or (values[~is_higher] > 0.5).any():
        raise InputError(
            f"{file}: the scores seem to be those of {table.labels[int(np.argmax(means))]!r}, "
            "whatever the column of labels says. If so, delete that column. If there are more "
            "classes than these two, list them with --classes."
        )
    return replace(table, values=np.where(is_higher, values, 1 - values))


def _read_json(collector: ScoreCollector, file: Path, listed: Sequence[str]) -> None:
    records = _records(collector, file)
    first = list(islice(records, _ROWS_EXAMINED))
    records = chain(first, records)
    if any(_holds_answer(record) for _, record in first):
        _read_nested(collector, records)
    else:
        collector.unit = "row"
        _read_table(collector, records_table(str(file), [record for _, record in records]), listed)


def _records(collector: ScoreCollector, file: Path) -> Iterator[NumberedRecord]:
    """From an object a line, a list of objects, or one object that maps paths to answers."""
    text = read_text(file)
    numbered: Iterable[tuple[int, Any]]
    if is_json_lines(text) or not text.strip():
        numbered = json_lines(file, lines_of(text))
    else:
        collector.unit, content = "row", parse_structure(file, text)
        if isinstance(content, dict) and not path_columns(list(map(str, content))):
            content = [
                {"path": path} | (answer if _is_record(answer) else {"answer": answer})
                for path, answer in content.items()
            ]
        numbered = enumerate(content if isinstance(content, list) else [content], 1)
    del text
    for number, record in numbered:
        if not isinstance(record, dict):
            raise _no_path(collector, number)
        yield number, record


def _is_record(answer: Any) -> bool:
    """Whether an object has named fields, as opposed to a score for each class."""
    return isinstance(answer, dict) and not all(isinstance(v, float) for v in answer.values())


def _holds_answer(record: Mapping[str, Any]) -> bool:
    return any(isinstance(record.get(key), dict | list) for key in _ANSWER_KEYS)


def _read_nested(collector: ScoreCollector, records: Iterable[NumberedRecord]) -> None:
    for line, record in records:
        keys = ["path"] if "path" in record else list(record)
        if not (columns := path_columns(keys)):
            raise _no_path(collector, line)
        collector.start(cell_of(record.pop(keys[columns[0]])), line)
        try:
            labels, values = _json_answer(record)
        except (ValueError, TypeError) as error:
            raise collector.error(line, str(error)) from None
        collector.columns.extend(map(collector.labels.__getitem__, labels))
        collector.values.frombytes(values.tobytes())


def _no_path(collector: ScoreCollector, line: int) -> InputError:
    return collector.error(
        line, 'expected an object such as {"path": "a.jpg", "scores": {"cat": 1}}'
    )


def _json_answer(record: dict[str, Any]) -> tuple[Iterable[str], np.ndarray | array]:
    scores = record.get("scores")
    if type(scores) is dict:  # the usual form, without the general reader's cost for each line
        try:
            if not math.isnan(sum(scores.values())):
                return scores, array("f", scores.values())
        except (TypeError, OverflowError):
            pass
    names = next((record[key] for key in ("labels", "classes") if key in record), ())
    key = next((key for key in _ANSWER_KEYS if isinstance(record.get(key), dict | list)), None)
    key = key or next(filter(record.__contains__, _ANSWER_KEYS), None)
    if key is None:
        fields = {k: v for k, v in record.items() if role_of(k) is not Role.BOOKKEEPING}
        return read_answer(fields or None)
    answer = record[key]
    is_parallel = isinstance(names, list) and isinstance(answer, list) and answer is not names
    if is_parallel and all(isinstance(score, int | float) for score in answer):
        return named_scores(names, answer)
    return read_answer(answer)
