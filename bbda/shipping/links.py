"""Predictions as class folders of links, the layout that other training tools read."""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from bbda.errors import InputError
from bbda.files.storage import scratch_beside, user_path
from bbda.images.in_memory import Images, is_path
from bbda.models.embeddings_file import is_embeddings_file
from bbda.models.inputs import sole_path
from bbda.predictions import UNANSWERED, Predictions

_UNSAFE_CHARACTERS = {code: quote(chr(code), safe="") for code in (*range(32), *b'/\\:*?"<>|')}
_MAX_STEM_BYTES = 200


def check_destination(images: Images, out: Path) -> None:
    """Stop unless `images` are files, and `out` is free to become their class folders."""
    for place in _places(images):
        if is_embeddings_file(place):
            raise InputError(f"Links need a folder of images, and {place} is not one.")
        if out.resolve().is_relative_to(place.resolve()):
            raise InputError(f"{out} lies inside the image folder. Name a folder outside it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Name a new or empty folder.")


def write_class_folders(predictions: Predictions, images: Images, out: Path) -> None:
    """Link each labelled image as `out/LABEL/NAME`. The folder appears whole or not at all."""
    check_destination(images, out)
    # A lone folder's images are named from that folder, and all others from the current one.
    folder = sole_path(images)
    root, out = folder.resolve() if folder and folder.is_dir() else Path.cwd(), out.resolve()
    folders = _file_names(predictions.label_names[:-1], keep_suffix=False)
    names = _file_names((path.replace("/", "_") for path in predictions.paths), keep_suffix=True)
    labels = predictions.class_indices.tolist()
    scratch = scratch_beside(out)
    try:
        for label in set(labels) - {UNANSWERED}:
            (scratch / folders[label]).mkdir(parents=True)
        for path, name, label in zip(predictions.paths, names, labels, strict=True):
            if label != UNANSWERED:
                (scratch / folders[label] / name).symlink_to(root / path)
        if out.exists():
            out.rmdir()
        scratch.rename(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _places(images: Images) -> list[Path]:
    places = images if isinstance(images, list | tuple) else [images]
    if not all(map(is_path, places)):
        raise InputError("Links need a folder, or a list of files. Images in memory have no file.")
    return [user_path(place) for place in places]


def _file_names(texts: Iterable[str], keep_suffix: bool) -> list[str]:
    """One visible, legal name for each text, distinct even where letter case is ignored."""
    names, uses = [], Counter[str]()
    for text in texts:
        safe = text.translate(_UNSAFE_CHARACTERS)
        safe = f"%2E{safe[1:]}" if safe.startswith(".") else safe or "_"
        suffix = PurePosixPath(safe).suffix[:16] if keep_suffix else ""
        stem = safe.removesuffix(suffix).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        name = first_choice = stem + suffix
        while uses[name.casefold()]:
            uses[first_choice.casefold()] += 1
            name = f"{stem} ({uses[first_choice.casefold()]}){suffix}"
        uses[name.casefold()] = 1
        names.append(name)
    return names
