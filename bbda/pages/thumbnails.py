"""Small pictures of a run's images, to embed in pages."""

import base64
import hashlib
import io
from collections.abc import Iterable
from pathlib import Path

from bbda.images import UnreadableImage, decode
from bbda.images.threads import threaded_map
from bbda.pages.caching import page_store
from bbda.runs import Run
from bbda.settings.window import WindowSettings

_JPEG_QUALITY = 80


def thumbnails(run: Run, rows: Iterable[int], side: int) -> dict[int, str]:
    """A data URL for each row, unless its file has gone or changed and the cache lacks it too."""
    rows = list(dict.fromkeys(rows))
    if run.record["backbone"] is None:  # precomputed embeddings have no files
        return {}
    digests = [run.digests[row] for row in rows]
    window = WindowSettings(window=run.record["settings"].get("window")).levels
    store = page_store(run, "thumbnail", side, _JPEG_QUALITY, window)
    jpegs = dict(store.read(digests))
    missing = [position for position in range(len(rows)) if position not in jpegs]
    files = [(run.target_dir / run.paths[rows[at]], digests[at]) for at in missing]
    made = threaded_map(lambda file: _thumbnail(*file, side, window), files)
    new = {position: jpeg for position, jpeg in zip(missing, made, strict=True) if jpeg}
    store.write({digests[position]: jpeg for position, jpeg in new.items()})
    return {
        rows[position]: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        for position, jpeg in (jpegs | new).items()
    }


def _thumbnail(
    file: Path, digest: str, side: int, window: tuple[float, float] | None
) -> bytes | None:
    try:
        with file.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != digest:
                return None
        image = decode(file, side, window)
    except (OSError, UnreadableImage):
        return None
    image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return jpeg.getvalue()
