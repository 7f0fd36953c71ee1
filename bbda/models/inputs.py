"""What a model is given: folders, files, images in memory, or precomputed embeddings."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from bbda.files.storage import user_path
from bbda.images import ImageSet, Skipped
from bbda.images.gathering import gather
from bbda.images.in_memory import Images, as_array, is_path
from bbda.models.embeddings_file import is_embeddings_file, keep_embeddings, read_embeddings

logger = logging.getLogger(__name__)

_SKIPPED_SHOWN = 5


def open_inputs(inputs: Images, cache_dir: Path) -> tuple[ImageSet, Tensor | None]:
    """The images that `inputs` stands for and, if it is embeddings, their features (n, D).

    `inputs` is a file or a matrix of embeddings, an `ImageSet`, or whatever `gather` takes.
    """
    if isinstance(inputs, ImageSet):
        if not inputs.root.is_file():
            return inputs, None
        file = inputs.root
    elif (path := sole_path(inputs)) and is_embeddings_file(path):
        file = path
    elif (matrix := as_array(inputs)) is not None and matrix.ndim == 2:
        file = keep_embeddings(matrix, cache_dir)
    else:
        return gather(inputs, cache_dir), None
    return drop_failures(*read_embeddings(file))


def sole_path(inputs: Images) -> Path | None:
    """The path, if `inputs` is one, alone or in a list."""
    if isinstance(inputs, list | tuple) and len(inputs) == 1:
        inputs = inputs[0]
    return user_path(inputs) if is_path(inputs) else None


def drop_failures(
    images: ImageSet, features: Tensor, failures: dict[int, str]
) -> tuple[ImageSet, Tensor]:
    """Leave out the images that could not be decoded."""
    if not failures:
        return images, features
    readable = images.without(failures)
    readable.require_any()
    return readable, features[np.delete(np.arange(len(images)), list(failures))]


def report_skipped(skipped: Sequence[Skipped]) -> None:
    for path, reason in skipped[:_SKIPPED_SHOWN]:
        logger.warning(f"Skipped {path}: {reason}.")
    if len(skipped) > _SKIPPED_SHOWN:
        logger.warning(f"Skipped {len(skipped):,} files in all.")
