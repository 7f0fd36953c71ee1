"""Progress of long tasks. The library reports it; whoever listens decides how to show it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]
Listener = Callable[[str, int], AbstractContextManager[Advance]]

# Process-wide, not a context variable: tasks also report from worker threads.
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send every task that starts inside the block to `listener(description, total)`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def track(description: str, total: int) -> AbstractContextManager[Advance]:
    """Open a task of `total` units; call what it yields with each number of units done."""
    if _listeners and total > 0:
        return _listeners[-1](description, total)
    return nullcontext(lambda count: None)
