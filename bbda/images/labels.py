"""True labels, from a file or from class folders, joined with images and classes by name."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bbda.errors import InputError
from bbda.files.class_files import read_classes
from bbda.files.label_files import LabelFile, LabelRow, read_label_file
from bbda.files.paths import NO_IMAGE, join_paths, path_key
from bbda.files.tables import MISSING, TableSource, whole_number
from bbda.images import ImageSet
from bbda.images.folders import folder_labels
from bbda.names import UNKNOWN, ClassIndex, some_of, spelling_key, suggestion, written_labels
from bbda.predictions import UNLABELLED

logger = logging.getLogger(__name__)

NONE_OF_THESE = "(none of these)"
"""The review page's label for an image of no class. Unlike `unknown`, it is never a class."""

_HINTS_SOUGHT, _HINTS_SHOWN = 120, 3


class NoClassFolders(InputError):
    """The images do not lie in folders that are named after classes."""


@dataclass(frozen=True, eq=False)
class Truth:
    """What is known of a list of images."""

    class_indices: np.ndarray
    """(n,) a class, `len(classes)` for unknown, or UNLABELLED."""
    listed: np.ndarray
    """(n,) bool: the image has a row in the label file, even if its label is empty."""
    review_marks: set[str]

    @property
    def labelled(self) -> np.ndarray:
        return self.class_indices != UNLABELLED


def read_labels(
    file: TableSource,
    images: ImageSet | None = None,
    class_list: Sequence[str] = (),
    known_classes: Sequence[str] = (),
) -> dict[str, str]:
    """Each labelled path's class name; with `images`, of those paths alone, which must be some.

    `class_list` is the value of `--classes`, which names labels that are numbers. A label such as
    `NA` means no label, unless it is in that list or among `known_classes`.
    """
    label_file = read_label_file(file)
    if images is None:
        paths = list(dict.fromkeys(path_key(row.path) for row in label_file.rows))
        digests, root, folders = None, None, []
    else:
        paths, root = images.paths, images.root
        digests = [images.digests[row] for row in images.rows.tolist()]
        folders = sorted(set(folder_labels(paths).values()))
    classes = [*folders, *read_classes(class_list).names, *known_classes]
    rows = _join(label_file, paths, root, digests, classes)
    named = _with_ids_named(label_file, rows, folders if label_file.is_list else [], class_list)
    return {path: label for path, label in named.items() if label}


def read_truth(
    file: TableSource | None,
    paths: Sequence[str],
    classes: Sequence[str],
    root: Path | None = None,
    *,
    digests: Sequence[str] | None = None,
    class_list: Sequence[str] = (),
    is_closed_set: bool = False,
) -> Truth:
    """The labels of `paths`, which are relative to `root`: from `file`, or else their folders.

    Args:
        digests: Each path's content hash, by which rows that have one are joined.
        class_list: The value of `--classes`, which names labels that are numbers.
        is_closed_set: The model cannot answer `unknown`, so a folder of no class is no label.
    """
    if file is None:
        named, marks = folder_labels(paths, classes), set[str]()
        indices = _folder_indices(named, classes, is_closed_set)
        _report_unlabelled([path for path in paths if named.get(path) not in indices], classes)
    else:
        label_file = read_label_file(file)
        rows = _join(label_file, paths, root, digests, classes)
        named = _with_ids_named(label_file, rows, classes, class_list)
        indices, marks = _label_indices(label_file, rows, named, classes), label_file.review_marks
    found = np.array([indices.get(named.get(path, ""), UNLABELLED) for path in paths], np.int64)
    return Truth(found, np.array([path in named for path in paths], dtype=bool), marks)


