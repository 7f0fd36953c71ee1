"""Failures of the machine, as errors that name the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bbda.errors import BbdaError


@contextmanager
def explaining_failures(remedy: str) -> Iterator[None]:
    """`remedy` says what would take less memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if str(error).startswith("bbda's CUDA kernels failed"):  # see csrc/cuda/launch.cuh
            raise BbdaError(
                f"{error}. If the driver is older than the CUDA toolkit that built bbda, update "
                "it, or use --device cpu. `bbda doctor` checks the kernels."
            ) from error
        # torch's CPU allocator raises a plain RuntimeError.
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_typed or "allocate memory" in str(error)):
            raise
        raise BbdaError(
            f"Out of memory. Repeat the command with {remedy}. The work so far is cached."
        ) from error
