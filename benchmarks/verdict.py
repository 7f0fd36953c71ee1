"""Whether a review's intervals and promises hold, and how many labels they take.

    python -m benchmarks.verdict DATA [--taught 60]

DATA is the folder that suites.py describes, and the tasks are its field tasks. The simulated person
answers with the true label. Reviews are drawn as `bbda review` draws them, and plain random samples
as for `--assume-random`. Intervals are judged on runs that were adapted to all of a task's images.
Promises are found on runs that were adapted to a random 60% of them, and judged on both parts.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bbda
from bbda.evaluation.classifiers import Classifiers, on_own_images
from bbda.evaluation.comparison import read_labels_for
from bbda.evaluation.draws import post_stratified
from bbda.evaluation.new_images import accuracy_as_new, graded_for_threshold
from bbda.evaluation.review_plan import ReviewPlan, interleaved
from bbda.evaluation.sample import Z_95, Sample
from bbda.evaluation.thresholds import lowest_threshold
from bbda.evaluation.verdict import estimate_gain
from bbda.files.label_files import read_label_file
from bbda.images.labels import read_truth
from benchmarks.suites import Data
from benchmarks.tasks import Task
from benchmarks.timing import print_table


@dataclass(frozen=True)
class LabelledRun:
    """A run, with the true label of every image."""

    classifiers: Classifiers
    truth: np.ndarray
    repeats: int
    new_images: tuple[np.ndarray, np.ndarray] | None
    """The model's confidence and correctness on images that it was not adapted to."""

    @property
    def eligible(self) -> np.ndarray:
        return ~self.classifiers.taught

    @property
    def correct(self) -> np.ndarray:
        return self.classifiers.adapted.class_indices == self.truth

    def reviews(self, count: int) -> Iterator[Sample]:
        strata, random = ReviewPlan(self.classifiers).strata, np.random.default_rng(0)
        for _ in range(self.repeats):
            order = interleaved(strata, random.permutation(len(self.truth)))
            yield Sample(strata.of_image, self._mask(order[:count]))

    def random_samples(self, count: int) -> Iterator[Sample]:
        rows, random = np.flatnonzero(self.eligible), np.random.default_rng(0)
        for _ in range(self.repeats):
            yield Sample.plain(self.eligible, self._mask(random.permutation(rows)[:count]))

    def reweighted_samples(self, count: int) -> Iterator[Sample]:
        models = self.classifiers.adapted, self.classifiers.source
        for sample in self.random_samples(count):
            yield post_stratified(*models, self.eligible, sample.has_label)

    def _mask(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=len(self.truth)) > 0


