"""The images of a folder, indexed by content."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bbda.errors import InputError


class Skipped(NamedTuple):
    """A file that was found and not used."""

    path: str
    reason: str


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Distinct images, and the paths at which each one occurs.

    Images are numbered in the order of their digests, so no result depends on a file's name.

    Attributes:
        root: The folder that the paths are relative to.
        paths: POSIX paths: sorted for a folder, and otherwise in the order given.
        digests: Sorted, distinct SHA-256 hashes of the files' bytes, in hexadecimal.
        rows: int64 (len(paths),), each path's index into `digests`.
        skipped: The other files found, sorted by path.
    """

    root: Path
    paths: list[str]
    digests: list[str]
    rows: np.ndarray
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def from_digests(
        cls, root: Path, digest_by_path: Mapping[str, str], skipped: Iterable[Skipped] = ()
    ) -> "ImageSet":
        """The set of these files, with its paths sorted."""
        return cls.in_order(root, dict(sorted(digest_by_path.items())), skipped)

    @classmethod
    def in_order(
        cls, root: Path, digest_by_path: Mapping[str, str], skipped: Iterable[Skipped] = ()
    ) -> "ImageSet":
        """The set of these files, with its paths in the order given."""
        digests = sorted(set(digest_by_path.values()))
        row_by_digest = {digest: row for row, digest in enumerate(digests)}
        rows = np.array([row_by_digest[digest] for digest in digest_by_path.values()], np.int64)
        return cls(root, list(digest_by_path), digests, rows, sorted(skipped))

    def __len__(self) -> int:
        return len(self.digests)

    def file(self, index: int) -> Path:
        """One of the files that hold image `index`."""
        return self.root / self.path(index)

    def path(self, index: int) -> str:
        """The first of the paths of image `index`."""
        return self.paths[self._first_paths[index]]

    def subset(self, indices: Iterable[int]) -> "ImageSet":
        """Only the images at `indices`, with all their paths. They stay in digest order."""
        kept = np.zeros(len(self), dtype=bool)
        kept[np.fromiter(indices, dtype=np.int64)] = True
        path_is_kept = kept[self.rows]
        return replace(
            self,
            paths=[self.paths[index] for index in np.flatnonzero(path_is_kept)],
            digests=[self.digests[index] for index in np.flatnonzero(kept)],
            rows=(np.cumsum(kept) - 1)[self.rows[path_is_kept]],
        )

    def without(self, reasons: Mapping[int, str]) -> "ImageSet":
        """Drop the images in `reasons`, and list each of their paths as skipped."""
        if not reasons:
            return self
        dropped = [
            Skipped(path, reasons[row])
            for path, row in zip(self.paths, self.rows.tolist(), strict=True)
            if row in reasons
        ]
        rest = self.subset(index for index in range(len(self)) if index not in reasons)
        return replace(rest, skipped=sorted(self.skipped + dropped))

    def require_any(self) -> None:
        """Refuse an empty set, saying why it is empty."""
        if self.digests:
            return
        if not self.skipped:
            raise InputError(f"{self.root} holds no images (JPEG, PNG, WebP, TIFF and the like).")
        path, reason = self.skipped[0]
        raise InputError(
            f"No image in {self.root} can be used: {len(self.skipped)} found, all skipped. "
            f"The first is {path}: {reason}."
        )

    @cached_property
    def _first_paths(self) -> np.ndarray:
        return np.unique(self.rows, return_index=True)[1]
