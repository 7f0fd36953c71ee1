"""The one rule that joins a table's paths with images. docs/tables.md states it."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from bbda.errors import InputError
from bbda.names import split_of

NO_IMAGE = -1

_ABSOLUTE = re.compile(r"/|[a-z]:/|[a-z][a-z0-9]+://", re.IGNORECASE)
_URL = re.compile(
    r"(?:[a-z][a-z0-9]+://[^/]*)?/data/local-files/\?d=(.*)|[a-z][a-z0-9]+:/(/[^?]*).*"
)
_LABEL_STUDIO_UPLOAD = re.compile(r"(/data/upload/(?:\d+/)?)[0-9a-f]{8}-")
_SUFFIX = re.compile(r"\.[^./]*$")
_IMAGES_COMPARED = 3

Found = dict[int, int]
"""For some of the written paths, by position: the position of the image."""


def path_key(path: str) -> str:
    """A path in the form in which it is compared, whatever system wrote it."""
    return unicodedata.normalize("NFC", path.replace("\\", "/")).removeprefix("./")


def join_paths(
    written: Sequence[str], paths: Sequence[str], root: Path | None, table: Path | str
) -> list[int]:
    """For each written path, the position in `paths` of the image that it names, or NO_IMAGE.

    Args:
        written: Distinct paths, as a table has them.
        paths: The images' paths, relative to `root`.
        root: Their folder or file of embeddings, if it is known.
        table: The table's file, or else what messages call it.
    """
    exact = {path: position for position, path in enumerate(paths)}
    relative = (path.removeprefix("./") for path in written)
    found = {row: exact[path] for row, path in enumerate(relative) if path in exact}
    if len(found) < len(written):
        best: Found = {}
        for spelling in (_as_written, str.casefold, _without_suffix):
            best = max(
                best, _PathMatcher(written, paths, root, table, spelling, found).found(), key=len
            )
            if 2 * len(best) > len(written):
                break
        found = best
    return [found.get(row, NO_IMAGE) for row in range(len(written))]


class _PathMatcher:
    """One attempt, in which `spelling` gives the form in which images' paths are compared."""

    def __init__(
        self,
        written: Sequence[str],
        paths: Sequence[str],
        root: Path | None,
        table: Path | str,
        spelling: Callable[[str], str],
        exact: Found,
    ) -> None:
        self._written, self._paths, self._root, self._table = written, paths, root, table
        self._exact = exact
        self._fold = spelling if spelling is str.casefold else _as_written
        self._keys = [self._fold(_written_key(path)) for path in written]
        self._image_keys = [spelling(path_key(path).strip()) for path in paths]
        self._images: dict[str, list[int]] = {}
        for position, key in enumerate(self._image_keys):
            self._images.setdefault(key, []).append(position)

    def found(self) -> Found:
        certain = max(self._from_the_root(), self._from_the_table(), key=len)
        if 2 * len(certain) > len(self._keys):
            return certain
        # If some paths surely lead here, those with other beginnings are about other folders.
        return self._by_ending(may_have_more=not certain, taken=certain) | certain

    def _from_the_root(self) -> Found:
        """Paths that start at the images' folder, or pass through a folder of its name."""
        root = self._root and self._root.absolute()
        names = {root.name, root.resolve().name, root.stem} if root else set()
        folders = [f"/{self._fold(path_key(name))}/" for name in sorted(names)]
        whole = self._fold(path_key(f"{root.as_posix()}/")) if root else "/"
        found, passing = dict(self._exact), {}
        for row, key in enumerate(self._keys):
            if row in found:
                continue
            if (below := key.removeprefix(whole)) in self._images:
                found[row] = self._only(row, self._images[below])
                continue
            for folder in folders:
                below = f"/{key}".partition(folder)[2]
                while below and below not in self._images:
                    below = f"/{below}".partition(folder)[2]
                if below:
                    passing[row] = self._only(row, self._images[below])
        taken = set(found.values())
        return found | self._checked({row: at for row, at in passing.items() if at not in taken})

    def _from_the_table(self) -> Found:
        """Paths that start at the table's own folder, if that lies among the images."""
        if not (isinstance(self._table, Path) and self._root):
            return {}
        folder = Path(os.path.realpath(self._table.parent))
        if self._root.resolve() not in folder.parents:
            return {}
        start = self._fold(path_key(f"{folder.relative_to(self._root.resolve()).as_posix()}/"))
        return {
            row: self._only(row, self._images[start + key])
            for row, key in enumerate(self._keys)
            if start + key in self._images
        }

    def _by_ending(self, may_have_more: bool, taken: Found) -> Found:
        """Paths that end as an image's does, by the closest kind of fit that any of them has."""
        by_ending: dict[str, list[int]] = {}
        used = set(taken.values())
        for position, key in enumerate(self._image_keys):
            for ending in _endings(key):
                by_ending.setdefault(ending, []).append(position)
        fits: dict[int, dict[int, list[int]]] = {}
        for row, key in enumerate(self._keys):
            ending = next(filter(by_ending.__contains__, _endings(key)), "")
            if row in taken or not ending or not (may_have_more or ending == key):
                continue
            if ending == key:
                kind, candidates = 0, by_ending[ending]
            elif ending in self._images:
                kind, candidates = 0, self._images[ending]
            elif "/" in ending or _ABSOLUTE.match(key):
                kind, candidates = 1 if "/" in ending else 2, by_ending[ending]
            else:
                continue
            if len(candidates) > 1 or candidates[0] not in used:
                fits.setdefault(kind, {})[row] = candidates
        closest = fits[min(fits)] if fits else {}
        return self._checked({row: self._only(row, images) for row, images in closest.items()})

    def _only(self, row: int, candidates: list[int]) -> int:
        if len(candidates) > 1:
            first, second = (self._paths[position] for position in candidates[:2])
            raise InputError(
                f"{self._table}: {self._written[row]!r} could be {first!r} or {second!r}. "
                f"Write whole paths, from {self._root or 'the image folder'}."
            )
        return candidates[0]

    def _checked(self, found: Found) -> Found:
        """`found`, without the paths that are about other files of the same names."""
        by_folder: dict[str, list[int]] = {}
        for row in found:
            by_folder.setdefault(self._keys[row].rpartition("/")[0], []).append(row)
        kept: Found = {}
        row_of_image: dict[int, int] = {}
        for rows in by_folder.values():
            if any(self._is_another_file(row, found[row]) for row in rows[:_IMAGES_COMPARED]):
                continue
            for row in rows:
                kept[row] = found[row]
                other = row_of_image.setdefault(found[row], row)
                if self._keys[other] != self._keys[row]:
                    raise InputError(
                        f"{self._table}: both {self._written[other]!r} and {self._written[row]!r} "
                        f"could be the image {self._paths[found[row]]!r}. Keep the rows of one "
                        f"folder, or write paths from {self._root or 'the image folder'}."
                    )
        return kept

    def _is_another_file(self, row: int, position: int) -> bool:
        written, image = _written_key(self._written[row]), self._paths[position]
        own_folders = [*(self._root.absolute().parts[-2:] if self._root else ()), *image.split("/")]
        depth = image.count("/") + 3
        splits = [_last_split(parts[:-1]) for parts in (written.split("/")[-depth:], own_folders)]
        if all(splits) and splits[0] != splits[1]:
            return True
        if self._root:
            for start in (self._root.parent, Path(self._table).parent):
                with suppress(OSError, ValueError):
                    return not filecmp.cmp(start / written, self._root / image, shallow=False)
        return False


def _written_key(path: str) -> str:
    key = path_key(path.strip()).strip()
    if url := _URL.fullmatch(key):
        key = path_key(f"/{unquote(url[1] or url[2] or '').lstrip('/')}")
    if "/data/upload/" in key:
        key = _LABEL_STUDIO_UPLOAD.sub(r"\1", key)
    return key.replace("//", "/").replace("/./", "/")


def _as_written(path: str) -> str:
    return path


def _without_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def _endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _last_split(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_of, reversed(folders))), None)