def _join(
    label_file: LabelFile,
    paths: Sequence[str],
    root: Path | None,
    digests: Sequence[str] | None,
    classes: Sequence[str],
) -> dict[str, LabelRow]:
    """Each listed image's row, by the images' own paths. Rows that fit no image get a warning."""
    blanks = MISSING - set(classes)
    rows = [row._replace(label="") if row.label in blanks else row for row in label_file.rows]
    if not any(row.label for row in rows):
        raise InputError(f"{label_file.origin} holds no label. Fill in its `label` column.")
    by_digest = {row.digest: row for row in rows if row.digest}
    joined = {
        path: by_digest[digest]
        for path, digest in zip(paths, digests or (), strict=False)
        if digest in by_digest
    }
    # A row with a hash is about that content alone, but embeddings have no content to compare.
    has_hashes = bool(joined) or (digests is not None and not (root and root.is_file()))
    by_path = [row for row in rows if not (row.digest and has_hashes)]
    written = list(dict.fromkeys(row.path for row in by_path))
    positions = dict(zip(written, join_paths(written, paths, root, label_file.origin), strict=True))
    for row in by_path:
        if positions[row.path] == NO_IMAGE:
            continue
        path = paths[positions[row.path]]
        earlier = joined.setdefault(path, row)
        if earlier.digest or row.digest:
            joined[path] = max(earlier, row)
        elif not earlier.label:
            joined[path] = row
        elif row.label not in ("", earlier.label):
            raise InputError(
                f"{label_file.origin}, {label_file.place(row)}: {path} is labelled {row.label!r}, "
                f"but {earlier.label!r} on {label_file.place(earlier)}. Keep one of the two."
            )
    if not any(row.label for row in joined.values()):
        first = next(row for row in rows if row.label)
        advice = f"Paths must be relative to {root or 'the image folder'}, such as {paths[0]!r}"
        raise InputError(
            f"No label in {label_file.origin} is for one of the images ({label_file.place(first)}: "
            f"{first.path!r}). {advice if by_path else 'None has the content that `sha256` names'}."
        )
    if missing := [row for row in by_path if positions[row.path] == NO_IMAGE]:
        logger.warning(
            "Left out %d row(s) of %s that name no usable image (%s: %r).",
            *(len(missing), label_file.origin, label_file.place(missing[0]), missing[0].path),
        )
    return joined


def _with_ids_named(
    label_file: LabelFile,
    rows: dict[str, LabelRow],
    classes: Sequence[str],
    class_list: Sequence[str],
) -> dict[str, str]:
    """Each path's label, with class numbers replaced by the names that they stand for.

    Numbers are positions in an order that the labels do not state, so only a class list or the
    class folders in their paths can name them. A list file comes with its data set, whose order
    need not be the black box's, so there the folders go first.
    """
    named = {path: row.label for path, row in rows.items()}
    labelled = {p: label for p, label in named.items() if label not in ("", NONE_OF_THESE, UNKNOWN)}
    labels = set(labelled.values())
    if not labels or (not label_file.is_list and match_labels(labels, classes)):
        return named
    if (label_file.is_list or not class_list) and (folders := _numbered_folders(labelled, classes)):
        return named | folders
    listed = read_classes(class_list)
    ids = {label: listed.by_id.get(whole_number(label) or label) for label in labels}
    if not any(ids.values()) or len(match_labels(labels, listed.names)) == len(labels):
        return named
    for row in rows.values():
        if ids.get(row.label, "") is None:
            raise InputError(
                f"{label_file.origin}, {label_file.place(row)}: --classes has no class "
                f"{row.label}. Its ids are {some_of(list(listed.by_id))}; if yours count "
                "differently, number the list's lines."
            )
    return {path: ids.get(label) or label for path, label in named.items()}


def _numbered_folders(labels: dict[str, str], classes: Sequence[str]) -> dict[str, str]:
    """Each path's class folder, if the labels are numbers that stand for those; else nothing."""
    numbers = set(labels.values())
    folders = folder_labels(list(labels), classes) if all(map(whole_number, numbers)) else {}
    if len(folders) < len(labels):
        return {}
    names, pairs = set(folders.values()), {(folders[path], labels[path]) for path in labels}
    # Several folders may share a number, as the field's unknown classes do, but not all of them.
    is_consistent = len(pairs) == len(names) and (len(names) == 1 or len(numbers) > 1)
    return folders if is_consistent and match_labels(names, classes) else {}


