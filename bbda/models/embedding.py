"""Embedding a set of images, once."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbda import progress
from bbda.caches import Store
from bbda.images import ImageSet
from bbda.images.batches import BatchDecoder
from bbda.images.threads import threaded_map
from bbda.models.devices import compute_dtype
from bbda.models.encoder import Encoder


class Embedder:
    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self.encoder, self.device = encoder.to(device).eval(), device

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        dtype = compute_dtype(self.device)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return self.encoder(pixels.to(self.device)).float()


def embed(
    encoder: Encoder, images: ImageSet, device: torch.device, cache_dir: Path | None
) -> tuple[Tensor, dict[int, str]]:
    weights = hashlib.sha256()
    for weight in encoder.state_dict().values():
        weights.update(weight.cpu().contiguous().numpy())
    store = Store(cache_dir, "features", weights.hexdigest(), encoder.preprocessing, device.type)
    features = np.zeros((len(images), encoder.feature_size), np.float32)
    missing = np.ones(len(images), bool)
    for index, value in store.read(images.digests):
        features[index], missing[index] = np.frombuffer(value, np.float32), False
    decoder = BatchDecoder(images, encoder.preprocessing, cache_dir)
    todo = decoder.worth_trying(np.flatnonzero(missing).tolist())
    embedder = Embedder(encoder, device)
    with progress.track("Embedding", len(todo)) as advance:
        for batch in threaded_map(
            decoder.decode, (todo[i : i + 16] for i in range(0, len(todo), 16))
        ):
            if batch.indices:
                features[batch.indices] = embedder(torch.from_numpy(batch.pixels)).cpu().numpy()
                store.write({images.digests[i]: features[i].tobytes() for i in batch.indices})
            advance(len(batch.indices))
    return torch.from_numpy(features), decoder.failures
