"""Content hashes of files, remembered for as long as a file is untouched."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from bbda import progress
from bbda.files.caches import Store
from bbda.images.threads import chunks, threaded_map

_FILES_PER_TASK = 32
# File times are as coarse as two seconds (FAT), so a fresher file could change again unnoticed.
_SETTLING_NANOSECONDS = 3 * 10**9


def file_stamp(status: os.stat_result) -> str | None:
    """What changes whenever a file does; None if its hash is not to be remembered."""
    is_fresh = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < _SETTLING_NANOSECONDS
    if is_fresh:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def hash_files(
    root: Path, stamps: dict[str, str | None], cache_dir: Path | None
) -> tuple[dict[str, str], dict[str, OSError]]:
    """SHA-256 by path for the files in `stamps`, and the errors of those that cannot be read."""
    store = Store(cache_dir, "files", "sha256", os.fsencode(root))
    keys = {path: f"{path}\n{stamp}" for path, stamp in sorted(stamps.items()) if stamp}
    stamped = list(keys)
    digests = {stamped[i]: digest.decode() for i, digest in store.read(list(keys.values()))}
    errors: dict[str, OSError] = {}

    def hash_each(paths: Sequence[str]) -> dict[str, str]:
        found = {}
        for path in paths:
            try:
                with open(f"{root}/{path}", "rb", buffering=0) as file:  # noqa: PTH123 (faster)
                    found[path] = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                errors[path] = error
        return found

    new = [path for path in stamps if path not in digests]
    with progress.track("Reading files", len(new)) as advance, store.writing() as save:
        for found in threaded_map(hash_each, chunks(new, _FILES_PER_TASK)):
            digests |= found
            save({keys[path]: found[path].encode() for path in found if path in keys})
            advance(len(found))
    return digests, errors
