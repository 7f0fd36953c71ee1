"""Every command and its Python call, cold and warm, on few images and on many.

python -m benchmarks.commands DATA [--sizes 50 795 50000] [--write docs/benchmarks.md]

DATA is the data folder of benchmarks.accuracy. The images are Office-31's 795 webcam photos: some
of them, or for a larger size many slightly different crops of each.
"""

import argparse
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bbda
from benchmarks import folders
from benchmarks.accuracy import write_into
from benchmarks.processes import run_bbda
from benchmarks.suites import Data
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory

_MOST_IMAGES_ALL_COLD = 100
"""On more, only `adapt` runs cold: the other commands would time the same embedding again."""
_FORCE = {"force": True}

Command = tuple[tuple[object, ...], Callable[[], object] | None]


def of_size(task: Task, size: int, folder: Path) -> Task:
    if size > (count := len(task.paths)):
        task = folders.frames(task, folder, count, math.ceil(size / count))
    return task.subset("", np.sort(np.random.default_rng(0).permutation(len(task.paths))[:size]))


def commands(images: Path, answers: Path, folder: Path) -> dict[str, Command]:
    """By name: the command's arguments, and the same in Python. Later ones read `adapt`'s run."""
    run, other, file = folder / "run", folder / "other", folder / "next.csv"
    inputs = ("--source-api", answers, "--target-dir", images)
    embeddings = folder / "embeddings.npz"
    return {
        "adapt iterlnl": (
            ("adapt", "iterlnl", *inputs, "--out", run, "--force"),
            lambda: bbda.adapt("iterlnl", answers, images, run, **_FORCE),
        ),
        "adapt universal": (
            ("adapt", "universal", *inputs, "--out", other, "--force"),
            lambda: bbda.adapt("universal", answers, images, other, **_FORCE),
        ),
        "predict": (("predict", run, images), lambda: bbda.predict(run, images)),
        "embed": (
            ("embed", images, "--out", embeddings, "--force"),
            lambda: bbda.embed(images, embeddings, **_FORCE),
        ),
        "train-source": (
            ("train-source", images, "--out", other, "--force"),
            lambda: bbda.train_source(images, other, **_FORCE),
        ),
        "query": (("query", *inputs), lambda: bbda.query(answers, images)),
        "eval": (("eval", run), lambda: bbda.evaluate(run)),
        "report": (("report", run), lambda: bbda.report(run)),
        "review": (("review", run), lambda: bbda.review(run)),
        "label --out": (
            ("label", run, "--out", file, "--force"),
            lambda: bbda.label(run, file, **_FORCE),
        ),
        "export": (("export", run, "--force"), lambda: bbda.export(run, **_FORCE)),
        # It takes minutes, to which the command line adds nothing.
        "shrink": (("shrink", run, "--out", other, "--force"), None),
    }


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure(task: Task, folder: Path) -> Iterator[tuple[str, str, str]]:
    """Cells of the table, as (row, column, text)."""
    images, (answers,) = task.link_images(folder / "images"), task.write_answers(folder)
    size, every = f"{len(task.paths):,}", commands(images, answers, folder)
    for number, (name, (arguments, _)) in enumerate(every.items()):
        if number == 0 or len(task.paths) <= _MOST_IMAGES_ALL_COLD:
            os.environ["BBDA_CACHE_DIR"] = str(folder / f"cache-{number}")
            seconds, gigabytes, _ = run_bbda(*arguments)
            yield f"`{name}`", f"{size} cold", f"{seconds:.1f}"
            if number == 0:
                yield "The same, peak GB", f"{size} cold", f"{gigabytes:.1f}"

    os.environ["BBDA_CACHE_DIR"] = str(folder / "cache-0")
    for name, (arguments, call) in every.items():
        command = run_bbda(*arguments).seconds
        if call is None:
            yield f"`{name}`", f"{size} warm", f"{command:.0f}"
            continue
        if len(task.paths) <= _MOST_IMAGES_ALL_COLD:
            call()  # for its imports
        yield f"`{name}`", f"{size} warm", f"{command:.1f} ({seconds_of(call):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 795, 50_000])
    parser.add_argument("--write", type=Path, help="A document whose marked table to replace.")
    options, cells = parser.parse_args(), defaultdict(dict)
    for size in sorted(options.sizes):
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            webcam = Data(options.data, Laboratory(folder)).closed[1]
            for row, column, text in measure(of_size(webcam, size, folder), folder):
                print(row, column, text, flush=True)
                cells[row][column] = text
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    lines = ([name, *(row.get(column, "") for column in columns)] for name, row in cells.items())
    print(content := markdown_table(["Images", *columns], lines))
    if options.write:
        write_into(options.write, "commands", content)
    for command in ("--help", "demo"):
        seconds, _, output = run_bbda(command)
        print(f"`{command}`: {seconds:.2f} s\n{output if command == 'demo' else ''}")


if __name__ == "__main__":
    main()
