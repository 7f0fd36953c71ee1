"""Running out of memory, as an error that names the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bbda.errors import BbdaError


@contextmanager
def explaining_lack_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_typed or "allocate memory" in str(error)):
            raise
        raise BbdaError(
            f"Out of memory. Repeat the command with {remedy}. The work so far is cached."
        ) from error
