"""The field tasks and skewed folders, through `bbda.adapt`, beside the baselines.

python -m benchmarks.field DATA [--suite field skewed ...] [--write docs/benchmarks.md]
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import folders
from benchmarks.accuracy import table_parser, write_into
from benchmarks.cases import baselines
from benchmarks.suites import NO_NAMES, Data
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory, Scores, Trial

_BASELINES = ("Source", "Logistic regression", "Neighbour averaging", "Names alone")
_SUBSETS = 10
_SMALL_CNN = {"backbone": "small-cnn", "tune": "full"}


class Tables:
    def __init__(self, data: Data, jobs: int) -> None:
        self.data, self.jobs = data, jobs

    def scores(
        self, tasks: Sequence[Task], method: str = "iterlnl", **options: Any
    ) -> list[Scores]:
        trials = [Trial(task, method, options) for task in tasks]
        self.data.laboratory.run(trials, self.jobs)
        return [self.data.laboratory.scores[trial.key] for trial in trials]

    def field(self) -> str:
        tasks = self.data.field
        whole = self.scores(tasks)
        subsets = self.scores([task.split(seed) for task in tasks for seed in range(_SUBSETS)])
        others = [baselines(task) for task in tasks]
        columns = {name: np.array([each[name] for each in others]) for name in _BASELINES}
        columns |= {
            "bbda": _points(whole, "accuracy"),
            "--no-names": _points(self.scores(tasks, **NO_NAMES), "accuracy"),
            "Held back": _points(subsets, "held_back").reshape(len(tasks), -1).mean(axis=1),
            "Range over subsets": np.ptp(_points(subsets, "accuracy").reshape(len(tasks), -1), 1),
            "Confidence gap": np.abs(_points(whole, "confidence") - _points(whole, "accuracy")),
        }
        values = np.array(list(columns.values())).T
        names = [*(task.name for task in tasks), "**Mean**"]
        rows = zip(names, [*values, values.mean(axis=0)], strict=True)
        return markdown_table(
            ["Task", *columns], ([name, *(f"{value:.1f}" for value in row)] for name, row in rows)
        )

    def skewed(self) -> str:
        data, drawn = self.data, self._drawn()
        every = [task for tasks in drawn.values() for task in tasks]
        work = data.laboratory.work / "frames"
        blind = [data.field[index] for index in (1, 3, 7, 8, 9)] + [data.closed[1]]
        rows = {name.capitalize(): tasks for name, tasks in drawn.items()} | {
            "**All of these**": every,
            "The same, made-up names": [folders.with_made_up_names(task) for task in every],
            "The same, names such as `k3`": [folders.with_numbered_names(task) for task in every],
            "Near-duplicate frames": [
                folders.frames(task, work)
                for task in (data.field[1], data.field[5], data.closed[2])
            ],
            "Classes that no backbone sees": [folders.invisible(task) for task in blind],
        }
        return self._changes(rows)

    def skewed_digits(self) -> str:
        tasks = [
            replace(folders.skewed(task, skew, 0), test_images=None)
            for task in self.data.digits
            for skew in folders.SKEWS
        ]
        return self._changes({"Digits, `small-cnn`": tasks}, **_SMALL_CNN)

    def unknown(self) -> str:
        drawn = [task for tasks in self._drawn().values() for task in tasks]
        tasks = [task for task in self.data.field if len(task.classes) > 2]
        opened = [folders.without_a_third(task, seed) for task in tasks for seed in range(2)]
        lines = []
        for label, options in (("Default", {}), ("`--no-names`", NO_NAMES)):
            scores = self.scores(opened, "universal", **options)
            ours, theirs = _points(scores, "h_score"), _points(_sources(scores), "h_score")
            rates = (
                _points(self.scores(closed, "universal", **options), "unknown_rate").mean()
                for closed in (drawn, self.data.field)
            )
            figures = f"{theirs.mean():.1f}", f"{ours.mean():.1f}", f"{(ours - theirs).min():+.1f}"
            lines.append([label, *figures, *(f"{rate:.1f}%" for rate in rates)])
        header = ["", "SO++", "bbda", "Worst task against SO++"]
        return markdown_table([*header, "Called unknown: skewed", "whole field tasks"], lines)

    def _drawn(self) -> dict[str, list[Task]]:
        sources = self.data.skew_sources
        return {skew: [folders.skewed(task, skew, 0) for task in sources] for skew in folders.SKEWS}

    def _changes(self, rows: dict[str, list[Task]], **options: Any) -> str:
        """Each row's mean source, and the mean changes from it."""
        lines = []
        for label, tasks in rows.items():
            scores = self.scores(tasks, **options)
            source = _points(_sources(scores), "accuracy")
            changes = _points(scores, "accuracy") - source
            harmed = folders.harm(changes, [len(task.paths) for task in tasks])
            line = {"Folders": f"{label} ({len(tasks)})", "Source": f"{source.mean():.1f}"}
            if not options:
                others = [baselines(task) for task in tasks]
                for name in _BASELINES[1:]:
                    line[name] = (
                        f"{np.mean([each[name] - each['Source'] for each in others]):+z.1f}"
                    )
            warned = _points(scores, "warned") > 0
            line |= {
                "bbda": f"{changes.mean():+z.1f}",
                "Harmed": f"{harmed.sum()}",
                "Worst": f"{changes.min():+z.1f}",
                "Warned: of the harmed": f"{warned[harmed].sum()}",
                "of the rest": f"{warned[~harmed].mean():.0%}",
            }
            lines.append(line)
        return markdown_table(list(lines[0]), (list(line.values()) for line in lines))


def _points(scores: Sequence[Scores], name: str) -> np.ndarray:
    return 100 * np.array([each[name] for each in scores])


def _sources(scores: Sequence[Scores]) -> list[Scores]:
    return [each["source"] for each in scores]


SUITES: dict[str, Callable[[Tables], str]] = {
    suite.__name__: suite
    for suite in (Tables.field, Tables.skewed, Tables.unknown, Tables.skewed_digits)
}


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once, with one thread each.")
    options = parser.parse_args()
    tables = Tables(Data(options.data, Laboratory(options.work)), options.jobs)
    for name in options.suite:
        content = SUITES[name](tables)
        print(f"{name}\n\n{content}\n", flush=True)
        if options.write:
            write_into(options.write, name, content)


if __name__ == "__main__":
    main()
