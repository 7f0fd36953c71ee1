"""Threads that each run a whole network on one core, so that cores never wait for each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_KEPT_BLOCK_BYTES = 30 * 2**20  # glibc ignores blocks over 32 MiB


def workers_for(device: torch.device) -> ThreadPoolExecutor:
    """A thread for each of torch's cores, or a single one for a GPU."""
    _keep_freed_memory()
    threads = torch.get_num_threads()
    return ThreadPoolExecutor(
        threads if device.type == "cpu" else 1, initializer=_use_one_core, initargs=(threads,)
    )


def _keep_freed_memory() -> None:
    """Stop glibc from handing each layer's activations back to the system, to fault them in again.

    It keeps free memory up to twice the largest block that was ever freed (see `man mallopt`).
    """
    torch.empty(_KEPT_BLOCK_BYTES, dtype=torch.uint8)


def _use_one_core(default_threads: int) -> None:
    """Limit torch to one core in this thread alone."""
    torch.get_num_threads()  # a thread's first use of torch would overwrite the setting below
    torch.set_num_threads(1)
    # That also changed the default for threads yet to start. Only another thread can undo it.
    restorer = threading.Thread(target=torch.set_num_threads, args=(default_threads,))
    restorer.start()
    restorer.join()
