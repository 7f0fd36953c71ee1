"""Embedding a set of images, each image once: features are cached by content."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from bbda.files.caches import Store
from bbda.images import ImageSet
from bbda.images.batches import BatchDecoder
from bbda.models.devices import compute_dtype
from bbda.models.embedder import Embedder
from bbda.models.encoder import Encoder
from bbda.models.inference import uses_int8
from bbda.models.weights import weights_digest
from bbda.ops.linear import fastest_product

_MIN_BATCH, _MAX_BATCH = 4, 256


def embed(
    encoder: Encoder, images: ImageSet, device: torch.device, cache_dir: Path | None
) -> tuple[Tensor, dict[int, str]]:
    """Float32 features (len(images), D) on the CPU, and the reason for each image that failed.

    The rows of failed images are zero. `encoder` is left as it is.
    """
    identity = _identity(encoder, device) if cache_dir else None
    store = Store(cache_dir, "features", identity)
    features = np.zeros((len(images), encoder.feature_size), dtype=np.float32)
    missing = np.ones(len(images), dtype=bool)
    for index, value in store.read(images.digests):
        features[index] = np.frombuffer(value, dtype=np.float32)
        missing[index] = False

    decoder = BatchDecoder(images, encoder.preprocessing, cache_dir)
    if todo := decoder.worth_trying(np.flatnonzero(missing).tolist()):
        embedder = Embedder(encoder, device)
        batches = decoder.map(
            lambda pixels: embedder(torch.from_numpy(pixels)).cpu().numpy(),
            todo,
            min(max(embedder.images_per_pass, _MIN_BATCH), _MAX_BATCH),
            "Embedding",
        )
        with store.writing() as save, closing(batches):
            for indices, rows in batches:
                features[indices] = rows
                save({images.digests[index]: features[index].tobytes() for index in indices})
    return torch.from_numpy(features), decoder.failures


def _identity(encoder: Encoder, device: torch.device) -> tuple[object, ...]:
    """Everything besides the image that its features depend on."""
    rounding = fastest_product().__name__ if uses_int8(encoder, device) else None
    precision = (device.type, compute_dtype(device), rounding)
    weights = weights_digest(encoder, xxhash.xxh3_128)  # SHA-256 would slow every warm run
    return encoder.backbone, weights, encoder.preprocessing, precision