def accuracy_figures(labelled: LabelledRun, count: int) -> dict[str, float]:
    """Labels needed is a share of those that give Wilson's interval the same mean width."""
    correct, population = labelled.correct, labelled.correct[labelled.eligible]
    figures = {"Accuracy": population.mean()}
    sizes = np.arange(count // 4, min(4 * count, len(population)))
    hits = np.random.default_rng(0).hypergeometric(
        population.sum(), (~population).sum(), sizes, (2_000, len(sizes))
    )
    spread = np.sqrt(hits * (1 - hits / sizes) + Z_95**2 / 4).mean(axis=0)
    plain_widths = 2 * Z_95 * spread / (sizes + Z_95**2)
    for name, draw in (("Review", labelled.reviews), ("Random", labelled.reweighted_samples)):
        low, high = np.array([sample.interval(correct[sample.rows]) for sample in draw(count)]).T
        width = (high - low).mean()
        figures[f"{name}: coverage"] = np.mean(
            (low <= population.mean()) & (population.mean() <= high)
        )
        figures[f"{name}: width"] = width
        figures[f"{name}: labels needed"] = count / np.interp(-width, -plain_widths, sizes)
    return figures


def verdict_figures(labelled: LabelledRun, count: int) -> dict[str, float]:
    adapted, source = labelled.classifiers.adapted, labelled.classifiers.source
    source_correct, answered = source.class_indices == labelled.truth, source.answered
    source_accuracy = source_correct[answered & labelled.eligible].mean()
    true_gain = (labelled.correct.astype(int) - source_correct)[answered & labelled.eligible].mean()
    outcomes = []
    for sample in labelled.reviews(count):
        gain = estimate_gain(adapted, source, labelled.truth, sample, is_random=True)
        within = sample.within(answered)
        low, high = within.interval(source_correct[within.rows])
        covered = gain.low <= true_gain <= gain.high
        outcomes.append((covered, gain.verdict == "better", low <= source_accuracy <= high))
    titles = "Gain: coverage", "Says better", "Source's accuracy: coverage"
    return {"True gain": true_gain, **dict(zip(titles, np.mean(outcomes, axis=0), strict=True))}


def promise_figures(labelled: LabelledRun, count: int, precision: float) -> dict[str, float]:
    """Broken is a share of all the samples; accepted is a mean over those that gave a threshold."""
    figures = {}
    own = (
        labelled.classifiers.adapted.confidence[labelled.eligible],
        labelled.correct[labelled.eligible],
    )
    for name, draw in (("Review", labelled.reviews), ("Random", labelled.random_samples)):
        graded = (
            graded_for_threshold(labelled.classifiers, labelled.truth, one) for one in draw(count)
        )
        found = [lowest_threshold(each, precision) for each in graded]
        thresholds = np.array([threshold for threshold in found if threshold is not None])
        figures[f"{name}: issued"] = len(thresholds) / labelled.repeats
        for part, (confidence, correct) in (("own", own), ("new", labelled.new_images)):
            accepted = confidence >= thresholds[:, None]
            is_broken = (accepted & correct).sum(axis=1) < precision * accepted.sum(axis=1)
            figures[f"{name}: broken, {part}"] = is_broken.sum() / labelled.repeats
        figures[f"{name}: accepted, new"] = accepted.mean() if len(thresholds) else np.nan
    return figures


def new_image_figures(labelled: LabelledRun) -> dict[str, float]:
    """What labels for every image would say of new ones, beside the truth."""
    everything = Sample.plain(labelled.eligible, labelled.eligible)
    return {
        "Own images": labelled.correct[labelled.eligible].mean(),
        "Expected": accuracy_as_new(labelled.classifiers, labelled.truth, everything)[0],
        "New images": labelled.new_images[1].mean(),
    }


def adapt_task(task: Task, new: Task | None, taught: int, repeats: int) -> LabelledRun:
    """A default run that was given `taught` labels, of the images that `bbda label` asks for."""
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        inputs = "iterlnl", task.write_answers(work), task.link_images(work / "images")
        run = bbda.adapt(*inputs, work / "run")
        if taught:
            bbda.label(run, work / "asked.csv", count=taught)
            paths = [row.path for row in read_label_file(work / "asked.csv").rows]
            labels = {path: path.partition("/")[0] for path in paths}
            run = bbda.adapt(*inputs, work / "taught", labels=labels)
        classifiers, new_images = on_own_images(run), None
        if new is not None:
            predictions = bbda.load(run).predict(new.link_images(work / "new"))
            truth = read_truth(None, predictions.paths, run.classes).class_indices
            new_images = predictions.confidence, predictions.class_indices == truth
        return LabelledRun(
            classifiers, read_labels_for(classifiers, None).class_indices, repeats, new_images
        )


def split(task: Task, seed: int) -> tuple[Task, Task]:
    rows = np.random.default_rng(seed).permutation(len(task.paths))
    own, new = np.split(rows, [round(0.6 * len(rows))])
    return task.subset("own", np.sort(own)), task.subset("new", np.sort(new))


def show(
    title: str,
    runs_by_task: dict[str, list[LabelledRun]],
    measure: Callable[..., dict[str, float]],
    *options: float,
) -> None:
    """A row for each task, with the mean over its runs."""
    figures = [[measure(labelled, *options) for labelled in runs] for runs in runs_by_task.values()]
    table = np.ma.masked_invalid([[list(run.values()) for run in runs] for runs in figures]).mean(1)
    rows = dict(zip(runs_by_task, table, strict=True))
    rows |= {"Mean": table.mean(axis=0), "Lowest": table.min(axis=0), "Highest": table.max(axis=0)}
    cells = [
        [name, *("-" if value is None else f"{value:.1%}" for value in row.tolist())]
        for name, row in rows.items()
    ]
    print_table([title, *figures[0][0]], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--taught", type=int, default=0, help="labels to give each run")
    parser.add_argument("--counts", type=int, nargs="*", default=[60, 200], help="for intervals")
    parser.add_argument("--promise-counts", type=int, nargs="*", default=[200])
    parser.add_argument("--precisions", type=float, nargs="+", default=[0.9, 0.95])
    parser.add_argument("--splits", type=int, default=5, help="into own and new images")
    parser.add_argument("--repeats", type=int, default=2_000)
    arguments = parser.parse_args()
    tasks = Data(arguments.data, laboratory=None).field
    options = arguments.taught, arguments.repeats
    runs_by_task = {
        task.name: [adapt_task(task, None, *options)] for task in tasks if arguments.counts
    }
    for count in arguments.counts:
        show(f"Accuracy from {count} labels", runs_by_task, accuracy_figures, count)
        show(f"Verdict from {count} labels", runs_by_task, verdict_figures, count)
    if arguments.promise_counts:
        seeds = range(arguments.splits)
        runs_by_task = {
            one.name: [adapt_task(*split(one, s), *options) for s in seeds] for one in tasks
        }
        show("Accuracy on new images", runs_by_task, new_image_figures)
    for precision in arguments.precisions:
        for count in arguments.promise_counts:
            title = f"{precision:.0%} precision from {count} labels"
            show(title, runs_by_task, promise_figures, count, precision)


if __name__ == "__main__":
    main()
