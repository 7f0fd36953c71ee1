"""Timing and tables shared by the benchmarks."""

import time
from collections.abc import Callable, Iterable, Sequence

import torch


def best_seconds(work: Callable[[], object], *, repeats: int = 5, calls: int = 1) -> float:
    """Seconds a call in the fastest of `repeats` bursts of `calls` calls, after one warm-up."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    burst(1)
    return min(burst(calls) for _ in range(repeats))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown_table(header, rows), end="\n\n", flush=True)
