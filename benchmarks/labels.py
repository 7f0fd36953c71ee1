"""Accuracy against the number of labels on the field tasks, with a script as the person.

python -m benchmarks.labels DATA [--write docs/benchmarks.md]

The script answers in batches of 20, as the labelling page asks, and every figure is that of a
finished run. Labelled images count as right.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import torch
from torch import Tensor

import bbda
from bbda.files.tables import write_table
from bbda.ops.search import k_means
from bbda.runs import Run
from bbda.workflows.relabelling import LabellingSession
from benchmarks.accuracy import table_parser, write_into
from benchmarks.cases import DEFAULT, logistic_regression, truth_of
from benchmarks.suites import Data
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory, accuracy_of

COUNTS = (20, 60, 200)
_BATCH = 20


def asked(session: LabellingSession, slips: int = 0) -> Iterator[dict[int, str]]:
    """The labels so far, by row, at each of COUNTS. The first batches hold one slip each."""
    labels: dict[int, str] = {}
    random = np.random.default_rng(0)
    while len(labels) < max(COUNTS):
        learnt = session.learn({session.digests[row]: name for row, name in labels.items()})
        batch = session.choose(learnt, _BATCH)
        labels |= _true_labels(session, batch)
        if len(labels) <= slips * _BATCH:
            row = random.choice(batch)
            labels[row] = random.choice([name for name in learnt.names if name != labels[row]])
        if len(labels) in COUNTS:
            yield dict(labels)


def _true_labels(session: LabellingSession, rows: list[int]) -> dict[int, str]:
    return {row: session.paths[row].partition("/")[0] for row in rows}


def _nearest_to_centres(space: Tensor, count: int) -> list[int]:
    return (k_means(space, count, seed=0)[0] @ space.T).argmax(dim=1).unique().tolist()


def _finished(session: LabellingSession, labels: dict[int, str], folder: Path) -> Run:
    rows = [(session.paths[row], name, session.digests[row]) for row, name in labels.items()]
    write_table(folder / "labels.csv", ("path", "label", "sha256"), rows)
    out = mkdtemp(dir=folder)
    return session.finish(folder / "labels.csv", Path(out) / "run")


def _start(task: Task, folder: Path) -> LabellingSession:
    answers, images = task.write_answers(folder), task.link_images(folder / "images")
    return LabellingSession(bbda.adapt("iterlnl", answers, images, folder / "run"))


def whole_task(task: Task, folder: Path) -> dict[str, float]:
    session = _start(task, folder)
    features, truth = DEFAULT.by_backbone(task), truth_of(task)
    rows = _nearest_to_centres(torch.nn.functional.normalize(features), 60)
    alone = logistic_regression(features[rows], truth[rows], features)
    alone[rows] = truth[rows]
    found = {
        "60 labels alone": (alone == truth).float().mean().item(),
        "No labels": accuracy_of(session.run.predictions),
    }
    for labels in asked(session):
        predictions = _finished(session, labels, folder).predictions
        found[f"{len(labels)} labels"] = accuracy_of(predictions)
        if len(labels) == 60:
            gap = abs(predictions.confidence.mean() - accuracy_of(predictions))
    mistaken = next(labels for labels in asked(session, slips=3) if len(labels) == 60)
    run = _finished(session, mistaken, folder)
    doubted = run.record["labels"]["doubted"]
    caught = sum(each["label"] != each["path"].partition("/")[0] for each in doubted)
    print(f"{task.name}: {caught} of 3 slips listed, with {len(doubted) - caught} right labels")
    return found | {"60, three wrong": accuracy_of(run.predictions), "Confidence gap at 60": gap}


def curve(task: Task, folder: Path) -> Iterator[tuple[str, int, float, float]]:
    """For each way of choosing and each count, the accuracy on adapted and held-back images."""
    task = task.split(0)
    assert task.held_back is not None
    session, new = _start(task, folder), task.held_back.link_images(folder / "new")
    order, space = np.random.default_rng(0).permutation(len(session.paths)), session.space
    choices = {
        "`bbda label`": list(asked(session)),
        "k-means": [
            _true_labels(session, _nearest_to_centres(torch.from_numpy(space), count))
            for count in COUNTS
        ],
        "Random": [_true_labels(session, order[:count].tolist()) for count in COUNTS],
    }
    unlabelled = accuracy_of(session.run.predictions), accuracy_of(bbda.predict(session.run, new))
    for name, label_sets in choices.items():
        yield name, 0, *unlabelled
        for count, labels in zip(COUNTS, label_sets, strict=True):
            run = _finished(session, labels, folder)
            yield name, count, accuracy_of(run.predictions), accuracy_of(bbda.predict(run, new))


def main() -> None:
    options = table_parser(__doc__).parse_args()
    by_task, points = {}, defaultdict(lambda: defaultdict(list))
    for task in Data(options.data, Laboratory(options.work)).field:
        with TemporaryDirectory() as first, TemporaryDirectory() as second:
            by_task[task.name] = whole_task(task, Path(first))
            for name, count, *accuracies in curve(task, Path(second)):
                points[name][count].append(accuracies)
    columns = list(next(iter(by_task.values())))
    by_task["**Mean**"] = {key: np.mean([row[key] for row in by_task.values()]) for key in columns}
    tables = {
        "labels": markdown_table(
            ["Task", *columns],
            (
                [name, *(f"{100 * row[key]:.1f}" for key in columns)]
                for name, row in by_task.items()
            ),
        ),
        "label_curve": markdown_table(
            ["Images chosen by", *(f"{count} labels" for count in (0, *COUNTS))],
            (
                [name, *("{:.1f} / {:.1f}".format(*100 * np.mean(v, axis=0)) for v in row.values())]
                for name, row in points.items()
            ),
        ),
    }
    for name, content in tables.items():
        print(f"{name}\n\n{content}\n")
        if options.write:
            write_into(options.write, name, content)


if __name__ == "__main__":
    main()
