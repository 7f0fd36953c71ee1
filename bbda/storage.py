"""Writing files so that a crash leaves either the old or the new one, and format versions."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from bbda.errors import InputError

PARTIAL_SUFFIX = ".partial"


def default_cache_dir() -> Path:
    """Where answers, features and pixels are kept unless the caller names a folder."""
    return Path(os.environ.get("BBDA_CACHE_DIR") or user_cache_path("bbda")).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; on success it atomically becomes `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def refuse_overwrite(path: Path, force: bool) -> None:
    """Stop before any work if `path` would replace something that the user has."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not force:
        raise InputError(f"{path} already exists. Name another file, or pass --force.")


def check_format_version(found: int, supported: int, what: object) -> None:
    """Refuse data that a newer bbda wrote, since reading it could silently go wrong."""
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, but this bbda reads up to version {supported}. "
            "Upgrade bbda to open it."
        )
