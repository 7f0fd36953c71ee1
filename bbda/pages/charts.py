"""The numbers behind the report's charts, which its template draws.

Every chart is bounded, so the page's size does not depend on the folder's.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from bbda.evaluation.geometry import layout, sample_rows
from bbda.pages.caching import cached_call
from bbda.predictions import UNANSWERED, Predictions
from bbda.runs import Run

Chart = dict[str, Any]

MAX_CLASSES = 40
_HISTOGRAM_BINS = 40
_MAP_POINTS = 1_000
_MAP_CLASSES = 100
_MAP_NUMBERS = 40
_MISTAKES_LISTED = 10
_CURVE_POINTS = 400
_GOLDEN_ANGLE = 137.5


def class_counts(adapted: Predictions, source: Predictions) -> Chart:
    """Images in each class: before and after where the source answered, and in all."""
    size, answered = len(adapted.classes) + 1, source.answered
    before = np.bincount(source.class_indices[answered], minlength=size)
    after = np.bincount(adapted.class_indices[answered], minlength=size)
    in_all = np.bincount(adapted.class_indices, minlength=size)
    used = np.flatnonzero(before + in_all)
    shown = used[np.lexsort((-in_all[used], -np.abs(after - before)[used]))][:MAX_CLASSES]
    shown = shown[np.argsort(-in_all[shown], kind="stable")]
    names = adapted.label_names
    return {
        "rows": [(names[at], int(before[at]), int(after[at]), int(in_all[at])) for at in shown],
        "scale": int(max(before.max(), (after if answered.any() else in_all).max())),
        "hidden": len(used) - len(shown),
    }


def confusion(adapted: Predictions, source: Predictions, truth: np.ndarray) -> Chart:
    """Both models' confusion matrices and per-class accuracy, on the same labelled images."""
    has_source = (source.answered & (truth >= 0)).any()
    models = {"Source": source, "Adapted": adapted} if has_source else {"Model": adapted}
    is_wrong = (truth >= 0) & (adapted.class_indices != truth)
    mistakes = Counter(zip(truth[is_wrong], adapted.class_indices[is_wrong], strict=True))
    rows = (truth >= 0) & next(iter(models.values())).answered
    truth, size = truth[rows], len(adapted.classes) + 1
    decisions = {title: model.class_indices[rows] for title, model in models.items()}
    totals = np.bincount(truth, minlength=size)
    hits = [np.bincount(truth[labels == truth], minlength=size) for labels in decisions.values()]
    given = sum(np.bincount(labels, minlength=size) for labels in decisions.values())
    errors = len(hits) * totals + given - 2 * sum(hits)
    used = np.flatnonzero(totals + given)
    shown = np.sort(used[np.argsort(-errors[used], kind="stable")][:MAX_CLASSES])
    position = np.full(size, len(shown))
    position[shown] = np.arange(len(shown))

    def cells(labels: np.ndarray) -> list[list[int]]:
        counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=int)
        np.add.at(counts, (position[truth], position[labels]), 1)
        return counts[:-1, :-1].tolist()

    names, present = adapted.label_names, np.flatnonzero(totals)
    before, after = hits[0][present] / totals[present], hits[-1][present] / totals[present]
    moved = np.argsort(-np.abs(after - before), kind="stable")[:MAX_CLASSES]
    changes = [(names[present[at]], before[at], after[at]) for at in moved if len(hits) > 1]
    return {
        "names": [names[index] for index in shown],
        "totals": totals[shown].tolist(),
        "mistakes": [
            (names[true], names[label], count)
            for (true, label), count in mistakes.most_common(_MISTAKES_LISTED)
        ],
        "matrices": {title: cells(labels) for title, labels in decisions.items()},
        "changes": sorted(changes, key=lambda change: change[1] - change[2]),
        "hidden": len(used) - len(shown),
    }


def unknown_histogram(predictions: Predictions) -> Chart:
    counts, _ = np.histogram(predictions.unknown_score.clip(0, 1), _HISTOGRAM_BINS, (0, 1))
    heights = np.log1p(counts).tolist()  # or the two ends would hide the images between them
    return {
        "counts": counts.tolist(),
        "heights": heights,
        "threshold": predictions.unknown_threshold,
    }


def curve(values: Sequence[float | None]) -> Chart | None:
    """Points (x, y) from 0 to 1, and the values at the ends of the y axis."""
    series = np.array(values, dtype=float)
    steps = np.flatnonzero(np.isfinite(series))
    if not len(steps):
        return None
    steps = steps[:: -(-len(steps) // _CURVE_POINTS)]
    low, high = min(0.0, series[steps].min()), max(0.0, series[steps].max())
    x, y = steps / max(steps[-1], 1), (series[steps] - low) / ((high - low) or 1)
    return {"points": np.column_stack([x, y]).tolist(), "low": low, "high": high}


def feature_map(run: Run, adapted: Predictions, source: Predictions) -> Chart:
    """A sample of the images in two dimensions, coloured by each model's labels."""
    rows = sample_rows(len(run.features), _MAP_POINTS)
    plane = np.array(cached_call(run, layout, run.features[rows]))
    names, unknown = adapted.label_names, len(adapted.classes)
    models = {"Source": source, "Adapted": adapted} if source.answered.any() else {"Model": adapted}
    decisions = {title: model.class_indices[rows] for title, model in models.items()}
    sizes = Counter(np.concatenate(list(decisions.values())).tolist())
    classes = [label for label, _ in sizes.most_common() if 0 <= label < unknown]
    coloured = classes[:_MAP_CLASSES]

    # The legend's entries: a name, a colour, a number to find it by, and the labels it stands for.
    legend: list[tuple[str, str, int | None, list[int]]] = [
        (names[label], _colour(number), number, [label])
        for number, label in enumerate(coloured, start=1)
    ]
    for name, colour, labels in (
        ("smaller classes", "#c9b48f", classes[_MAP_CLASSES:]),
        ("unknown", "#111", [unknown]),
        ("the source was not asked", "#d9dde4", [UNANSWERED]),
    ):
        if sizes.keys() & labels:
            legend.append((name, colour, None, labels))

    def dots(labels: np.ndarray) -> list[tuple[str, str, list[list[float]]]]:
        layers = [(name, colour, plane[np.isin(labels, of)]) for name, colour, _, of in legend]
        return [(name, colour, at.tolist()) for name, colour, at in reversed(layers) if len(at)]

    numbers: list[tuple[int, float, float]] = []
    for number, label in enumerate(coloured[:_MAP_NUMBERS], start=1):
        if len(members := plane[adapted.class_indices[rows] == label]):
            x, y = members[np.abs(members - np.median(members, axis=0)).sum(axis=1).argmin()]
            if all(max(abs(x - other[1]), abs(y - other[2])) > 0.06 for other in numbers):
                numbers.append((number, x, y))
    return {
        "panels": {title: dots(labels) for title, labels in decisions.items()},
        "numbers": numbers,
        "legend": [entry[:3] for entry in legend],
        "size": len(rows),
    }


def _colour(number: int) -> str:
    return f"hsl({(77.5 + _GOLDEN_ANGLE * number) % 360:.0f} 68% {(60, 48, 38)[number % 3]}%)"
