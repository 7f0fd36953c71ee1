"""Finding a shrunk model's own acceptance threshold, from the large model's labels."""

import logging
from dataclasses import replace
from pathlib import Path

from bbda.errors import InputError
from bbda.evaluation.acceptance import LabelOrigin, read_acceptance_and_origin, write_acceptance
from bbda.evaluation.automation import Automation, find_automation
from bbda.evaluation.classifiers import found_by_content, memorised_by, on_own_images
from bbda.evaluation.comparison import read_labels_for
from bbda.evaluation.draws import Draw, draw_of
from bbda.evaluation.evaluating import evaluate
from bbda.runs import Run

logger = logging.getLogger(__name__)


def checked_digests(run: Run) -> frozenset[str]:
    """The run's own images whose labels its threshold rests on. `shrink` holds them back."""
    acceptance, origin = read_acceptance_and_origin(run.folder)
    if acceptance is None or origin is None or origin.data is not None:
        return frozenset()
    try:
        labelled = read_labels_for(on_own_images(run), origin.labels).labelled
    except InputError:  # `carry_acceptance` says so
        return frozenset()
    return frozenset(digest for digest, has in zip(run.digests, labelled, strict=True) if has)


def carry_acceptance(
    large: Run, small: Run, device: str = "auto", cache_dir: Path | None = None
) -> Automation | None:
    """Seek the precision that `large` promises for `small`, and keep any threshold in its folder.

    None if `large` has no threshold, or if its labels cannot be read again.
    """
    acceptance, origin = read_acceptance_and_origin(large.folder)
    if acceptance is None:
        return None
    precision, threshold = acceptance.precision, acceptance.unknown_threshold
    try:
        if origin is None:
            raise InputError("Its labels were not given as a file.")
        if origin.data is None:
            return _from_own_images(large, small, origin, precision, threshold)
        return evaluate(
            small,
            origin.data,
            origin.labels,
            precision=precision,
            unknown_threshold=threshold,
            assume_random=origin.assume_random,
            device=device,
            cache_dir=cache_dir,
        ).automation
    except InputError as error:
        logger.warning(f"The acceptance threshold of {large.folder} is not carried over. {error}")
        return None


def _from_own_images(
    large: Run, small: Run, origin: LabelOrigin, precision: float, threshold: float | None
) -> Automation:
    """A review stays a random sample under the weights of the run that it was drawn for."""
    drawn_for, shrunk = on_own_images(large, threshold), on_own_images(small, threshold)
    truth = read_labels_for(drawn_for, origin.labels)
    draw, sample = draw_of(drawn_for, truth, origin.assume_random)
    if draw in (Draw.UNSTATED, Draw.REVIEW_OF_DISAGREEMENTS):
        return Automation(precision=precision, is_random=False)
    adapted = found_by_content(shrunk.adapted, small.digests, large.digests, large.paths)
    memorised = ~adapted.answered | memorised_by(small, large.digests)
    classifiers = replace(drawn_for, run=small, adapted=adapted, unseen=None, memorised=memorised)
    automation = find_automation(classifiers, truth.class_indices, sample, precision)
    if automation.acceptance:
        write_acceptance(small.folder, automation.acceptance)
    return automation
