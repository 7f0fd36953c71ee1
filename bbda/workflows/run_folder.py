"""Claiming a run folder, and filling it so that no crash or mistake costs a finished run."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from bbda import runs
from bbda.errors import BbdaError, InputError
from bbda.evaluation.acceptance import ACCEPTANCE_FILE
from bbda.evaluation.groups import GROUPS_FILE
from bbda.files.tables import path_cell, text_cell, write_table
from bbda.images import ImageSet
from bbda.models.model import Model
from bbda.models.projection import principal_features
from bbda.pages.report import write_report
from bbda.predictions import Predictions
from bbda.workflows.record import result_record

_WORK_FOLDER = ".unfinished"
_RESULT_FILES = (
    runs.MODEL_FILE,
    runs.DETAILS_FILE,
    runs.PREDICTIONS_FILE,
    runs.SKIPPED_FILE,
    runs.REPORT_FILE,
)
_DERIVED_FILES = ("model.onnx", runs.OPINIONS_FILE, runs.UNSEEN_FILE, GROUPS_FILE, ACCEPTANCE_FILE)
"""These describe one model, so they go when it is replaced."""
_STORED_FEATURE_SIZE = 64


class RunFolder:
    """A folder that this process alone is writing. Results gather in `work` until `finish`."""

    def __init__(self, folder: Path) -> None:
        # The inner folder has the run's name, which the report shows.
        self.folder, self.work = folder, folder / _WORK_FOLDER / folder.resolve().name
        self.checkpoint_file = self.work / "checkpoint.safetensors"
        self._added_files = [GROUPS_FILE]

    def added_file(self, name: str) -> Path:
        """Where to write a file that not every run has."""
        self._added_files.append(name)
        return self.work / name

    def write_predictions(
        self,
        model: Model,
        images: ImageSet,
        features: Tensor,
        source: Predictions,
        record: dict[str, Any],
        given_labels: np.ndarray | None = None,
        held_back: np.ndarray | None = None,
    ) -> None:
        """Label `images` from their `features`, store the results, and complete `record`.

        `given_labels` and `held_back` are those of `Run`.
        """
        predictions = model.predict_features(features, images.paths, images.rows)
        if not np.isfinite(predictions.confidence).all():  # no loss follows the very last step
            raise BbdaError("Training diverged. Repeat the command with a lower --learning-rate.")
        stored_features = principal_features(features, _STORED_FEATURE_SIZE).numpy()[images.rows]
        model.note_seen_images(features)
        model.save(self.work / runs.MODEL_FILE)
        predictions.write_csv(self.work / runs.PREDICTIONS_FILE, source)
        skipped = ((path_cell(path), text_cell(reason)) for path, reason in images.skipped)
        write_table(self.work / runs.SKIPPED_FILE, ("path", "reason"), skipped)
        digests = [images.digests[row] for row in images.rows.tolist()]
        runs.write_details(
            self.work, predictions, source, digests, stored_features, given_labels, held_back
        )
        teachers = record.get("teachers", ())
        record |= result_record(model, images, predictions, source, stored_features, teachers)

    def finish(self, record: dict[str, Any]) -> runs.Run:
        """Add the report, and move the results into place."""
        write_report(runs.Run(self.work, record), final_folder=self.folder)
        runs.write_record(self.work, record)
        # run.json says whether the files belong together, so it changes first and last. Once it
        # has changed, only renames are left, which a full disk does not stop.
        runs.write_record(self.folder, {"finished": False})
        if (self.folder / runs.MODEL_FILE).exists():
            for name in _DERIVED_FILES:
                (self.folder / name).unlink(missing_ok=True)
        for name in (*_RESULT_FILES, *self._added_files, runs.RECORD_FILE):
            if (self.work / name).exists():
                (self.work / name).replace(self.folder / name)
        self.checkpoint_file.unlink(missing_ok=True)
        return runs.open_run(self.folder)


@contextmanager
def claiming(out: Path | None, name: str, images_dir: Path, force: bool) -> Iterator[RunFolder]:
    """Hold `out` or, without one, the first of runs/NAME, runs/NAME-2, ... that is not in use."""
    with ExitStack() as stack:
        if out is not None:
            claimed = stack.enter_context(_holding(out, images_dir, force))
        else:
            for number in count(1):
                folder = runs.RUNS_FOLDER / (name if number == 1 else f"{name}-{number}")
                with suppress(InputError):
                    claimed = stack.enter_context(_holding(folder, images_dir, force=False))
                    break
        yield claimed


@contextmanager
def _holding(folder: Path, images_dir: Path, force: bool) -> Iterator[RunFolder]:
    _check_free(folder, images_dir, force)
    is_new = not folder.exists()
    claimed = RunFolder(folder)
    claimed.work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(claimed.work / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another bbda is writing {folder}. Wait for it, or name another --out."
        ) from error
    try:
        _check_free(folder, images_dir, force)  # a run may have finished just before the lock
        if runs.read_record(folder) is None:  # also keeps scans out of a run inside the target
            runs.write_record(folder, {"finished": False})
        yield claimed
    finally:
        lock.release()
        if not claimed.checkpoint_file.exists():  # nothing to resume, so nothing is left behind
            shutil.rmtree(claimed.work.parent, ignore_errors=True)
            if not any((folder / name).exists() for name in _RESULT_FILES):
                (folder / runs.RECORD_FILE).unlink(missing_ok=True)
                if is_new:
                    with suppress(OSError):
                        folder.rmdir()


def _check_free(folder: Path, images_dir: Path, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. --out names a folder.")
    if (record := runs.read_record(folder)) is not None:
        if record["finished"] and not force:
            raise InputError(f"{folder} holds a finished run. Name another --out, or pass --force.")
        return
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if names and folder.resolve().is_relative_to(images_dir.resolve()):
        raise InputError(f"{folder} is part of the image folder. Name a new folder as --out.")
    if (taken := names.intersection([*_RESULT_FILES, GROUPS_FILE])) and not force:
        raise InputError(
            f"{folder / min(taken)} would be replaced. Name another --out, or pass --force."
        )
