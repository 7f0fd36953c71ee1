"""Both kernels against eager PyTorch and torch.compile, Python's overhead included.

python -m benchmarks.kernels [--device cuda] [--graphs] [--no-compile]
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from bbda import ops
from benchmarks import eager
from benchmarks.timing import best_seconds, print_table

BUFFER_LENGTH = 100
TEMPERATURE = 0.05
SECONDS_A_BURST = 0.01

Operator = Callable[..., Any]
Work = Callable[[], object]


def selection(operator: Operator, batch: int, classes: int, device: str) -> Work:
    """Batches take turns, so that the branch predictor cannot learn the answers."""
    losses = torch.rand(64, batch, device=device)
    labels = torch.randint(classes, (64, batch), device=device)
    batches = itertools.cycle([(losses[i].clone(), labels[i].clone()) for i in range(64)])
    buffers = torch.rand(classes, BUFFER_LENGTH, device=device)
    cursors = torch.zeros(classes, dtype=torch.int32, device=device)
    keep_rate = torch.tensor(0.7, device=device)
    return lambda: operator(*next(batches), buffers, cursors, keep_rate, check_labels=False)


def through_autograd(operator: Operator, batch: int, prototypes: int, device: str) -> Work:
    similarities = torch.empty(batch, prototypes, device=device).uniform_(-1, 1).requires_grad_()
    upstream = torch.ones((), device=device)
    return lambda: torch.autograd.grad(operator(similarities, TEMPERATURE), similarities, upstream)


def without_autograd(operator: Operator, batch: int, prototypes: int, device: str) -> Work:
    similarities = torch.empty(batch, prototypes, device=device).uniform_(-1, 1)
    weight = torch.ones((), device=device)
    return lambda: operator(similarities, TEMPERATURE, weight)


SELECTION_SIZES = list(itertools.product((64, 4096), (10, 1000)))
ASSIGNMENT_SIZES = list(itertools.product((128, 4096), (100, 1000)))
CASES = [
    ("select_and_push", selection, "Classes", SELECTION_SIZES),
    ("prototype_loss", through_autograd, "Prototypes", ASSIGNMENT_SIZES),
    ("prototype_loss_and_gradient", without_autograd, "Prototypes", ASSIGNMENT_SIZES),
]


def captured(work: Work) -> Work:
    """As in a training step on a GPU, where a graph takes Python and the launches away."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda _inputs_stay_alive=work: graph.replay()


def microseconds(works: list[Work]) -> list[float]:
    """The contestants take turns, so that a busy moment does not fall on one of them alone."""
    bursts = [
        functools.partial(
            best_seconds, work, repeats=2, calls=1 + int(SECONDS_A_BURST / best_seconds(work))
        )
        for work in works
    ]
    turns = [[burst() for burst in bursts] for _ in range(5)]
    return [1e6 * min(seconds) for seconds in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--only", choices=[name for name, *_ in CASES], help="time one operator")
    parser.add_argument("--graphs", action="store_true", help="replay each call as a CUDA graph")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for name, make_work, width_name, sizes in CASES:
        if arguments.only not in (None, name) or (arguments.graphs and name == "prototype_loss"):
            continue
        baselines = {"Eager": getattr(eager, name)}
        if not arguments.no_compile:
            baselines["torch.compile"] = torch.compile(baselines["Eager"], dynamic=False)
        operators = [getattr(ops, name), *baselines.values()]
        rows = []
        for size in sizes:
            works = [make_work(operator, *size, arguments.device) for operator in operators]
            ours, *others = microseconds([*map(captured, works)] if arguments.graphs else works)
            rows.append([*size, f"{ours:,.1f}", *(f"{t:,.1f} ({t / ours:.1f}×)" for t in others)])
        print(f"`{name}` on {arguments.device}, {torch.get_num_threads()} threads, in µs:\n")
        print_table(["Batch", width_name, "bbda", *baselines], rows)


if __name__ == "__main__":
    main()
