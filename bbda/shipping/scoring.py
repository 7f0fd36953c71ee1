"""Scoring uploads: decoding in threads, and batching the images of concurrent requests."""

import asyncio
import hashlib
import io
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from tifffile import TiffFile

from bbda.errors import InputError
from bbda.images import UnreadableImage
from bbda.images.formats import readable_formats
from bbda.images.threads import core_count
from bbda.models.model import Model
from bbda.models.weights import weights_digest
from bbda.predictions import Predictions
from bbda.shipping.metrics import ServerMetrics

logger = logging.getLogger(__name__)

# The second batch keeps the cores busy while the first one's last images finish.
_BATCHES_IN_FLIGHT = 2


class TooLarge(InputError):
    """An upload is past one of the server's limits."""


class Scored(NamedTuple):
    probabilities: np.ndarray
    """(n, K), given that the image is of a known class."""
    predictions: Predictions


class _WaitingImage(NamedTuple):
    pixels: np.ndarray
    result: asyncio.Future[tuple[np.ndarray, np.ndarray]]


class Scorer:
    """Runs the model on whatever has been decoded, so an idle server adds no wait for a batch."""

    def __init__(
        self, model: Model, unknown_threshold: float | None, batch_size: int, max_pixels: int
    ) -> None:
        self.classes = model.classes
        self.unknown_threshold = (
            model.unknown_threshold if unknown_threshold is None else unknown_threshold
        )
        self.acceptance = model.acceptance
        if self.acceptance and self.acceptance.unknown_threshold != self.unknown_threshold:
            logger.warning(self.acceptance.why_void())
            self.acceptance = None
        self.preprocessing = model.preprocessing
        self.version = _version(model, self.unknown_threshold)
        self.metrics = ServerMetrics(self.version)
        self._model, self._batch_size, self._max_pixels = model, batch_size, max_pixels
        self._waiting: asyncio.Queue[_WaitingImage] = asyncio.Queue()
        self._decoders = ThreadPoolExecutor(core_count())
        self._inference = ThreadPoolExecutor(_BATCHES_IN_FLIGHT)
        size = self.preprocessing.size
        self._infer([np.zeros((size, size, 3), np.uint8)])  # so that no request waits for set-up

    async def score(self, files: list[bytes]) -> Scored:
        """Raises InputError for a bad image, before any of `files` joins a batch."""
        loop = asyncio.get_running_loop()
        decoded = await loop.run_in_executor(self._decoders, self._decode, files)
        images = [_WaitingImage(pixels, loop.create_future()) for pixels in decoded]
        for image in images:
            self._waiting.put_nowait(image)
        rows = await asyncio.gather(*(image.result for image in images))
        probabilities, unknown_score = map(np.array, zip(*rows, strict=True))
        best, top = probabilities.argmax(axis=1), probabilities.max(axis=1)
        predictions = Predictions(
            [""] * len(files),
            self.classes,
            best,
            top,
            unknown_score,
            self.unknown_threshold,
            acceptance=self.acceptance,
        )
        self.metrics.count_predictions(predictions)
        return Scored(probabilities, predictions)

    async def run_batches(self) -> None:
        """Work until cancelled."""
        with self._decoders, self._inference:
            await asyncio.gather(*(self._take_batches() for _ in range(_BATCHES_IN_FLIGHT)))

    async def _take_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            images = [await self._waiting.get()]
            while len(images) < self._batch_size and not self._waiting.empty():
                images.append(self._waiting.get_nowait())
            self.metrics.batch_sizes.observe(len(images))
            try:
                pixels = [image.pixels for image in images]
                rows = await loop.run_in_executor(self._inference, self._infer, pixels)
                for image, row in zip(images, rows, strict=True):
                    if not image.result.done():
                        image.result.set_result(row)
            except Exception as error:  # out of memory, say: fail this batch and carry on
                for image in images:
                    if not image.result.done():
                        image.result.set_exception(error)

    def _infer(self, pixels: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        probabilities, unknown_score = self._model.score_pixels(torch.from_numpy(np.stack(pixels)))
        return list(zip(probabilities.cpu().numpy(), unknown_score.cpu().numpy(), strict=True))

    def _decode(self, files: list[bytes]) -> list[np.ndarray]:
        decoded = []
        for position, file in enumerate(files):
            which = f"Image {position}" if len(files) > 1 else "The image"
            if _pixel_count(file) > self._max_pixels:
                raise TooLarge(f"{which} is over the limit of {self._max_pixels:,} pixels.")
            try:
                decoded.append(self.preprocessing.pixels(file))
            except UnreadableImage as error:
                raise InputError(f"{which} cannot be used: {error}.") from error
        return decoded


def _pixel_count(file: bytes) -> int:
    """From the header alone. If that is unreadable, the decoder will say why."""
    with suppress(Exception), Image.open(io.BytesIO(file), formats=readable_formats()) as image:
        return image.width * image.height
    with suppress(Exception), TiffFile(io.BytesIO(file)) as tiff:  # Pillow opens only some
        return tiff.pages.first.imagewidth * tiff.pages.first.imagelength
    return 0


def _version(model: Model, unknown_threshold: float | None) -> str:
    """A name for everything that the answers depend on."""
    described = [model.classes, unknown_threshold, model.describe_encoder(), weights_digest(model)]
    if model.image_encoder.allows_int8:
        described.append("int8")
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]
