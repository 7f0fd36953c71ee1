"""The labels that `bbda label` keeps in the user's file, matched with a run's images and classes.

The file is the only record of the answers. It is read again whenever it has changed, so that other
tabs, other processes and the user's own edits all count.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bbda.errors import InputError
from bbda.files.label_log import Answer, LabelLog
from bbda.files.paths import NO_IMAGE, join_paths
from bbda.files.tables import MISSING
from bbda.images.labels import NONE_OF_THESE
from bbda.workflows.given import matched_labels
from bbda.workflows.relabelling import LabellingSession

_LONGEST_NAME = 200


class SavedLabels:
    """Images are known by their rows in the session."""

    def __init__(self, session: LabellingSession, file: Path) -> None:
        self.session, self.file = session, file
        self._log = LabelLog(file)
        self._row_of = {digest: row for row, digest in enumerate(session.digests)}
        self._given = {self._row_of[d]: n for d, n in session.given.items() if d in self._row_of}
        self._in_file: dict[int, str] = {}
        self._stamp_when_read: tuple[int, ...] | None = None

    def new(self) -> dict[int, str]:
        """The labels in the file that the run was not taught with."""
        stamp: tuple[int, ...] = ()
        if self.file.exists():
            status = self.file.stat()
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if stamp != self._stamp_when_read:
            self._in_file, self._stamp_when_read = self._read(), stamp
        return {row: name for row, name in self._in_file.items() if name != self._given.get(row)}

    def new_by_digest(self) -> dict[str, str]:
        return {self.session.digests[row]: name for row, name in self.new().items()}

    def with_given(self) -> dict[int, str]:
        """The new labels, and those that the run was taught with."""
        return self._given | self.new()

    def classes(self) -> list[str]:
        """The run's, and then the user's own."""
        names = dict.fromkeys([*self.session.run.classes, *self.new().values()])
        return [name for name in names if name != NONE_OF_THESE]

    def record(self, labels: Mapping[int, str]) -> None:
        """An empty name withdraws a label, or restores the one that the run was taught with."""
        paths, digests, classes = self.session.paths, self.session.digests, self.classes()
        names = {name: _checked(name, classes) for name in set(labels.values())}
        answers = [
            Answer(paths[row], names[name] or self._given.get(row, ""), digests[row])
            for row, name in labels.items()
        ]
        try:
            self._log.record(answers)
        except OSError as error:
            raise InputError(
                f"That answer was not saved in {self.file} ({error.strerror or error}). "
                "If a spreadsheet has the file open, close it. Then answer again."
            ) from error
        self._stamp_when_read = None

    def _read(self) -> dict[int, str]:
        """Each of the run's images that has a label in the file, with its class's own spelling."""
        entries, run = self._log.rows(), self.session.run
        # A row that the user typed in has no hash.
        typed = list(dict.fromkeys(entry.path for entry in entries if not entry.digest))
        found = join_paths(typed, run.paths, run.target_dir, self.file)
        digests = {p: run.digests[at] for p, at in zip(typed, found, strict=True) if at != NO_IMAGE}
        written = {
            self._row_of[digest]: entry.label
            for entry in entries
            if (digest := entry.digest or digests.get(entry.path)) in self._row_of
        }
        blanks = MISSING.difference(run.classes)
        labels = {row: name for row, name in written.items() if name not in blanks}
        return matched_labels(labels, run.classes)


def _checked(name: str, classes: Sequence[str]) -> str:
    """`name` as it is to be saved. A new class's name must come back from a CSV file unchanged."""
    if name in ("", *classes):
        return name
    name = matched_labels({0: " ".join(name.split())}, classes)[0]
    if name not in classes and (name in MISSING or name.startswith("{")):
        raise InputError(f"Tables do not read {name!r} as a class. Choose another name.")
    if name not in classes and (len(name) > _LONGEST_NAME or not name.isprintable()):
        raise InputError(f"A class's name must be at most {_LONGEST_NAME} printable characters.")
    return name
