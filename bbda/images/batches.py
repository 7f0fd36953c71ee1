"""Decoding many images of a set on every core, with a memory of those that failed."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL

from bbda import progress
from bbda.files.caches import Store
from bbda.images import formats
from bbda.images.image_set import ImageSet
from bbda.images.preprocessing import Preprocessing
from bbda.images.threads import chunks, core_count, threaded_map

Result = TypeVar("Result")


class BatchDecoder:
    """Decodes images by index and collects why some cannot be used.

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

    def map(
        self,
        work: Callable[[np.ndarray], Result],
        indices: Sequence[int],
        batch_size: int,
        description: str,
    ) -> Generator[tuple[list[int], Result], None, None]:
        """For each batch in turn: the indices that decoded, and `work` of their pixels.

        `work` takes uint8 (m, S, S, 3), where m may be 0, and runs in several threads at once.
        """
        size = self._preprocessing.size

        def run(batch: Sequence[int]) -> tuple[list[int], Result]:
            decoded = {at: pixels for at in batch if (pixels := self._decode(at)) is not None}
            stacked = np.array(list(decoded.values()), np.uint8).reshape(-1, size, size, 3)
            return list(decoded), work(stacked)

        with (
            progress.track(description, len(indices)) as advance,
            closing(threaded_map(run, chunks(indices, batch_size), core_count())) as results,
        ):
            for batch, result in zip(chunks(indices, batch_size), results, strict=True):
                yield result
                advance(len(batch))

    def _decode(self, index: int) -> np.ndarray | None:
        """Only a fault in the content is remembered, since any other may pass."""
        digest = self._images.digests[index]
        try:
            content = self._images.file(index).read_bytes()
            # Results are cached under the digest, so they must come from exactly those bytes.
            if hashlib.sha256(content).hexdigest() == digest:
                return self._preprocessing.pixels(content)
            self.failures[index] = "the file changed during the run"
        except OSError as error:
            self.failures[index] = formats.access_problem(error)
        except formats.UnreadableImage as error:
            self.failures[index] = str(error)
            self._store.write({digest: str(error).encode()})
        return None
