"""Checks that need no labels. They can show that a run went wrong, never that it is accurate."""

from typing import Any

import numpy as np

from bbda.evaluation.geometry import nearest_neighbours, sample_rows, unit_rows
from bbda.names import some_of
from bbda.predictions import Predictions

_MIN_IMAGES = 20  # below this, shares are too noisy to warn about
_MIN_CLASS_CHANGE = 5
_VANISHED_RATIO = 0.1
_SWELLED_RATIO = 3
_COLLAPSED_SHARE = 0.9
_COLLAPSED_SPREAD_RATIO = 0.25
_LOW_SOURCE_AGREEMENT = 0.25
_LOW_NEIGHBOUR_AGREEMENT = 0.5
_HIGH_UNKNOWN_RATE = 2 / 3
_NEIGHBOURS = 3
_PROBED_IMAGES = 1_000
_SEARCHED_IMAGES = 10_000


def label_free_checks(
    predictions: Predictions, source_predictions: Predictions, features: np.ndarray
) -> dict[str, Any]:
    """Compare a run's labels with the source's and with the features (n, D), one row a path."""
    labels, classes = predictions.class_indices, predictions.label_names
    unknown = len(predictions.classes)
    is_universal = predictions.unknown_threshold is not None

    # Classes are compared where the source answered and the model named a class, since images
    # leave classes for `unknown` by design.
    answered = source_predictions.answered
    compared = answered & (labels != unknown)
    before = np.bincount(source_predictions.best_class[compared], minlength=unknown)
    after = np.bincount(labels[compared], minlength=unknown)
    is_tiny = after <= _VANISHED_RATIO * np.minimum(before, before.mean())
    vanished = is_tiny & (before - after >= _MIN_CLASS_CHANGE)
    swelled = (after >= _SWELLED_RATIO * before) & (after - before >= 2 * _MIN_CLASS_CHANGE)
    neighbour_agreement = _neighbour_agreement(features, [labels, source_predictions.class_indices])

    checks: dict[str, Any] = {
        "source_agreement": _share((labels == source_predictions.class_indices)[answered]),
        "unknown_rate": _share(labels == unknown) if is_universal else None,
        "cluster_agreement": neighbour_agreement[0],
        "source_cluster_agreement": neighbour_agreement[1] if answered.all() else None,
        "vanished_classes": [classes[index] for index in np.flatnonzero(vanished)],
        "swelled_classes": [classes[index] for index in np.flatnonzero(swelled)],
    }
    is_large = len(labels) >= _MIN_IMAGES
    collapse = _collapse(predictions, before, after) if is_large else None
    kept_class = _share((labels == source_predictions.best_class)[compared])
    warnings = _warnings(checks, kept_class) if is_large else []
    return {**checks, "collapsed": bool(collapse), "warnings": [collapse] if collapse else warnings}


def _collapse(predictions: Predictions, before: np.ndarray, after: np.ndarray) -> str | None:
    sizes = np.bincount(predictions.class_indices)
    largest, share = int(sizes.argmax()), sizes.max() / sizes.sum()
    is_unknown = largest == len(predictions.classes)
    # A folder may truly be nearly all one class; then the source says much the same.
    if share >= _COLLAPSED_SHARE and (is_unknown or before[largest] < 2 / 3 * after[largest]):
        name = predictions.label_names[largest]
        symptom = f"{share:.0%} of the images are labelled {name!r}"
    elif _spread(after) < _COLLAPSED_SPREAD_RATIO * _spread(before):
        symptom = (
            f"its labels spread over about {_spread(after):.0f} classes, and the source's over "
            f"{_spread(before):.0f}"
        )
    else:
        return None
    return (
        f"The run has collapsed: {symptom}. Unless the folder is really like that, do not use "
        "this model; `bbda review` will tell."
    )


def _warnings(checks: dict[str, Any], kept_class: float | None) -> list[str]:
    warnings = []
    if kept_class is not None and kept_class < _LOW_SOURCE_AGREEMENT:
        warnings.append(
            f"The model keeps only {kept_class:.0%} of the source's labels. "
            "Check it with `bbda review` before you rely on it."
        )
    if (checks["unknown_rate"] or 0) > _HIGH_UNKNOWN_RATE:
        warnings.append(
            f"{checks['unknown_rate']:.0%} of the images are called unknown. Look at the report's "
            "candidate new classes: if they are known ones, do not use this model."
        )
    if checks["cluster_agreement"] < _LOW_NEIGHBOUR_AGREEMENT:
        warnings.append(
            f"Similar images share a label only {checks['cluster_agreement']:.0%} of the time. "
            "The backbone may not tell these classes apart."
        )
    # In a universal run, the folder is expected to lack some of the source's classes.
    if (names := checks["vanished_classes"]) and checks["unknown_rate"] is None:
        warnings.append(
            f"Classes that all but vanished: {some_of(names)}. "
            "That is right only if the folder lacks them."
        )
    if names := checks["swelled_classes"]:
        warnings.append(
            f"Classes that at least tripled: {some_of(names)}. "
            "That is right only if the source missed most of their images."
        )
    return warnings


def _neighbour_agreement(features: np.ndarray, labelings: list[np.ndarray]) -> list[float | None]:
    """For each labeling, how often an image has the label of one of its nearest neighbours."""
    rows = sample_rows(len(features), _SEARCHED_IMAGES)
    neighbours = nearest_neighbours(unit_rows(features[rows]), _NEIGHBOURS, _PROBED_IMAGES)
    probed = rows[: len(neighbours), None]
    return [_share(labels[probed] == labels[rows[neighbours]]) for labels in labelings]


def _spread(counts: np.ndarray) -> float:
    """The number of equally large classes that would have the same entropy."""
    shares = counts[counts > 0] / max(counts.sum(), 1)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def _share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if flags.size else None
