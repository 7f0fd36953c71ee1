"""The run folder's files, a finished run as read from them, and the latest run. Loads no torch."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_state_path
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from bbda.errors import InputError
from bbda.files.storage import check_format_version, replacing, user_path
from bbda.images import ImageSet
from bbda.predictions import UNKNOWN_THRESHOLD, UNLABELLED, Predictions

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
RUNS_FOLDER = Path("runs")
RECORD_FILE = "run.json"
MODEL_FILE = "model.safetensors"
DETAILS_FILE = "details.safetensors"
OPINIONS_FILE = "opinions.safetensors"
UNSEEN_FILE = "unseen.safetensors"
PREDICTIONS_FILE = "predictions.csv"
SKIPPED_FILE = "skipped.csv"
REPORT_FILE = "report.html"

_REQUIRED_KEYS = {
    *("finished_at", "settings", "classes", "unknown_threshold", "backbone", "target_dir"),
    *("method", "sources", "counts", "checks", "history"),
}
_PREDICTION_ARRAYS = ("best_class", "class_probability", "unknown_score")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished run. Per-image arrays have one row for each of `paths`.

    `record` is run.json, whose keys docs/formats.md lists.
    """

    folder: Path
    record: dict[str, Any]

    @property
    def classes(self) -> list[str]:
        return self.record["classes"]

    @property
    def is_supervised(self) -> bool:
        """Whether `train-source` made it, so that every one of its images taught it."""
        return self.record["method"] == "supervised"

    @property
    def target_dir(self) -> Path:
        """The adapted folder, or the embeddings file that stood in for it."""
        return Path(self.record["target_dir"])

    @cached_property
    def paths(self) -> list[str]:
        return json.loads(self._details["paths"].tobytes())

    @cached_property
    def digests(self) -> list[str]:
        """Each image's content hash."""
        return json.loads(self._details["digests"].tobytes())

    @cached_property
    def images(self) -> ImageSet:
        """The images that the run saw, whatever else their folder holds."""
        return ImageSet.from_digests(
            self.target_dir, dict(zip(self.paths, self.digests, strict=True))
        )

    @property
    def features(self) -> np.ndarray:
        """(n, at most 64) float16: the leading principal components of the unit-length features."""
        return self._details["features"]

    @cached_property
    def given_labels(self) -> np.ndarray:
        """(n,) the class index that `--labels` gave each image, or UNLABELLED.

        These images taught the model, so they are no evidence of its accuracy.
        """
        return self._details.get("given_labels", np.full(len(self.paths), UNLABELLED))

    @property
    def held_back(self) -> np.ndarray | None:
        """(n,) bool: in a shrunk run, the images that the small network did not train on."""
        return self._details.get("held_back")

    @cached_property
    def taught_digests(self) -> frozenset[str]:
        """The content hashes of the images that have one of `given_labels`."""
        taught = np.flatnonzero(self.given_labels != UNLABELLED)
        return frozenset(self.digests[row] for row in taught.tolist())

    @cached_property
    def predictions(self) -> Predictions:
        return self._predictions("adapted", self.record["unknown_threshold"])

    @cached_property
    def unseen_predictions(self) -> Predictions | None:
        """For each image, what a head that was trained without it says: a stand-in for the model
        on new images. None where no such heads were trained."""
        if not (self.folder / UNSEEN_FILE).exists():
            return None
        stored = _arrays(self.folder / UNSEEN_FILE)
        best_class, probability, unknown = (stored[name] for name in _PREDICTION_ARRAYS)
        threshold = self.record["unknown_threshold"]
        return Predictions(self.paths, self.classes, best_class, probability, unknown, threshold)

    @cached_property
    def source_predictions(self) -> Predictions:
        """The black box's answers; in a universal run, decided by the SO++ rule."""
        is_closed = self.record["unknown_threshold"] is None or self.record["method"] == "iterlnl"
        return self._predictions("source", None if is_closed else UNKNOWN_THRESHOLD)

    def summary(self) -> list[str]:
        """What the run did, in a few sentences."""
        counts, checks = self.record["counts"], self.record["checks"]
        lines = [f"Labelled {counts['used']:,} images with {len(self.classes):,} classes."]
        if counts["skipped"]:
            lines.append(f"Skipped {counts['skipped']:,} files: see {self.folder / SKIPPED_FILE}.")
        for teacher in self.record.get("teachers", []):
            share = teacher["weight"]
            say = "always believed" if share is None else f"{share:.0%} of the weight"
            lines.append(f"Teacher: {teacher['name']}, on {teacher['images']:,} images: {say}.")
        if (agreement := checks["source_agreement"]) is not None:
            lines.append(f"Same label as the source: {agreement:.1%} (not accuracy).")
        if checks["unknown_rate"] is not None:
            lines.append(f"Called unknown: {checks['unknown_rate']:.1%}.")
        return lines

    def __repr__(self) -> str:
        lines = [f"Run {self.folder}", *self.summary(), *self.record["checks"]["warnings"]]
        return "\n".join(lines)

    @cached_property
    def _details(self) -> dict[str, np.ndarray]:
        return _arrays(self.folder / DETAILS_FILE)

    def _predictions(self, owner: str, unknown_threshold: float | None) -> Predictions:
        best_class, probability, unknown = (
            self._details[f"{owner}.{name}"] for name in _PREDICTION_ARRAYS
        )
        return Predictions(
            self.paths,
            self.classes,
            best_class,
            probability,
            unknown,
            unknown_threshold,
            probabilities=self._details.get(f"{owner}.probabilities"),
        )


