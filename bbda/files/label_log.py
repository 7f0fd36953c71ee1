"""The CSV in which `bbda label` keeps its answers, and which the user may edit at any time."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from bbda.errors import InputError
from bbda.files.label_files import DIGEST_HEADER, REVIEW_HEADER, LabelRow, read_label_file
from bbda.files.tables import open_content, path_cell, table_of, text_cell, write_table
from bbda.files.text import read_lines
from bbda.files.titles import Role, role_of

logger = logging.getLogger(__name__)

HEADER = ("path", "label", DIGEST_HEADER)

_LOCK_WAIT_SECONDS = 10


class Answer(NamedTuple):
    path: str
    label: str
    """An empty one withdraws the image's label."""
    digest: str


class _EditableTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    columns: tuple[int, int, int]
    """The positions of `HEADER`'s titles."""


class LabelLog:
    """A label file that several processes may add to. It need not exist until the first answer."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._real_file = file.resolve()  # replacing a link would part it from its target
        lock_file = self._real_file.with_name(f".{self._real_file.name}.lock")
        self._lock = FileLock(lock_file, timeout=_LOCK_WAIT_SECONDS)

    def rows(self) -> list[LabelRow]:
        """In the file's order. Of rows with one digest, only the last is here."""
        if self._is_blank():
            return []
        self._table()  # refuses a file that could not take an answer
        return sorted(read_label_file(self.file).rows)

    def record(self, answers: Sequence[Answer]) -> None:
        """Return once the answers are on disk.

        The whole file is replaced atomically. So a crash leaves no half row, and each image keeps
        one row, whose meaning does not change if the user sorts the file.
        """
        self._real_file.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._rewrite(answers)

    def _rewrite(self, answers: Sequence[Answer]) -> None:
        """Keep every row and column that the user added."""
        header, rows, columns = self._table()
        answered, digest_column = {answer.digest for answer in answers}, columns[-1]
        earlier = {row[digest_column].lower(): row for row in rows}
        rows = [row for row in rows if row[digest_column].lower() not in answered]
        for answer in answers:
            rows.append(row := earlier.get(answer.digest, [""] * len(header)))
            for column, cell in zip(columns, _cells(answer), strict=True):
                row[column] = cell
        if not self._is_blank() and header[columns[1]] not in next(read_lines(self.file)):
            copy = shutil.copy(self.file, self.file.with_name(f"{self.file.name}.bak"))
            logger.warning(f"Removed the lines above the header of {self.file}. {copy} has them.")
        mode = self._real_file.stat().st_mode if self._real_file.exists() else None
        write_table(self._real_file, header, rows)
        if mode is not None:
            self._real_file.chmod(mode)

    def _table(self) -> _EditableTable:
        if self._is_blank():
            return _EditableTable(list(HEADER), [], (0, 1, 2))
        content = open_content(self.file, "`labels`")
        table = None if content.text is None else table_of(content)
        if table is not None and table.column(REVIEW_HEADER) is not None:
            raise InputError(
                f"{self.file} is a review, which more rows would spoil as a random sample. Name "
                "another file as --labels. To learn from the review, pass it to `bbda adapt`."
            )
        if table is not None:
            rows = list(table.full_rows())
            path, label = table.path_column(rows), table.column("label")
            is_overruled = Role.TRUTH in map(role_of, table.header)
            if path is not None and label is not None and not is_overruled:
                header, cells = table.header, [row for _, row in rows]
                if (digest := table.column(DIGEST_HEADER)) is None:
                    digest, header = len(header), [*header, DIGEST_HEADER]
                    cells = [[*row, ""] for row in cells]
                return _EditableTable(header, cells, (path, label, digest))
        raise InputError(
            f"Cannot add labels to {self.file}. It must be a CSV file with the column `path`, and "
            "its classes in the column `label`. Name a new file as --labels."
        )

    def _is_blank(self) -> bool:
        return not (self._real_file.exists() and self._real_file.read_bytes().strip())


def _cells(answer: Answer) -> tuple[str, str, str]:
    return path_cell(answer.path), text_cell(answer.label), answer.digest
