"""The answers to the labelling page's requests: what to ask next, and what the labels changed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bbda.errors import InputError
from bbda.evaluation.commands import Commands
from bbda.evaluation.groups import unknown_groups
from bbda.images.labels import NONE_OF_THESE
from bbda.pages.thumbnails import thumbnails
from bbda.runs import Run
from bbda.workflows.relabelling import Learnt
from bbda.workflows.saved_labels import SavedLabels

BATCH_SIZE = 20
SHEET_SIZE = 12
"""So few that a phone shows them all at once: no image is labelled unseen."""

_PICTURE_SIDES = {"large": 768, "small": 256}
_SUGGESTIONS = 6
_CARDS_SHOWN = 6


class LabellingBackend:
    """Images are known by their rows in the session. A sheet is a grid of similar images."""

    def __init__(self, saved: SavedLabels, count: int) -> None:
        self.saved, self.session, self.run = saved, saved.session, saved.session.run
        self.new_run: Run | None = None
        self._count = count
        self._run_rows = {digest: row for row, digest in enumerate(self.run.digests)}
        self._untaught = self.session.learn({})
        self._learnt, self._learnt_from = self._untaught, dict[str, str]()
        self._batch: list[int] = []
        self._before_batch = self._untaught
        self._asked: set[int] = set()
        self._skipped: set[int] = set()
        self._on_sheets: set[int] = set()

    def responder_for(self, action: str, given: Any) -> Callable[[], Any] | None:
        """What answers one of the page's requests; None if the page sends no such request."""
        match action, given:
            case (("state" | "next_batch" | "overview" | "groups"), _):
                return getattr(self, action)
            case "answer", {"labels": list(pairs)} if all(map(_is_row_and_name, pairs)):
                return partial(self.answer, pairs)
            case "skip", {"row": row}:
                return partial(self.skip, row)
            case "sheet", {"like": like}:
                return partial(self.sheet, like)
            case "pictures", {"rows": list(rows), "size": "large" | "small" as size}:
                return partial(self.pictures, rows, size)
            case "end", _:
                return partial(self.end, train=given == {"train": True})
        return None

    def pictures(self, rows: Sequence[int], size: str) -> dict[int, str]:
        """A data URL for each image whose file is still there."""
        in_run = {self._run_rows[self.session.digests[self._known(row)]]: row for row in rows}
        pictures = thumbnails(self.run, in_run, _PICTURE_SIDES[size])
        return {in_run[row]: url for row, url in pictures.items()}

    def state(self) -> dict[str, Any]:
        """The classes, the current batch and how far the user has come."""
        labels = self.saved.with_given()
        return {
            "classes": self.saved.classes(),
            "run_classes": len(self.run.classes),
            "batch": [self._question(row, labels, self._before_batch) for row in self._batch],
            "answered": len(self._asked & labels.keys()),
            "count": self._count,
            "new_labels": len(self.saved.new()),
            "unlabelled": len(self.session.paths) - len(labels.keys() | self._skipped),
        }

    def next_batch(self) -> dict[str, Any]:
        """Move on, unless the current batch has a question left: another tab may have moved on."""
        labels = self.saved.with_given()
        if all(row in labels or row in self._skipped for row in self._batch):
            left = self._count - len(self._asked & labels.keys())
            self._batch = self._choose(left if 0 < left < BATCH_SIZE else BATCH_SIZE)
            self._asked.update(self._batch)
            self._before_batch = self._learnt
        return self.state()

    def answer(self, labels: Sequence[tuple[int, str]]) -> dict[str, Any]:
        """Save (row, name) pairs. An empty name withdraws a label."""
        before, chosen = self.saved.with_given(), {self._known(row): name for row, name in labels}
        self.saved.record(chosen)
        return self.state() | {"undo": [(row, before.get(row, "")) for row in chosen]}

    def skip(self, row: int) -> dict[str, Any]:
        self._skipped.add(self._known(row))
        return self.state()

    def overview(self) -> dict[str, Any]:
        """Learn from the labels, and say what they have changed among the unlabelled images."""
        learnt, labels = self._learn(), self.saved.with_given()
        others = np.flatnonzero(~learnt.is_labelled)
        now, untaught = _predicted(learnt), _predicted(self._untaught)
        before_batch = _predicted(self._before_batch)
        changed = others[now[others] != untaught[others]]
        changed = changed[np.argsort(-learnt.beliefs[changed].max(axis=1), kind="stable")]
        moves = Counter(zip(untaught[changed], now[changed], strict=True)).most_common(_CARDS_SHOWN)
        answered = [row for row in self._batch if row in labels]
        return self.state() | {
            "others": len(others),
            "changed": len(changed),
            "changed_by_batch": int((now[others] != before_batch[others]).sum()),
            "batch_answered": len(answered),
            "batch_foreseen": sum(before_batch[row] == labels[row] for row in answered),
            "moves": [
                {"from": old, "to": new, "size": size}
                | self._sheet(changed[(untaught[changed] == old) & (now[changed] == new)])
                for (old, new), size in moves
            ],
            "doubted": [
                self._question(row, labels, learnt) | {"likely": learnt.names[likely]}
                for row, likely in learnt.doubted[:_CARDS_SHOWN]
            ],
        }

    def groups(self) -> list[dict[str, Any]]:
        """A sheet for each group of unknown images, the largest first."""
        learnt = self._learn()
        groups = unknown_groups(self.session.space, _predicted(learnt) == NONE_OF_THESE)
        # Those that the user called unknown come first, or they would contradict the new class.
        return [
            {"size": len(rows)}
            | self._sheet(rows[np.argsort(~learnt.is_labelled[rows], kind="stable")])
            for rows in groups
        ]

    def sheet(self, like: int | None = None) -> dict[str, Any]:
        """The unlabelled images closest to one image: by default, the most useful to label."""
        learnt = self._learn()
        if like is None:
            useful = self.session.choose(learnt, 1, sorted(self._skipped | self._on_sheets))
            like = next(iter(useful or self._choose(1)), None)
        if like is None:
            return self._sheet(np.array([], dtype=int))
        others = np.flatnonzero(~learnt.is_labelled)
        similarity = (self.session.space @ self.session.space[self._known(like)])[others]
        sheet = self._sheet(others[np.argsort(-similarity, kind="stable")])
        self._on_sheets.update(sheet["rows"])
        return sheet

    def end(self, train: bool) -> dict[str, Any]:
        if train and (labels := self.saved.new_by_digest()):
            self.new_run = self.session.finish(self.saved.file, labels=labels)
        return {
            "run": self.new_run and str(self.new_run.folder),
            "summary": self.new_run.summary() if self.new_run else [],
            "steps": self.next_steps(),
        }

    def next_steps(self) -> dict[str, str]:
        """Commands, by their purpose."""
        old = self.run.folder
        if self.new_run is None:
            return {"To go on": Commands(old).line("label", "--labels", self.saved.file)}
        new = self.new_run.folder
        return {
            "To see what changed": Commands(new, against=old).line("eval"),
            "To measure its accuracy, on other images": Commands(new).line("review"),
            "To teach it more": Commands(new).line("label"),
        }

    def _choose(self, count: int) -> list[int]:
        """The unlabelled images that would teach most, given every label so far."""
        return self.session.choose(self._learn(), count, sorted(self._skipped))

    def _sheet(self, rows: np.ndarray) -> dict[str, Any]:
        rows = rows[:SHEET_SIZE]
        suggested = _likeliest(self._learnt, rows)
        total = self._learnt.beliefs[rows].sum(axis=0)
        guess = self._learnt.names[total.argmax()] if len(rows) else None
        return {"rows": rows.tolist(), "suggested": suggested, "guess": guess}

    def _question(self, row: int, labels: Mapping[int, str], learnt: Learnt) -> dict[str, Any]:
        return {
            "row": row,
            "label": labels.get(row),
            "skipped": row in self._skipped,
            "suggested": _likeliest(learnt, np.array([row])),
        }

    def _learn(self) -> Learnt:
        if (labels := self.saved.new_by_digest()) != self._learnt_from:
            self._learnt, self._learnt_from = self.session.learn(labels), labels
        return self._learnt

    def _known(self, row: int) -> int:
        if type(row) is not int or not 0 <= row < len(self.session.paths):
            raise InputError(f"There is no image {row!r}. Reload the page.")
        return row


def _is_row_and_name(pair: Any) -> bool:
    return isinstance(pair, list) and [*map(type, pair)] == [int, str]


def _predicted(learnt: Learnt) -> np.ndarray:
    """(n,) names, since a new class shifts the indices."""
    return np.array(learnt.names, dtype=object)[learnt.beliefs.argmax(axis=1)]


def _likeliest(learnt: Learnt, rows: np.ndarray) -> list[str]:
    """Alphabetical: were the model's guess always first, one key would accept it unseen."""
    ranked = np.argsort(-learnt.beliefs[rows].sum(axis=0))[: _SUGGESTIONS + 1]
    names = [learnt.names[index] for index in ranked if learnt.names[index] != NONE_OF_THESE]
    return sorted(names[:_SUGGESTIONS], key=str.casefold)
