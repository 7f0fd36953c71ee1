"""What differs between a run and an earlier one. This needs no labels."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.strata import disagreeing
from bbda.names import ClassIndex, some_of
from bbda.runs import Run

_MOVES_KEPT = 10
_SETTINGS_WITHOUT_EFFECT = {"force", "cache_dir", "checkpoint_seconds"}


@dataclass(frozen=True, kw_only=True)
class Changes:
    run: str
    """The earlier run's folder."""
    compared: int
    """The images that both runs labelled."""
    changed: int
    moves: list[dict[str, Any]]
    """The commonest changes of label: `before`, `after` and `images`."""
    classes_added: list[str]
    classes_removed: list[str]
    images_added: int
    images_removed: int
    """Of the images that the two runs were adapted to, by content."""
    given_labels: tuple[int, int]
    settings: dict[str, tuple[Any, Any]]
    """Each setting that differs. Like `given_labels`, it has the earlier value first."""

    def describe(self) -> list[str]:
        lines = [
            f"Against {self.run}, {self.changed:,} of {self.compared:,} labels changed "
            f"({self.changed / max(self.compared, 1):.1%}).",
            *(f"  {m['before']} → {m['after']}: {m['images']:,}" for m in self.moves),
        ]
        if self.classes_added:
            lines.append(f"New classes: {some_of(self.classes_added)}.")
        if self.classes_removed:
            lines.append(f"Classes that have gone: {some_of(self.classes_removed)}.")
        if self.images_added or self.images_removed:
            lines.append(f"Images: {self.images_added:,} new, {self.images_removed:,} gone.")
        if any(self.given_labels):
            lines.append("Given labels: {:,} → {:,}.".format(*self.given_labels))
        return lines + [f"Setting {name}: {a} → {b}." for name, (a, b) in self.settings.items()]


def changes_since(earlier: Run, classifiers: Classifiers) -> Changes:
    """`classifiers.earlier` must hold the predictions of `earlier`."""
    run, now, before = classifiers.run, classifiers.adapted, classifiers.baseline
    rows, names = np.flatnonzero(disagreeing(now, before)), now.label_names
    pairs = np.column_stack([before.class_indices[rows], now.class_indices[rows]])
    old_images, images = set(earlier.digests), set(run.digests)
    old, new = _settings(earlier), _settings(run)
    return Changes(
        run=str(earlier.folder),
        compared=int(before.answered.sum()),
        changed=len(rows),
        moves=[
            {"before": names[first], "after": names[second], "images": count}
            for (first, second), count in Counter(map(tuple, pairs)).most_common(_MOVES_KEPT)
        ],
        classes_added=_classes_only_in(run, earlier),
        classes_removed=_classes_only_in(earlier, run),
        images_added=len(images - old_images),
        images_removed=len(old_images - images),
        given_labels=(len(earlier.taught_digests), len(run.taught_digests)),
        settings={key: (old[key], new[key]) for key in new if old.get(key, new[key]) != new[key]},
    )


def _classes_only_in(run: Run, other: Run) -> list[str]:
    index = ClassIndex(other.classes)
    return [name for name in run.classes if not index.candidates(name)]


def _settings(run: Run) -> dict[str, Any]:
    settings = {"method": run.record["method"], **run.record["settings"]}
    return {name: settings[name] for name in settings if name not in _SETTINGS_WITHOUT_EFFECT}
