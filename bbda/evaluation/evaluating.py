"""`bbda.evaluate`: gathering the labels and the classifiers' answers for a folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbda.evaluation.acceptance import (
    ACCEPTANCE_FILE,
    LabelOrigin,
    read_acceptance,
    write_acceptance,
)
from bbda.evaluation.automation import Automation
from bbda.evaluation.changes import changes_since
from bbda.evaluation.classifiers import (
    on_images,
    on_own_images,
    own_images,
    with_earlier_run,
    with_source_asked,
)
from bbda.evaluation.comparison import compare, read_labels_for
from bbda.evaluation.results import Evaluation
from bbda.evaluation.thresholds import parse_precision
from bbda.files.storage import user_path
from bbda.files.tables import TableSource
from bbda.images.labels import NoClassFolders
from bbda.runs import MODEL_FILE, Run, open_run
from bbda.settings.querying import QuerySettings

if TYPE_CHECKING:
    from bbda.sources import SourceSpec

logger = logging.getLogger(__name__)


def evaluate(
    run: Run | str | Path | None = None,
    data: str | Path | None = None,
    labels: TableSource | None = None,
    *,
    against: Run | str | Path | None = None,
    precision: str | float | None = None,
    unknown_threshold: float | None = None,
    assume_random: bool = False,
    source_api: "SourceSpec | Sequence[SourceSpec] | None" = None,
    device: str = "auto",
    **options: Any,
) -> Evaluation:
    """Score a run's model and its source against true labels.

    Args:
        run: By default the latest run.
        data: A folder of images, or a file of embeddings, to score in place of the run's own.
        labels: A label file or a saved review. By default, the images' class subfolders.
        against: An earlier run, to compare with in place of the source. It needs no labels.
        precision: Such as 0.95 or "95%". Finds the confidence above which it holds, and keeps that
            in the run folder for `predict`, `serve` and `export`.
        unknown_threshold: Replaces the model's. The source and the earlier run keep theirs.
        assume_random: The images in `labels` were drawn at random.
        source_api: Asked about the labelled images, in place of the answers that the run holds.
        options: The fields of `QuerySettings`, such as `protocol` and `cache_dir`.
    """
    run = open_run(run)
    settings = QuerySettings.from_options(_options_of(run) | options)
    earlier = None if against is None else open_run(against)
    precision = None if precision is None else parse_precision(precision)
    if data is None and not source_api:
        classifiers, sources = on_own_images(run, unknown_threshold), []
    else:
        # Imported here, so that scoring a run's own images loads no torch.
        from bbda.models.model import load_model
        from bbda.sources import open_sources

        sources = open_sources(source_api, settings) if source_api else []
        adapted, images = load_model(run.folder / MODEL_FILE, device).predict_images(
            own_images(run) if data is None else data, unknown_threshold, settings.cache_dir
        )
        classifiers = on_images(run, adapted, images)
    changes = None
    if earlier is not None:
        scored = own_images(run) if data is None else data
        classifiers = with_earlier_run(classifiers, earlier, scored, device, settings.cache_dir)
        changes = changes_since(earlier, classifiers)
    try:
        truth = read_labels_for(classifiers, labels, settings.classes)
    except NoClassFolders:
        if changes is None or precision is not None:
            raise
        return Evaluation(
            coverage="none",
            images=len(classifiers.adapted),
            taught=int(classifiers.taught.sum()),
            unknown_threshold=classifiers.adapted.unknown_threshold,
            changes=changes,
        )
    if sources:
        classifiers = with_source_asked(classifiers, sources, images, truth.labelled)
    evaluation = compare(classifiers, truth, assume_random, precision)
    if evaluation.automation:
        _keep(evaluation.automation, run, _origin(labels, data, assume_random))
    return replace(evaluation, changes=changes)


def _options_of(run: Run) -> dict[str, Any]:
    """A source must see the pictures, and have its labels mapped, as it did in the run."""
    options = {"window": run.record["settings"].get("window")}
    class_map = run.folder / "class_map.csv"
    if len(run.record["sources"]) == 1 and class_map.is_file():
        options["class_map"] = class_map
    return options


def _origin(labels: object, data: object, assume_random: bool) -> LabelOrigin | None:
    """None if the labels or the images were objects in memory, which cannot be read again."""
    if not (isinstance(labels, str | Path | None) and isinstance(data, str | Path | None)):
        return None
    return LabelOrigin(labels=_absolute(labels), data=_absolute(data), assume_random=assume_random)


def _absolute(path: str | Path | None) -> str | None:
    return None if path is None else str(user_path(path).resolve())


def _keep(automation: Automation, run: Run, origin: LabelOrigin | None) -> None:
    file = run.folder / ACCEPTANCE_FILE
    if automation.acceptance:
        write_acceptance(run.folder, automation.acceptance, origin)
        logger.info(f"Wrote {file}: predict, serve and export now mark the accepted predictions.")
    elif kept := read_acceptance(run.folder):
        logger.warning(
            f"The earlier threshold, for {100 * kept.precision:g}% precision, stays in use. "
            f"Delete {file} to withdraw it."
        )
