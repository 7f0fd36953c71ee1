"""What `bbda shrink` loses in accuracy, and gains in size and speed.

    python -m benchmarks.shrinking DATA [--tasks NAME ...] [--jobs 2] [--write docs/benchmarks.md]

DATA holds field/, office31/ and answers/. Each task is adapted and shrunk on 70% of its images, and
both models are scored on the other 30%, the small one from its ONNX file. Every job has one core.
Speeds are those of the networks alone, by CPU time.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import bbda
from benchmarks.accuracy import write_into
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table

SUITES = ("field", "office31")
SEEN_SHARE = 0.7
TASK_HEADER = (
    "Task",
    "Large",
    "Small",
    "Loss",
    "Agreement",
    "Agreement as reported",
    "CPU minutes for 1,000 images",
)
SPEED_HEADER = ("Model", "ONNX file", "Images a second on one core: ONNX Runtime", "bbda")


def exported(run: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(bbda.export(run).file, options)


def images_a_second(score: Callable[[np.ndarray], object], size: int, batch: int) -> float:
    pixels = np.random.default_rng(0).integers(256, size=(batch, size, size, 3), dtype=np.uint8)
    score(pixels)
    started, count = time.process_time(), 0
    while (seconds := time.process_time() - started) < 1.5:
        score(pixels)
        count += batch
    return count / seconds


def size_and_speeds(run: Path) -> list[str]:
    model, session = bbda.load(run, "cpu"), exported(run)
    size = model.preprocessing.size
    speeds = (
        images_a_second(lambda pixels: session.run(None, {"pixels": pixels}), size, 1),
        images_a_second(lambda pixels: model.score_pixels(torch.from_numpy(pixels)), size, 16),
    )
    megabytes = (run / "model.onnx").stat().st_size / 1e6
    return [run.name.capitalize(), f"{megabytes:.1f} MB", *(f"{speed:.1f}" for speed in speeds)]


def measure(data: Path, answers_file: Path, scratch: Path) -> list[float]:
    """One task's figures. Its runs are left in scratch/TASK/large and scratch/TASK/small."""
    name = answers_file.stem
    images = data / answers_file.parent.name / name.partition("-to-")[2]
    seen = Task.read(name, images, answers_file).split(0, SEEN_SHARE)
    rest, folder = seen.held_back, scratch / name
    seen_images = seen.link_images(folder / "seen")
    large = bbda.adapt("iterlnl", seen.write_answers(folder), seen_images, folder / "large")
    started = time.process_time()
    small = bbda.shrink(large, folder / "small")
    minutes = (time.process_time() - started) / 60

    # A folder's features are cached, so tasks on the same images share them.
    predictions = bbda.predict(large, rest.link_images(folder / "rest"))
    label_by_path = dict(zip(predictions.paths, predictions.labels, strict=True))
    large_labels = np.array([label_by_path[path] for path in rest.paths])
    preprocessing, session = bbda.load(small).preprocessing, exported(small.folder)
    pixels = (preprocessing.pixels(rest.file(path))[None] for path in rest.paths)
    scores = np.concatenate([session.run(None, {"pixels": image})[0] for image in pixels])
    small_labels = np.array(small.classes)[scores.argmax(axis=1)]
    accuracies = [np.mean(labels == rest.truth) for labels in (large_labels, small_labels)]
    shares = [
        *accuracies,
        accuracies[0] - accuracies[1],
        np.mean(small_labels == large_labels),
        small.record["shrink"]["agreement"],
    ]
    return [*(100 * share for share in shares), 1000 * minutes / len(seen.paths)]


def task_table(figures: dict[str, list[float]]) -> str:
    rows = figures | {"Mean": np.mean(list(figures.values()), axis=0)}
    cells = ([name, *(f"{value:.1f}" for value in row)] for name, row in rows.items())
    return markdown_table(TASK_HEADER, cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", help="Such as fewshot-to-trash. Default: all.")
    parser.add_argument("--jobs", type=int, default=1, help="Tasks at once, with one core each.")
    parser.add_argument("--write", type=Path, help="A document whose marked tables to replace.")
    options = parser.parse_args()
    every = [f for s in SUITES for f in sorted((options.data / "answers" / s).glob("*.csv"))]
    by_name = {file.stem: file for file in every}
    names, figures = options.tasks or list(by_name), {}

    def publish(marker: str, table: str) -> None:
        if options.write:
            write_into(options.write, marker, table)

    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.jobs, spawning, torch.set_num_threads, (1,)) as pool,
    ):
        jobs = {pool.submit(measure, options.data, by_name[n], Path(scratch)): n for n in names}
        print(markdown_table(TASK_HEADER, []), flush=True)
        for job in as_completed(jobs):
            figures[jobs[job]] = job.result()
            print(task_table({jobs[job]: job.result()}).splitlines()[2], flush=True)
            table = task_table({name: figures[name] for name in names if name in figures})
            publish("shrinking", table)  # after each task, since the whole takes long
        print(table.splitlines()[-1], end="\n\n", flush=True)

        runs = (Path(scratch, names[-1], model) for model in ("large", "small"))
        rows = [pool.submit(size_and_speeds, run).result() for run in runs]
        print(table := markdown_table(SPEED_HEADER, rows))
        publish("shrinking speed", table)


if __name__ == "__main__":
    main()
