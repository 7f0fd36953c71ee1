"""The result of `bbda.evaluate`, as JSON, as a table and in sentences."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from bbda.evaluation.automation import Automation
from bbda.evaluation.changes import Changes
from bbda.evaluation.metrics import Metrics
from bbda.evaluation.verdict import Gain

LabelCoverage = Literal["full", "partial", "review", "none"]

# Each metric's title, and how to write it.
_ROWS = {
    "images": ("Labelled images", "{:,}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "accuracy_interval": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
    "mean_class_accuracy": ("Mean class accuracy", "{:.1%}"),
    "known_accuracy": ("Known accuracy", "{:.1%}"),
    "unknown_recall": ("Unknown recall", "{:.1%}"),
    "h_score": ("H-score", "{:.1%}"),
    "aa": ("AA", "{:.1%}"),
    "calibration_error": ("Calibration error", "{:.3f}"),
    "error_auroc": ("Error ranking (AUROC)", "{:.3f}"),
}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    coverage: LabelCoverage
    """Which of the images have labels."""
    images: int
    taught: int
    """The images that taught a model. No figure here is about them."""
    unknown_threshold: float | None
    labelled: int = 0
    left_out: int = 0
    """The labels that were not used, because their images are among `taught`."""
    adapted: Metrics | None = None
    new_images_accuracy: float | None = None
    """What to expect of the model on images like these that it was not adapted to."""
    new_images_accuracy_interval: tuple[float, float] | None = None
    source: Metrics | None = None
    """Over the images that the source answered."""
    adapted_on_answered: Metrics | None = None
    """Over those same images, if they are fewer."""
    earlier: Metrics | None = None
    changes: Changes | None = None
    """Both are about the run that `against` named."""
    gain: Gain | None = None
    """Over the earlier run if one was named, or else over the source."""
    automation: Automation | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def accuracy(self) -> float | None:
        return self.adapted.accuracy if self.adapted else None

    @property
    def accuracy_interval(self) -> tuple[float, float] | None:
        return self.adapted.accuracy_interval if self.adapted else None

    @property
    def mean_class_accuracy(self) -> float | None:
        return self.adapted.mean_class_accuracy if self.adapted else None

    @property
    def h_score(self) -> float | None:
        return self.adapted.h_score if self.adapted else None

    @property
    def verdict(self) -> str | None:
        """`better`, `worse` or `undecided`; None if there is nothing to compare with."""
        return self.gain.verdict if self.gain else None

    def to_dict(self) -> dict[str, Any]:
        gain, subset, changes = self.gain, self.adapted_on_answered, self.changes
        on_new = self.new_images_accuracy_interval
        return {
            **_metric_fields(self.adapted),
            "new_images_accuracy": self.new_images_accuracy,
            "new_images_accuracy_interval": on_new and list(on_new),
            "images": self.images,
            "labelled": self.labelled,
            "taught": self.taught,
            "left_out": self.left_out,
            "coverage": self.coverage,
            "unknown_threshold": self.unknown_threshold,
            "source": _metric_fields(self.source),
            "adapted_on_answered": _metric_fields(subset) if subset else None,
            "against": _metric_fields(self.earlier) | asdict(changes) if changes else None,
            "verdict": self.verdict,
            "gain": gain.estimate if gain else None,
            "gain_interval": [gain.low, gain.high] if gain else None,
            "tally": asdict(gain.tally) if gain else None,
            "acceptance": self.automation.to_dict() if self.automation else None,
            "notes": self.notes,
        }

    def score_columns(self) -> dict[str, Metrics]:
        """The metrics that exist, by title."""
        columns = {
            "Source": self.source,
            "Adapted, same images": self.adapted_on_answered,
            "Earlier run": self.earlier,
            "This run" if self.changes else "Adapted": self.adapted,
        }
        return {title: metrics for title, metrics in columns.items() if metrics}

    def score_rows(self) -> list[list[str]]:
        """A title and a figure for each of `score_columns`, for every metric that is defined."""
        rows = []
        for name, (title, style) in _ROWS.items():
            values = [getattr(metrics, name) for metrics in self.score_columns().values()]
            if any(value is not None for value in values):
                rows.append([title, *("-" if v is None else style.format(v) for v in values)])
        return rows

    def class_rows(self) -> list[list[str]]:
        """Like `score_rows`, with each class's accuracy."""
        columns = [metrics.per_class_accuracy for metrics in self.score_columns().values()]
        return [
            [name, *(f"{column[name]:.1%}" if name in column else "-" for column in columns)]
            for name in (self.adapted.per_class_accuracy if self.adapted else ())
        ]

    def describe_new_images(self) -> str | None:
        if self.new_images_accuracy_interval is None:
            return None
        low, high = self.new_images_accuracy_interval
        return (
            f"On new images like these, expect an accuracy of {self.new_images_accuracy:.1%} "
            f"(95% interval {low:.1%} to {high:.1%})."
        )

    def describe_gain(self) -> str:
        """The gain and its interval in a sentence."""
        if self.coverage == "none":
            return "Only labels can tell which run is better: use `bbda review`."
        if self.gain is None:
            return "There are no answers of the source to compare with."
        gain = self.gain
        opening = f"Accuracy against the {'earlier run' if self.changes else 'source'}"
        interval = f"{100 * gain.low:+.1f} to {100 * gain.high:+.1f}"
        scope = f"over {gain.tally.images:,} images"
        if gain.estimate is None:
            return f"{opening}: anywhere from {interval} points {scope}."
        return f"{opening}: {100 * gain.estimate:+.1f} points {scope} (95% interval {interval})."


def _metric_fields(metrics: Metrics | None) -> dict[str, Any]:
    if metrics is None:
        return dict.fromkeys(metric.name for metric in fields(Metrics))
    interval = metrics.accuracy_interval
    return asdict(metrics) | {"accuracy_interval": interval and list(interval)}
