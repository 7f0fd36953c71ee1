"""The papers' whole protocol on any data set laid out as DOMAIN/CLASS/."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np

from benchmarks.suites import BOTH_RECIPES, RESNET, Row
from benchmarks.tasks import Task
from benchmarks.trials import Laboratory

SPLITS = {"office31": (10, 10), "office-home": (10, 5), "domainnet": (150, 50)}
"""UB²DA's shared and source-only class counts, in alphabetical order. The rest are unknown."""

# Office-31 is the exception: it shares the classes that it has in common with Caltech-256.
_CALTECH = (
    "back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector"
)


def split_classes(split: str, classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The source's and the target's classes."""
    shared, source_only = SPLITS[split]
    first = _CALTECH.split() if split == "office31" else []
    ordered = sorted(classes, key=lambda name: (name not in first, name.casefold()))
    return ordered[: shared + source_only], ordered[:shared] + ordered[shared + source_only :]


def rows(
    root: Path, domains: Sequence[str], split: str | None, laboratory: Laboratory
) -> list[Row]:
    """Every ordered pair of domains, closed and, with a `split`, universal.

    Each source is a linear head on frozen ResNet-50 features of its own domain.
    """
    wholes = {}
    for name in domains or sorted(path.name for path in root.iterdir() if path.is_dir()):
        paths = np.load(laboratory.embeddings(root / name, RESNET["backbone"]))["paths"].tolist()
        classes = sorted({path.partition("/")[0] for path in paths})
        wholes[name] = Task(f"{root.name} {name}", root / name, paths, classes, [])

    table = []
    for method in ("iterlnl", "universal") if split else ("iterlnl",):
        tasks = [
            _task(
                wholes[source], wholes[target], split if method == "universal" else None, laboratory
            )
            for source, target in permutations(wholes, 2)
        ]
        table += [Row(task.name, method, [task], recipes=BOTH_RECIPES) for task in tasks]
        table.append(Row(f"{method}, mean", method, tasks, recipes=BOTH_RECIPES))
    return table


def _task(source: Task, target: Task, split: str | None, laboratory: Laboratory) -> Task:
    known, present = split_classes(split, source.classes) if split else (source.classes,) * 2
    source = source.with_classes(split or "closed", known, known)
    target = target.with_classes(split or "closed", known, present)
    kind = "universal" if split else "closed"
    name = f"{source.images.parent.name} {kind}: {source.images.name}→{target.images.name}"
    return replace(laboratory.answered(target, source, RESNET["backbone"]), name=name)
