"""Gathers a file's scores as they are read, and finds rows that contradict each other."""

from array import array
from itertools import compress

import numpy as np

from bbda.errors import InputError
from bbda.files.tables import parse_number
from bbda.sources.reading.scores import LabelIndex, ScoreTable


class ScoreCollector:
    """(path, label, score) triples in flat arrays, as runs of one path each."""

    def __init__(self, origin: str) -> None:
        self.origin, self.unit = origin, "line"
        self.labels, self.missing_scores = LabelIndex(), 0
        self.columns, self.values = array("i"), array("f")
        self._paths: dict[str, int] = {}
        self._run_paths, self._run_starts, self._run_lines = array("q"), array("q"), array("q")

    def start(self, path: str, line: int) -> None:
        if not path:
            raise self.error(line, "the path is empty")
        self._run_paths.append(self._paths.setdefault(path, len(self._paths)))
        self._run_starts.append(len(self.values))
        self._run_lines.append(line)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.origin}, {self.unit} {line}: {problem}.")

    def number(self, cell: str, line: int) -> float:
        """A cell as a spreadsheet may write it; NaN if it is missing."""
        if (value := parse_number(cell)) is None:
            problem = f"the score {cell[:40]!r} is not a number"
            raise self.error(line, f"{problem}. Correct it, or delete its column")
        return value

    def finish(self) -> tuple[list[str], ScoreTable]:
        columns, values = np.array(self.columns, np.int32), np.array(self.values, np.float32)
        starts = np.array(self._run_starts, np.int64)
        owners = np.repeat(np.array(self._run_paths, np.int32), np.diff(starts, append=len(values)))

        def refuse(entries: np.ndarray, problem: str) -> None:
            if len(entries):
                run = np.searchsorted(starts, entries[0], side="right") - 1
                path = list(self._paths)[self._run_paths[run]]
                raise self.error(self._run_lines[run], f"{path} {problem}")

        refuse(np.flatnonzero(values == np.inf), "has an infinite score")
        is_bare = np.isnan(values)
        # A bare label takes one place for the whole image, so that a second one is a conflict.
        keys = owners.astype(np.int64) * (len(self.labels) + 1) + np.where(is_bare, 0, columns + 1)
        if (np.diff(keys) <= 0).any() or is_bare.any():
            order = np.argsort(keys, kind="stable")
            keys, before, after = keys[order], order[:-1], order[1:]
            is_repeat = np.diff(keys) == 0
            differs = np.where(
                is_bare[after], columns[after] != columns[before], values[after] != values[before]
            )
            mixed = (owners[after] == owners[before]) & (is_bare[after] != is_bare[before])
            refuse(after[mixed], "has a score for some labels and none for another")
            refuse(after[is_repeat & differs], "has two different answers. Keep one")
            order = order[np.append(True, ~is_repeat)]
            owners, columns, values = owners[order], columns[order], values[order]
        counts = np.bincount(owners, minlength=len(self._paths))
        if not len(values):
            raise InputError(f"{self.origin} holds no answers.")
        table = ScoreTable(list(self.labels), counts[counts > 0], columns, values)
        return list(compress(self._paths, counts.tolist())), table
