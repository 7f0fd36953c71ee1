"""Files of precomputed embeddings, which stand in for a folder of images."""

import hashlib
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbda.errors import InputError
from bbda.files.paths import path_key
from bbda.files.storage import replacing
from bbda.images import ImageSet
from bbda.images.gathering import EMBEDDINGS_SUFFIXES, KEPT_INPUTS_FOLDER
from bbda.models.encoder import Encoder
from bbda.models.weights import weights_digest


def is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() in EMBEDDINGS_SUFFIXES and path.is_file()


def write_embeddings(file: Path, paths: list[str], features: np.ndarray, encoder: Encoder) -> None:
    with replacing(file) as scratch, scratch.open("wb") as output:
        np.savez(output, embeddings=features, paths=np.array(paths), encoder=_fingerprint(encoder))


def check_made_by(encoder: Encoder, file: Path) -> None:
    """Refuse another network's embeddings, which may well have the right size."""
    stored = np.load(file, mmap_mode="r", allow_pickle=False)
    names_its_encoder = not isinstance(stored, np.ndarray) and "encoder" in stored
    if names_its_encoder and str(stored["encoder"]) != _fingerprint(encoder):
        raise InputError(
            f"{file} was embedded with other weights, image size or window than the model's own "
            f"{encoder.backbone}. Give the model the folder of images."
        )


def _fingerprint(encoder: Encoder) -> str:
    size, window = encoder.preprocessing.size, encoder.preprocessing.window
    return f"{size}:{weights_digest(encoder)}" + (f":{window}" if window else "")


def keep_embeddings(matrix: np.ndarray, cache_dir: Path) -> Path:
    """A run refers to its embeddings by a file, so a matrix is given one."""
    matrix = np.ascontiguousarray(matrix, dtype=np.float32)
    name = hashlib.sha256(f"{matrix.shape}".encode() + matrix.tobytes()).hexdigest()[:16]
    file = cache_dir / KEPT_INPUTS_FOLDER / name / "embeddings.npy"
    with replacing(file) as scratch, scratch.open("wb") as output:
        np.save(output, matrix)
    return file


def read_embeddings(file: Path) -> tuple[ImageSet, Tensor, dict[int, str]]:
    """The rows as images, their features (n, D), and the reason for each that is unusable."""
    try:
        stored = np.load(file, allow_pickle=False)
        arrays = {"embeddings": stored} if isinstance(stored, np.ndarray) else stored
        features = np.ascontiguousarray(arrays["embeddings"], dtype=np.float32)
        names = arrays["paths"].astype(str).ravel().tolist() if "paths" in arrays else None
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} must hold a numeric array `embeddings` and, optionally, an array of strings "
            "`paths`. Save it with numpy.savez(file, embeddings=..., paths=...)."
        ) from error
    if features.ndim != 2 or not features.size:
        raise InputError(f"The embeddings in {file} have shape {features.shape}, not (rows, size).")
    paths = list(map(path_key, names)) if names else list(map(str, range(len(features))))
    if len(paths) != len(features) or len(set(paths)) != len(paths):
        raise InputError(
            f"{file} must have one distinct path for each of its {len(features)} rows."
        )

    # Rows stand in for images: a row's digest names the file's content and the row's position.
    content = hashlib.sha256(features.data).hexdigest()[:24]
    digests = [f"{content}{row:08x}" for row in range(len(features))]
    # Rows with no paths keep their order, which is all that the caller knows them by.
    order = sorted(range(len(paths)), key=paths.__getitem__ if names else None)
    images = ImageSet(
        root=file,
        paths=[paths[row] for row in order],
        digests=digests,
        rows=np.array(order),
        skipped=[],
    )
    broken = np.flatnonzero(~np.isfinite(features.sum(axis=1))).tolist()
    failures = dict.fromkeys(broken, "its embedding holds NaN or infinity")
    return images, torch.from_numpy(features), failures
