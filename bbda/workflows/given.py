"""What the user gives a run besides images and black boxes: labels, and the classes' shares."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from bbda.errors import InputError
from bbda.files.class_files import read_class_shares
from bbda.files.tables import TableSource
from bbda.images import ImageSet
from bbda.images.labels import NONE_OF_THESE, match_labels, read_labels, read_truth
from bbda.names import ClassIndex, some_of, spelling_key, suggestion
from bbda.predictions import UNLABELLED
from bbda.settings.adaptation import AdaptSettings

logger = logging.getLogger(__name__)

Label = TypeVar("Label")


def labels_by_content(
    settings: AdaptSettings, images: ImageSet, known_classes: Sequence[str] = ()
) -> dict[str, str]:
    """Each labelled image's label as it is written, by content hash."""
    if settings.labels is None:
        return {}
    by_path = read_labels(settings.labels, images, settings.classes, known_classes)
    by_row = _undisputed(by_path, images, spelling_key)
    return {images.digests[row]: label for row, label in by_row.items()}


def class_indices(
    file: TableSource | None, images: ImageSet, classes: list[str], class_list: Sequence[str] = ()
) -> np.ndarray:
    """(len(images),) each image's class by `file` or else by its folder, or UNLABELLED."""
    digests = [images.digests[row] for row in images.rows.tolist()]
    truth = read_truth(
        file, images.paths, classes, images.root, digests=digests, class_list=class_list
    )
    pairs = zip(images.paths, truth.class_indices.tolist(), strict=True)
    by_row = _undisputed({path: k for path, k in pairs if k != UNLABELLED}, images, int)
    return np.array([by_row.get(row, UNLABELLED) for row in range(len(images))])


def _undisputed(
    by_path: Mapping[str, Label], images: ImageSet, meaning: Callable[[Label], object]
) -> dict[int, Label]:
    """The labels by row of `images`, without those of copies whose labels differ in `meaning`."""
    labels: dict[int, Label] = {}
    disputed = {}
    for path, row in zip(images.paths, images.rows.tolist(), strict=True):
        if path in by_path:
            first = labels.setdefault(row, by_path[path])
            if meaning(first) != meaning(by_path[path]):
                disputed[row] = path
    if disputed:
        logger.warning(
            f"Copies of one image have different labels, such as {min(disputed.values())}. "
            "Those labels are not used."
        )
    return {row: label for row, label in labels.items() if row not in disputed}


def matched_labels(labels: Mapping[int, str], classes: Sequence[str]) -> dict[int, str]:
    """The `labels`, each spelled as its class is, or as NONE_OF_THESE, or as one new class."""
    written = set(labels.values())
    names = [*classes, NONE_OF_THESE]
    spelling = {label: names[index] for label, index in match_labels(written, classes).items()}
    new_classes: dict[str, str] = {}
    for label in sorted(written - spelling.keys()):
        spelling[label] = new_classes.setdefault(spelling_key(label), label)
    return {row: spelling[label] for row, label in labels.items()}


def class_shares(
    settings: AdaptSettings, classes: Sequence[str], labels: Iterable[str]
) -> Tensor | None:
    """(K,) the shares that the user gave `classes`, if any. Those of classes that only `labels`
    have are left out, since no teacher votes for them."""
    if settings.class_shares == "estimate":
        return None
    if settings.class_shares == "even":
        return torch.full((len(classes),), 1 / len(classes))
    index, labelled = ClassIndex(classes), set(map(spelling_key, labels))
    by_class: dict[str, float] = {}
    for name, share in read_class_shares(settings.class_shares).items():
        if len(found := index.candidates(name)) == 1:
            by_class[classes[found[0]]] = share
        elif spelling_key(name) not in labelled:
            hint = suggestion(name, classes)
            raise InputError(f"--class-shares names {name!r}, which is no class.{hint}")
    if missing := [name for name in classes if name not in by_class]:
        raise InputError(
            f"--class-shares lacks {some_of(missing)}. Give an absent class the share 0."
        )
    if not (total := sum(by_class.values())):
        raise InputError(f"--class-shares gives the share 0 to all of {some_of(classes)}.")
    return torch.tensor([by_class[name] / total for name in classes])
