"""Decoding many images of a set, with a memory of those that failed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL

from bbda.caches import Store
from bbda.images import formats
from bbda.images.decoding import UnreadableImage
from bbda.images.image_set import ImageSet
from bbda.images.preprocessing import Preprocessing


@dataclass(frozen=True)
class Batch:
    """The images of a batch that could be decoded: `pixels[k]` is image `indices[k]`."""

    indices: list[int]
    pixels: np.ndarray
    attempted: int


class BatchDecoder:
    """Decodes images by index, from any thread, and collects why some cannot be used.

    Attributes:
        failures: The reason for each image that failed, in this run or an earlier one.
    """

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, cache_dir: Path | None
    ) -> None:
        self._images = images
        self._preprocessing = preprocessing
        decoder = (PIL.__version__, formats.readable_formats(), formats.MAX_PIXELS)
        self._store = Store(cache_dir, "files", "failures", decoder)
        self.failures: dict[int, str] = {}

    def worth_trying(self, indices: Sequence[int]) -> list[int]:
        """`indices` without the images known to fail, which go into `failures`."""
        for position, reason in self._store.read([self._images.digests[i] for i in indices]):
            self.failures[indices[position]] = reason.decode()
        return [index for index in indices if index not in self.failures]

    def decode(self, indices: Sequence[int]) -> Batch:
        found = {i: pixels for i in indices if (pixels := self._pixels(i)) is not None}
        size = self._preprocessing.size
        pixels = np.array(list(found.values()), dtype=np.uint8).reshape(-1, size, size, 3)
        return Batch(list(found), pixels, len(indices))

    def _pixels(self, index: int) -> np.ndarray | None:
        digest = self._images.digests[index]
        try:
            content = self._images.file(index).read_bytes()
            # Results are cached under the digest, so they must come from exactly those bytes.
            if hashlib.sha256(content).hexdigest() == digest:
                return self._preprocessing.pixels(content)
            self.failures[index] = "the file changed during the run"
        except OSError as error:
            self.failures[index] = formats.access_problem(error)
        except UnreadableImage as error:
            self.failures[index] = str(error)
            self._store.write({digest: str(error).encode()})
        return None
