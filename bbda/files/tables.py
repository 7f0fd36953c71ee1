"""The one reader of users' tables, and the one writer of CSV for spreadsheets."""

import csv
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from bbda.errors import InputError
from bbda.files.storage import replacing, user_path
from bbda.files.text import is_structured, lines_of, parse_structure, read_text
from bbda.files.titles import is_path_title, path_columns, words_of

TableSource = Any
"""A file's path, a dict, a list of dicts, or a Series or data frame of pandas or its like."""

Row = tuple[int, list[str]]

MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
"""How R, pandas, databases and spreadsheets write an empty cell.

`None` is not among them: no table writer uses it, and it is a common class, as in `None, Mild`.
"""

CODE_FENCE = "```"

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20
_MAX_LINES_OF_HEADER = 200
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|tiff?|hei[cf]|jp2|p[pg]m)\s*$", re.I)
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:[.,]0+)?")
_WITH_EXPONENT = re.compile(r"[0-9](?:\.[0-9]+)?[eE]\+0[0-9]")


@dataclass(frozen=True)
class Table:
    """Cells as text, below their titles.

    Attributes:
        origin: What messages call the table.
        rows: Yields (number, cells) once, without blank rows. Cells are stripped, but for paths.
        unit: What the rows' numbers count.
    """

    origin: str
    header: list[str]
    rows: Iterator[Row]
    unit: str = "line"

    def column(self, *titles: str) -> int | None:
        """The position of the first of `titles` that heads a column, however that is spelt."""
        spelt = list(map(words_of, self.header))
        return next((spelt.index(words) for words in map(words_of, titles) if words in spelt), None)

    def error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.origin}, {self.unit} {number}: {problem}.")

    def full_rows(self, may_be_short: bool = True) -> Iterator[Row]:
        """The rows, each with a cell for every title."""
        width = len(self.header)
        for number, cells in self.rows:
            if len(cells) != width:
                if any(cells[width:]) or (len(cells) < width and not may_be_short):
                    raise self.error(
                        number,
                        f"{len(cells)} cells under a header of {width}. Complete the row, or put "
                        "names and numbers that hold the separator in double quotes",
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            yield number, cells

    def peek(self, count: int) -> tuple[list[Row], "Table"]:
        """The first rows, and a table to use from now on, which still has them."""
        first = list(islice(self.rows, count))
        return first, replace(self, rows=chain(first, self.rows))

    def path_column(self, rows: Sequence[Row]) -> int | None:
        """The column that names the images, by its cells in `rows` or else by its title."""
        by_title = path_columns(self.header)
        first = next((cells for _, cells in rows), [])[: len(self.header)]
        by_cells = [at for at, cell in enumerate(first) if _IMAGE_NAME.search(cell)]
        return next(chain(filter(by_cells.__contains__, by_title), by_cells, by_title), None)


@dataclass(frozen=True)
class Content:
    """What the user gave: a file's `text`, or else the lists and dicts in `structure`."""

    origin: str
    file: Path | None = None
    text: str | None = None
    structure: Any = None


def open_content(source: TableSource, name: str) -> Content:
    """`name` is what messages call a source that is no file."""
    if isinstance(source, str | os.PathLike):
        file = user_path(os.fspath(source))
        text = read_text(file)
        if is_structured(file, text) and text.strip():
            return Content(str(file), file, structure=parse_structure(file, text))
        return Content(str(file), file, text)
    if hasattr(source, "to_dicts"):  # polars
        source = source.to_dicts()
    elif hasattr(source, "columns") and hasattr(source, "reset_index"):
        has_own_index = source.index.dtype.kind not in "iu" or source.index.name is not None
        is_repeated = source.index.name in source.columns
        source = source.reset_index(drop=is_repeated or not has_own_index).to_dict("records")
    elif hasattr(source, "to_dict"):  # a Series
        source = source.to_dict()
    elif hasattr(source, "tolist"):  # an array or a tensor
        source = source.tolist()
    if not isinstance(source, Mapping | list | tuple):
        raise InputError(
            f"{name} must be a file's path, a dict or a data frame, not {type(source).__name__}."
        )
    return Content(name, structure=source)


def table_of(content: Content, is_key: Callable[[str], bool] = is_path_title) -> Table | None:
    """The table in CSV text, in a list of records or in a dict of columns; None if there is none.

    CSV's header is the first row of two or more cells with a title that `is_key`. That row also
    settles the delimiter, and rows above it are passed over.
    """
    if content.text is not None:
        return _csv_table(content.origin, content.text, is_key)
    records = content.structure
    if isinstance(records, Mapping) and any(is_key(str(title)) for title in records):
        columns = list(records.values())
        if all(
            isinstance(cells, list | tuple) and len(cells) == len(columns[0]) for cells in columns
        ):
            records = [dict(zip(records, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(records, list | tuple) and all(isinstance(r, Mapping) for r in records):
        return records_table(content.origin, records)
    return None


def read_table(file: Path, is_key: Callable[[str], bool] = is_path_title) -> Table | None:
    return table_of(open_content(file, str(file)), is_key)


def records_table(origin: str, records: Sequence[Mapping[Any, Any]]) -> Table:
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    header = [str(key).strip() for key in keys]
    rows = (
        (number, [cell_of(record.get(key)) for key in keys])
        for number, record in enumerate(records, 1)
    )
    return Table(origin, header, _tidied(rows, header), "row")


def cell_of(value: Any) -> str:
    """A value from JSON or Python as CSV would hold it."""
    if isinstance(value, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) <= 1:
        return cell_of(value[0]) if value else ""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


def parse_number(cell: str) -> float | None:
    """A number as a spreadsheet may write it; NaN if the cell is empty, and None if it is text."""
    if cell in MISSING or cell.upper() in MISSING or cell == "None":
        return math.nan
    try:
        value = float(cell.removesuffix("%").replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value / 100 if cell.endswith("%") else value


def whole_number(cell: str) -> str | None:
    """`7` for `7`, `007`, `7.0` and `7.0e+00`, as spreadsheets and NumPy write it; else None."""
    match = _WHOLE_NUMBER.fullmatch(str(float(cell)) if _WITH_EXPONENT.fullmatch(cell) else cell)
    return match[1] if match else None


def ends_in_a_total(names: Sequence[str], numbers: Sequence[float | None]) -> bool:
    """Whether the last row is a spreadsheet's sum of the others."""
    if not names or names[-1].casefold() not in ("total", "sum") or numbers[-1] is None:
        return False
    return math.isclose(2 * numbers[-1], sum(filter(None, numbers)), rel_tol=0.01)


def _csv_table(origin: str, text: str, is_key: Callable[[str], bool]) -> Table | None:
    lines = lines_of(text)
    opening = list(islice(lines, _MAX_LINES_ABOVE_HEADER + _MAX_LINES_OF_HEADER))
    headers = list(_possible_headers(opening))
    # In a file with no header, the row `1.jpg,photo` must not pass for one.
    titled = (header for header in headers if not any(map(_IMAGE_NAME.search, header[0])))
    found = next((header for header in titled if any(map(is_key, header[0]))), None)
    if found is None and is_key is is_path_title:
        found = _header_above_file_names(headers)
    if found is None:
        return None
    header, delimiter, end = found
    rows = _rows(origin, chain(opening[end:], lines), delimiter, end)
    # Files that were joined end to end repeat their header, and a pasted one may keep its fence.
    rows = (row for row in _tidied(rows, header) if row[1] not in (header, [CODE_FENCE]))
    return Table(origin, list(map(plain_text, header)), rows)


def _possible_headers(opening: list[str]) -> Iterator[tuple[list[str], str, int]]:
    """Each early row of two or more cells: its cells, its delimiter and the line that ends it."""
    for start in range(min(len(opening), _MAX_LINES_ABOVE_HEADER)):
        readings = []
        for delimiter in _DELIMITERS:
            reader = csv.reader(opening[start:], delimiter=delimiter, skipinitialspace=True)
            try:
                cells = list(map(str.strip, next(reader)))
            except csv.Error:
                continue
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > 1:
                readings.append((cells, delimiter, start + reader.line_num))
        # The right delimiter leaves no other in the first title.
        yield from sorted(readings, key=lambda row: any(mark in row[0][0] for mark in _DELIMITERS))


def _header_above_file_names(
    rows: list[tuple[list[str], str, int]],
) -> tuple[list[str], str, int] | None:
    for position, (cells, delimiter, _) in enumerate(rows):
        if any(map(_IMAGE_NAME.search, cells)):
            above = [row for row in rows[:position] if row[1] == delimiter]
            return above[-1] if above and len(above[-1][0]) >= len(cells) else None
    return None


def _rows(origin: str, lines: Iterable[str], delimiter: str, lines_before: int) -> Iterator[Row]:
    # The last line gives an empty row, unless an open quote swallows it as it did the rest.
    reader = csv.reader(chain(lines, ["\n"]), delimiter=delimiter, skipinitialspace=True)
    line, next_line, row = 0, lines_before + 1, list[str]()
    try:
        for row in reader:
            line, next_line = next_line, lines_before + reader.line_num + 1
            yield line, row
    except csv.Error as error:
        raise InputError(f"{origin}, line {next_line}: {error}. Check its quotes.") from error
    if row:
        raise InputError(f"{origin}, line {line}: a double quote is never closed. Close it.")


def _tidied(rows: Iterable[Row], header: Sequence[str]) -> Iterator[Row]:
    paths = path_columns(header)[:1]  # a file's name may end in a space
    for number, row in rows:
        cells = list(map(str.strip, row))
        if any(cells):
            for at in paths:
                if at < len(row) and cells[at]:
                    cells[at] = row[at]
            yield number, cells


def text_cell(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula; `plain_text` undoes it."""
    return f"'{text}" if _FORMULA.match(text) else text


def plain_text(cell: str) -> str:
    """The text that `text_cell` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def path_cell(path: str) -> str:
    """Like `text_cell`, but the result is still a working relative path."""
    return f"./{path}" if _FORMULA.match(path) or path[:1].isspace() else path


def write_table(
    file: Path | TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Write CSV to a stream or, atomically and as UTF-8, to a path.

    Pass names through `text_cell` and paths through `path_cell`.
    """
    with ExitStack() as stack:
        if isinstance(file, Path):
            scratch = stack.enter_context(replacing(file))
            file = stack.enter_context(
                scratch.open("w", encoding="utf-8", errors="backslashreplace")
            )
        # Python quotes a carriage return in a cell only if the line ending has one too.
        write = file.write
        writer = csv.writer(SimpleNamespace(write=lambda line: write(f"{line[:-2]}\n")))
        writer.writerow(map(text_cell, header))
        writer.writerows(rows)