def _arrays(file: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is missing or damaged. Copy the run folder whole.") from error


def open_run(run: "Run | str | Path | None" = None) -> Run:
    """Open a finished run; with no argument, the latest one made from the current folder."""
    if isinstance(run, Run):
        return run
    folder = _latest_run() if run is None else user_path(run)
    record = read_record(folder)
    if record is None:
        raise InputError(f"{folder} is not a run folder: it has no {RECORD_FILE}.")
    if not record["finished"]:
        raise InputError(f"The run in {folder} has not finished. Repeat its command to resume it.")
    return Run(folder, record)


def read_record(folder: Path) -> dict[str, Any] | None:
    """The contents of a folder's run.json, finished or not; None if there is none."""
    file = folder / RECORD_FILE
    if not file.is_file():
        return None
    try:
        record = json.loads(file.read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, file)
        if record["finished"] and not _REQUIRED_KEYS.issubset(record):
            raise KeyError
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{file} is damaged, or bbda did not write it.") from error
    return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    with replacing(folder / RECORD_FILE) as scratch:
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2))


def write_details(
    folder: Path,
    predictions: Predictions,
    source_predictions: Predictions,
    digests: list[str],
    features: np.ndarray,
    given_labels: np.ndarray | None = None,
    held_back: np.ndarray | None = None,
) -> None:
    """Store what `Run` reads back for each image."""
    arrays = {"features": features.astype(np.float16)}
    if given_labels is not None:
        arrays["given_labels"] = given_labels
    if held_back is not None:
        arrays["held_back"] = held_back
    if predictions.probabilities is not None:
        arrays["adapted.probabilities"] = predictions.probabilities.astype(np.float16)
    for name, texts in (("paths", predictions.paths), ("digests", digests)):
        arrays[name] = np.frombuffer(json.dumps(list(texts)).encode(), np.uint8)
    for owner, scores in (("adapted", predictions), ("source", source_predictions)):
        arrays |= {f"{owner}.{name}": getattr(scores, name) for name in _PREDICTION_ARRAYS}
    with replacing(folder / DETAILS_FILE) as scratch:
        scratch.write_bytes(save({name: np.ascontiguousarray(a) for name, a in arrays.items()}))


def write_unseen_scores(file: Path, scores: list[np.ndarray]) -> None:
    """Store the best classes, probabilities and unknown scores of `unseen_predictions`."""
    with replacing(file) as scratch:
        scratch.write_bytes(save(dict(zip(_PREDICTION_ARRAYS, scores, strict=True))))


def remember_as_latest(folder: Path) -> None:
    """Note that `folder` is the latest run made from the current folder, wherever it lies."""
    with suppress(OSError), replacing(_latest_pointer()) as scratch:
        scratch.write_bytes(os.fsencode(folder.resolve()))


def _latest_pointer() -> Path:
    here = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:32]
    return user_state_path("bbda") / "latest" / here


def _latest_run() -> Path:
    folders = [file.parent for file in RUNS_FOLDER.glob(f"*/{RECORD_FILE}")]
    with suppress(OSError):
        folders.append(Path(os.fsdecode(_latest_pointer().read_bytes())))
    finished = {}
    for folder in folders:
        try:
            record = read_record(folder)
            if record and record["finished"] and not Run(folder, record).is_supervised:
                finished[folder] = record["finished_at"]
        except InputError as error:  # other tools write runs/*/run.json too
            logger.warning(f"Passed over a run: {error}")
    if not finished:
        raise InputError("No run was made from this folder. Name a run folder, or run bbda adapt.")
    return max(finished, key=finished.__getitem__)
