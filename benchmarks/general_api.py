"""A general API whose labels are not the user's classes, with a class map that bbda works out.

python -m benchmarks.general_api DATA [--write docs/benchmarks.md]

DATA is the data folder of benchmarks.accuracy, with `answers/imagenet-top5/SET.csv` as well.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bbda
from benchmarks.accuracy import table_parser, write_into
from benchmarks.suites import Data
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory, accuracy_of

_SEEDS = range(10, 20)
_COLUMNS = ("Model-written map", "Map worked out", "That map as `--class-map`", "No source")


def accuracies(task: Task, unmapped: Path) -> list[float]:
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        images = task.link_images(work / "images")
        adapt = partial(bbda.adapt, "iterlnl", target_dir=images, classes=task.classes)
        runs = [
            adapt(task.write_answers(work), out=work / "mapped"),
            adapt(unmapped, out=work / "own"),
            adapt(unmapped, out=work / "again", class_map=work / "own/class_map.csv"),
            adapt(None, out=work / "names"),
        ]
        return [100 * accuracy_of(run.predictions) for run in runs]


def main() -> None:
    options, lines = table_parser(__doc__).parse_args(), []
    for task in Data(options.data, Laboratory(options.work)).field:
        if task.name.startswith("imagenet"):
            unmapped = options.data / f"answers/imagenet-top5/{task.images.name}.csv"
            means = np.mean([accuracies(task.split(seed), unmapped) for seed in _SEEDS], axis=0)
            pairs = zip(accuracies(task, unmapped), means, strict=True)
            lines.append([task.name, *(f"{whole:.1f} / {mean:.1f}" for whole, mean in pairs)])
    print(content := markdown_table(["Task", *_COLUMNS], lines))
    if options.write:
        write_into(options.write, "general_api", content)


if __name__ == "__main__":
    main()
