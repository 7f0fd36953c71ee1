"""Scores of a classifier against true labels. All are fractions from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from bbda.names import UNKNOWN, written_labels
from bbda.predictions import Predictions

_CALIBRATION_BINS = 15


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A score is None where the images cannot define it, such as an H-score without unknowns."""

    images: int
    accuracy: float
    mean_class_accuracy: float
    known_accuracy: float | None
    unknown_recall: float | None
    h_score: float | None
    aa: float | None
    """UB²DA's average accuracy: the mean recall over the shared classes and one unknown class."""
    calibration_error: float
    error_auroc: float | None
    per_class_accuracy: dict[str, float]


def score(predictions: Predictions, truth: np.ndarray, rows: np.ndarray) -> Scores | None:
    """Score the images where `rows` (n,) is true; None if there are none."""
    if not rows.any():
        return None
    truth, confidence = truth[rows], predictions.confidence[rows]
    correct = predictions.class_indices[rows] == truth
    is_unknown = truth == len(predictions.classes)
    has_unknowns = bool(is_unknown.any())

    names = [*written_labels(predictions.classes, has_unknowns), UNKNOWN]
    sizes, hits = np.bincount(truth), np.bincount(truth, weights=correct)
    recalls = {names[index]: float(hits[index] / sizes[index]) for index in np.flatnonzero(sizes)}
    mean_recall = float(np.mean(list(recalls.values())))

    unknown = float(correct[is_unknown].mean()) if has_unknowns else None
    known = float(correct[~is_unknown].mean()) if has_unknowns and not is_unknown.all() else None
    return Scores(
        images=len(truth),
        accuracy=float(correct.mean()),
        mean_class_accuracy=mean_recall,
        known_accuracy=known,
        unknown_recall=unknown,
        h_score=None if known is None or unknown is None else _harmonic_mean(known, unknown),
        aa=mean_recall if has_unknowns else None,
        calibration_error=calibration_error(confidence, correct),
        error_auroc=error_auroc(confidence, correct),
        per_class_accuracy=recalls,
    )


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width (ECE)."""
    bins = np.clip((confidence * _CALIBRATION_BINS).astype(int), 0, _CALIBRATION_BINS - 1)
    gaps = np.bincount(bins, weights=confidence.astype(float) - correct)
    return float(np.abs(gaps).sum() / len(confidence))


def error_auroc(confidence: np.ndarray, correct: np.ndarray) -> float | None:
    """How often a right answer has more confidence than a wrong one; ties count half."""
    right, wrong = confidence[correct], np.sort(confidence[~correct])
    if not (len(right) and len(wrong)):
        return None
    beaten = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(beaten.mean() / (2 * len(wrong)))


def _harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0
