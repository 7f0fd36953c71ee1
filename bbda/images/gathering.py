"""One set of images from several folders and files, or from images in memory."""

import hashlib
import os
import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np

from bbda.errors import InputError
from bbda.files.storage import scratch_beside
from bbda.images import formats
from bbda.images.formats import UnreadableImage
from bbda.images.hashing import file_stamp, hash_files
from bbda.images.image_set import ImageSet, Skipped
from bbda.images.in_memory import Images, each_image
from bbda.images.preprocessing import Preprocessing
from bbda.images.scanning import scan
from bbda.images.threads import threaded_map

EMBEDDINGS_SUFFIXES = (".npz", ".npy")
KEPT_INPUTS_FOLDER = "inputs"
"""In the cache: the files that stand in for what `adapt` was given in memory."""


def gather(images: Images, cache_dir: Path) -> ImageSet:
    """All of `images`, with their paths in the order given.

    Folders and files get paths from the deepest folder that holds them all. Images in memory are
    written to the cache as files called 0, 1, 2 and so on, since sources and pages read files.
    """
    places: list[Path] = []
    rest = each_image(images)
    for image in rest:
        if isinstance(image, bytes):
            return _kept_in_cache(chain(places, [image], rest), cache_dir)
        places.append(image)
    if len(places) == 1 and not places[0].is_file():
        return scan(places[0], cache_dir)
    return _on_disk(places, cache_dir)


def named_files(
    images: Images, cache_dir: Path, skipped: list[Skipped]
) -> Iterator[tuple[str, Path | bytes]]:
    """Each image in turn with its name: its path as given or, in memory, its position.

    A folder gives all its images, and adds its other pictures to `skipped`.
    """
    for position, image in enumerate(each_image(images)):
        if isinstance(image, bytes):
            yield str(position), image
        elif image.is_dir():
            found = scan(image, cache_dir)
            skipped += _under(image, found.skipped)
            yield from (((image / path).as_posix(), image / path) for path in found.paths)
        else:
            yield image.as_posix(), _image_file(image)


def decoded_batches(
    files: Iterable[tuple[str, Path | bytes]],
    preprocessing: Preprocessing,
    batch_size: int,
    skipped: list[Skipped],
) -> Generator[tuple[list[str], np.ndarray, list[bool]], None, None]:
    """For each batch of named files: the names, the pixels (m, S, S, 3) of those that are
    readable, and which those are. The others are added to `skipped`."""

    def decode(named: tuple[str, Path | bytes]) -> tuple[str, np.ndarray | UnreadableImage]:
        try:
            return named[0], preprocessing.pixels(named[1])
        except UnreadableImage as error:
            return named[0], error

    size, readable_count = preprocessing.size, 0
    with closing(threaded_map(decode, files)) as results:
        while batch := list(islice(results, batch_size)):
            is_readable = [isinstance(result, np.ndarray) for _, result in batch]
            skipped += [Skipped(name, str(e)) for name, e in batch if isinstance(e, Exception)]
            pixels = np.array([result for _, result in compress(batch, is_readable)], np.uint8)
            readable_count += len(pixels)
            yield [name for name, _ in batch], pixels.reshape(-1, size, size, 3), is_readable
    if not readable_count:
        name, reason = skipped[0]
        raise InputError(f"No image can be used. The first is {name}: {reason}.")


def _on_disk(places: list[Path], cache_dir: Path) -> ImageSet:
    # Links are not followed here: the folder of a link is its class, wherever it leads.
    places = [Path(os.path.abspath(place)) for place in places]  # noqa: PTH100
    folders = {place: scan(place, cache_dir) for place in places if place.is_dir()}
    files = [_image_file(place) for place in places if place not in folders]
    try:
        root = Path(os.path.commonpath([*folders, *(file.parent for file in files)]))
    except ValueError as error:
        raise InputError("The images are on several drives. Put them on one.") from error
    stamps = {file.relative_to(root).as_posix(): file_stamp(file.stat()) for file in files}
    file_digests, errors = hash_files(root, stamps, cache_dir)
    skipped = [Skipped(path, formats.access_problem(error)) for path, error in errors.items()]
    digest_by_path: dict[str, str] = {}
    for place in places:
        relative = place.relative_to(root)
        if (found := folders.get(place)) is not None:
            skipped += _under(relative, found.skipped)
            for path, row in zip(found.paths, found.rows.tolist(), strict=True):
                digest_by_path[(relative / path).as_posix()] = found.digests[row]
        elif (path := relative.as_posix()) in file_digests:
            digest_by_path[path] = file_digests[path]
    images = ImageSet.in_order(root, digest_by_path, set(skipped))
    images.require_any()
    return images


def _kept_in_cache(images: Iterable[Path | bytes], cache_dir: Path) -> ImageSet:
    scratch = scratch_beside(cache_dir / KEPT_INPUTS_FOLDER / "images")
    scratch.mkdir(parents=True)
    digest_by_path = {}
    try:
        for position, image in enumerate(images):
            content = image if isinstance(image, bytes) else _image_file(image).read_bytes()
            (scratch / str(position)).write_bytes(content)
            digest_by_path[str(position)] = hashlib.sha256(content).hexdigest()
        # Named by content, so that the same images come to the same place and a run can resume.
        name = hashlib.sha256("".join(digest_by_path.values()).encode()).hexdigest()[:16]
        folder = scratch.parent / name / "images"
        folder.mkdir(parents=True, exist_ok=True)
        for path in digest_by_path:
            (scratch / path).replace(folder / path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return ImageSet.in_order(folder.resolve(), digest_by_path)


def _under(folder: Path, skipped: list[Skipped]) -> list[Skipped]:
    return [Skipped((folder / path).as_posix(), reason) for path, reason in skipped]


def _image_file(path: Path) -> Path:
    suffix = path.suffix.lower()
    if not path.is_file():
        state = "is not an image file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Name an image, or a folder of images.")
    if suffix in EMBEDDINGS_SUFFIXES:
        raise InputError(f"{path} holds embeddings, which cannot be joined with other inputs.")
    if suffix in formats.UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: {suffix} is not supported. Convert it to JPEG or PNG.")
    return path
