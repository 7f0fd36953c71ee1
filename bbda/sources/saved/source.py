"""A file of saved answers as a black box. Rows are joined to images by path."""

import logging
import threading
from pathlib import Path

import numpy as np

from bbda.errors import InputError
from bbda.files.paths import NO_IMAGE, join_paths
from bbda.images import ImageSet
from bbda.settings.querying import QuerySettings
from bbda.sources.saved.formats import read_saved
from bbda.sources.source import RawResults, Source

logger = logging.getLogger(__name__)

_NO_ROW = -1


class SavedAnswers(Source):
    _error = InputError

    def __init__(self, file: Path, settings: QuerySettings) -> None:
        super().__init__(str(file), "saved", settings)
        self._file = file
        self._paths, self._table = read_saved(file, self.vocabulary.listed)

    def known(self, images: ImageSet) -> np.ndarray:
        return self._join(images)[0] != _NO_ROW

    def _collect(self, images: ImageSet, wanted: np.ndarray, stop: threading.Event) -> RawResults:
        rows, unused = self._join(images)
        if unused:
            logger.warning(f"{self.name} has {unused:,} answers for which there is no image.")
        has_row = rows[wanted] != _NO_ROW
        failures = dict.fromkeys(wanted[~has_row].tolist(), "no answer is saved for the image")
        facts = {"calls": 0, "cached": int(has_row.sum()), "answers_without_image": unused}
        return RawResults(self._table.take(rows[wanted[has_row]]), wanted[has_row], failures, facts)

    def _join(self, images: ImageSet) -> tuple[np.ndarray, int]:
        """Each image's row in the file, and how many rows fit no file in the folder."""
        # Skipped files take part, so that their rows are neither counted nor given to others.
        paths = [*images.paths, *(file.path for file in images.skipped)]
        positions = np.array(join_paths(self._paths, paths, images.root, self._file))
        matched = np.flatnonzero((positions != NO_IMAGE) & (positions < len(images.paths)))
        if len(matched) == 0 and len(images):
            raise InputError(
                f"No path in {self.name} is an image in {images.root}: the file has "
                f"{self._paths[0]!r}, the folder {images.paths[0]!r}. "
                "Paths must be relative to that folder."
            )
        # Copies of one image take the answer that stands first in the file.
        owners, first = np.unique(images.rows[positions[matched]], return_index=True)
        rows = np.full(len(images), _NO_ROW)
        rows[owners] = matched[first]
        return rows, int((positions == NO_IMAGE).sum())