def _folder_indices(
    named: dict[str, str], classes: Sequence[str], is_closed_set: bool
) -> dict[str, int]:
    names = set(named.values())
    indices = match_labels(names, classes)
    if is_closed_set:
        indices = {name: index for name, index in indices.items() if index < len(classes)}
    if not indices:
        raise NoClassFolders(
            f"The images are not in subfolders named after the classes ({some_of(classes)}). "
            "Pass --labels FILE, or label a small sample with `bbda review`."
        )
    if is_closed_set:
        return indices
    return indices | _as_unknown(sorted(names - indices.keys()), classes)


def _report_unlabelled(paths: list[str], classes: Sequence[str]) -> None:
    if folders := sorted({path.rpartition("/")[0] or "." for path in paths}):
        hint = suggestion(folders[0].rpartition("/")[2], classes, cutoff=0.8)
        logger.warning(
            f"{len(paths):,} image(s) count as unlabelled, since their folders are no class: "
            f"{some_of(folders)}.{hint}"
        )


def _label_indices(
    label_file: LabelFile, rows: dict[str, LabelRow], named: dict[str, str], classes: Sequence[str]
) -> dict[str, int]:
    names = set(named.values()) - {""}
    indices = match_labels(names, classes)
    strangers = sorted(names - indices.keys())
    if not indices or (label_file.review_marks and strangers):
        row, label = min((rows[path], name) for path, name in named.items() if name in strangers)
        advice = "Write each label as a class's name"
        advice += ", or name the numbers with --classes" if whole_number(label) else ""
        raise InputError(
            f"{label_file.origin}, {label_file.place(row)}: {label!r} is not one of the classes "
            f"({some_of(classes)}).{suggestion(label, classes)} {advice}."
        )
    return indices | _as_unknown(strangers, classes)


def match_labels(names: Collection[str], classes: Sequence[str]) -> dict[str, int]:
    """The class index of each name that is a class or says `unknown`."""
    # A file that spells the class as predictions.csv does means a rejection by plain `unknown`.
    written = written_labels(classes, detects_unknown=True)
    is_renamed = any(name in names for name in set(written) - set(classes))
    index = ClassIndex(written if is_renamed else classes)
    # Spreadsheets save the class 007 as 7, and 7 as 7.0.
    by_number: dict[str | None, list[int]] = {}
    for position, name in enumerate(classes):
        by_number.setdefault(whole_number(name), []).append(position)
    by_number.pop(None, None)

    matched = {}
    for name in names:
        candidates = index.candidates(name) or by_number.get(whole_number(name), [])
        if len(candidates) > 1:
            choices = " or ".join(repr(classes[position]) for position in candidates)
            raise InputError(f"The label {name!r} could be {choices}. Spell it exactly.")
        if candidates:
            matched[name] = candidates[0]
        elif name == NONE_OF_THESE or spelling_key(name) == UNKNOWN:
            matched[name] = len(classes)
    return matched


def _as_unknown(strangers: list[str], classes: Sequence[str]) -> dict[str, int]:
    if strangers:
        logger.info("Counted as unknown, since they are no source class: %s.", some_of(strangers))
    hints = {name: suggestion(name, classes, cutoff=0.8) for name in strangers[:_HINTS_SOUGHT]}
    close = [name for name in hints if hints[name]]
    for name in close[:_HINTS_SHOWN]:
        logger.warning("The label %r is counted as unknown.%s", name, hints[name])
    if rest := close[_HINTS_SHOWN:]:
        logger.warning("So are more labels that are close to a class: %s.", some_of(rest))
    return dict.fromkeys(strangers, len(classes))
