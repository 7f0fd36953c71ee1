"""Keeping the slow parts of a page in the cache, so that refreshing it is quick."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from bbda.files.caches import Store
from bbda.files.storage import default_cache_dir
from bbda.runs import Run
from bbda.version import __version__


def page_store(run: Run, *identity: object) -> Store:
    """In the run's own cache, unless the run came from another machine."""
    used = run.record["settings"].get("cache_dir")
    folder = Path(used) if used and Path(used).is_dir() else default_cache_dir()
    return Store(folder, "pixels", *identity)


def cached_call(
    run: Run, function: Callable[..., Iterable[np.ndarray]], *arrays: np.ndarray
) -> list[np.ndarray]:
    """`list(function(*arrays))`, which must depend on the arrays alone."""
    store = page_store(run, function.__name__, __version__)
    key = " ".join(f"{one.shape}{hashlib.sha256(one.tobytes()).hexdigest()}" for one in arrays)
    for _, stored in store.read([key]):
        return [np.array(part) for part in json.loads(stored)]
    result = list(function(*arrays))
    store.write({key: json.dumps([part.tolist() for part in result]).encode()})
    return result
