"""`bbda.adapt`: from unlabelled images and a black box to a run folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbda import runs
from bbda.errors import InputError
from bbda.files.class_files import read_class_list, read_class_shares
from bbda.files.tables import MISSING
from bbda.images import ImageSet
from bbda.images.in_memory import Images
from bbda.images.labels import read_labels
from bbda.labelling.beliefs import Beliefs, believe
from bbda.labelling.choosing import covering_sample
from bbda.labelling.constants import CONSTANTS
from bbda.labelling.graph import Graph
from bbda.labelling.opinions import Opinions, gather_opinions, joint_space
from bbda.methods.recipes import RECIPES, Recipe
from bbda.methods.supervision import Supervision
from bbda.predictions import UNLABELLED
from bbda.settings.adaptation import SETTINGS_BY_METHOD, AdaptSettings
from bbda.sources import Answers, Source, SourceSpec, fusion, open_sources
from bbda.workflows.asking import asking, from_leader, rows_of
from bbda.workflows.given import class_indices, class_shares, labels_by_content
from bbda.workflows.job import Job, starting
from bbda.workflows.learning import keep_for_labelling, learn
from bbda.workflows.teaching import Teachers

logger = logging.getLogger(__name__)

_LEAST_IMAGES = 2
_FEW_IMAGES = 8


def adapt(
    method: str,
    source_api: SourceSpec | Sequence[SourceSpec] | None,
    target_dir: Images,
    out: str | Path | None = None,
    **options: Any,
) -> runs.Run:
    """Train a model for the images in `target_dir` from a black box's answers about them.

    Args:
        method: "iterlnl" if the images hold only the source's classes, else "universal".
        source_api: A URL, a callable, `python:module:function`, a TOML description or a file of
            saved answers; or a list of these. With None, `classes=` or `labels=` teach alone.
        target_dir: A folder or a list of folders, a .npz or .npy file of embeddings, or images in
            memory.
        out: The run folder. Default: a new one under `runs/`.
        options: The command line's options with underscores, which are the fields of
            `IterLNLSettings` or `UniversalSettings`: `backbone=`, `query_budget="10%"`, ...
    """
    if method not in SETTINGS_BY_METHOD:
        raise InputError(f"The method must be {' or '.join(SETTINGS_BY_METHOD)}, not {method!r}.")
    return adapt_with(SETTINGS_BY_METHOD[method].from_options(options), source_api, target_dir, out)


def adapt_with(
    settings: AdaptSettings,
    source_api: SourceSpec | Sequence[SourceSpec] | None,
    target_dir: Images,
    out: str | Path | None = None,
    *,
    becomes_latest: bool = True,
) -> runs.Run:
    """`adapt`, given its options as settings."""
    recipe, sources = RECIPES[settings.recipe], []
    if source_api or not recipe.uses_label_model:
        sources = open_sources(source_api or [], settings, will_map=True)
    elif not settings.classes and settings.labels is None:
        raise InputError("Name a teacher: a black box with --source-api, --classes or --labels.")

    with starting(settings.method, settings, target_dir, out) as job:
        labels = labels_by_content(settings, job.images)
        _check_free_of_charge(job, sources, settings, labels)
        answers = _ask_and_prepare(job, sources if job.world.is_leader else [], settings)
        if like_blanks := [name for each in answers for name in each.classes if name in MISSING]:
            labels = labels_by_content(settings, job.images, like_blanks)  # `NA` is a class here
        is_labelled = np.array([digest in labels for digest in job.images.digests])
        rows = _training_rows(answers, is_labelled, settings, recipe)
        teachers = Teachers(job, settings, answers, rows, labels, recipe.uses_label_model)
        consult = _by_label_model if recipe.uses_label_model else _as_answered
        beliefs, supervision = consult(job, settings, rows, teachers)
        if validation_file := getattr(settings, "validation_labels", None):  # IterLNL's "with Val"
            truth = class_indices(validation_file, job.images, beliefs.classes, settings.classes)
            supervision = replace(supervision, validation=torch.from_numpy(truth[rows]))

        answers = teachers.answers
        source = fusion.source_predictions(
            answers, job.images, beliefs.classes, settings.finds_unknown
        )
        if len(np.unique(source.best_class[source.answered])) == 1:
            logger.warning(
                "The source gives every image the same top class, so the model has little to learn "
                "from. Check the source with `bbda query`."
            )
        described, names = [each.description for each in answers], teachers.names_status
        del answers, teachers  # at a million images these are most of the memory
        run = learn(job, settings, rows, beliefs, supervision, source, described, names)
    if becomes_latest:
        runs.remember_as_latest(run.folder)
    return run


def _by_label_model(
    job: Job, settings: AdaptSettings, rows: np.ndarray, teachers: Teachers
) -> tuple[Beliefs, Supervision]:
    classes, labels, shares = teachers.classes, teachers.labels, teachers.shares()
    voters = teachers.with_opinions() if len(classes) > 1 else []
    by_siglip = [] if teachers.reading is None else [teachers.reading.features]

    def consult(features: Tensor, start: Tensor | None = None) -> Opinions:
        space = joint_space([features, *by_siglip], len(classes)).to(job.world.device)
        return gather_opinions(
            voters,
            classes,
            space,
            finds_unknown=settings.finds_unknown,
            shares=shares,
            start=start,
            without=settings.without,
        )

    def relabel(features: Tensor, probabilities: Tensor) -> Tensor:
        """A trained student's features are better than those that the first round had."""
        start = probabilities.cpu()[:, [beliefs.classes.index(name) for name in classes]]
        return believe(consult(features.cpu(), start), labels).probabilities

    opinions = consult(job.features[rows])
    beliefs = believe(opinions, labels)
    if opinions.may_be_biased and not labels:
        logger.warning(
            "The answers favour a few classes, and nothing here can tell whether the source is "
            "biased or the folder is like that, so their proportions are kept. If you know the "
            "true ones, pass --class-shares even or a file. Otherwise `bbda label` settles it."
        )
    keep_for_labelling(job, rows, opinions, beliefs.labels)
    job.lap("labelling")
    return beliefs, Supervision(beliefs.probabilities, relabel=relabel)


def _as_answered(
    job: Job, settings: AdaptSettings, rows: np.ndarray, teachers: Teachers
) -> tuple[Beliefs, Supervision]:
    """The papers' way: the answers as they are, and zeros for an image without one."""
    answers = torch.from_numpy(fusion.mean_answer(teachers.answers, teachers.classes, rows))
    classes, labels = teachers.classes, teachers.labels
    if not labels and not all(each.label_only for each in teachers.answers):
        unlabelled = torch.full((len(rows),), UNLABELLED)
        beliefs = Beliefs(classes=classes, probabilities=answers, labels=unlabelled)
        return beliefs, Supervision(answers)

    space = joint_space([job.features[rows]], len(classes))
    beliefs = believe(Opinions(classes=classes, space=space, probabilities=answers), labels)
    agreement = None
    if not labels:
        is_answered = answers.sum(dim=1) > 0
        graph = Graph.of(space[is_answered], CONSTANTS.edge_falloff)
        agreement = graph.agreement_beyond_chance(answers[is_answered].argmax(dim=1))
    return beliefs, Supervision(beliefs.probabilities, neighbour_agreement=agreement)


def _check_free_of_charge(
    job: Job, sources: list[Source], settings: AdaptSettings, labels: dict[str, str]
) -> None:
    """Refuse files that cannot be read, or do not fit the images, before any call is paid for."""
    if validation_file := getattr(settings, "validation_labels", None):
        read_labels(validation_file, job.images)
    if settings.classes:
        class_shares(settings, read_class_list(settings.classes), labels.values())
    elif isinstance(settings.class_shares, Path):  # the classes come with the answers
        read_class_shares(settings.class_shares)
    saved = [source for source in sources if source.protocol == "saved"]
    if len(saved) < len(sources):
        for source in saved:
            source.known(job.images)


def _ask_and_prepare(job: Job, sources: list[Source], settings: AdaptSettings) -> list[Answers]:
    """Every source's answers about `job.images`, once those are the readable ones."""
    _require_images(job.images, settings)
    if settings.query_budget is None and len(job.images) > _FEW_IMAGES:
        with asking(sources, job.images) as wait_for_answers:
            readable = job.prepare()
            answers = [rows_of(source, readable) for source in wait_for_answers()]
        _require_images(job.images, settings)
    else:  # the features decide what is asked, or whether enough images are readable to ask at all
        job.prepare()
        _require_images(job.images, settings)
        chosen = None
        if settings.query_budget is not None:
            chosen = covering_sample(job.features, settings.images_to_send(len(job.images))).numpy()
        with asking(sources, job.images, chosen) as wait_for_answers:
            answers = wait_for_answers()
    job.lap("asking and embedding")
    return from_leader(answers, job.world)


def _require_images(images: ImageSet, settings: AdaptSettings) -> None:
    if len(images) < _LEAST_IMAGES:
        raise InputError(
            f"{images.root} holds one usable image. Adaptation needs at least {_LEAST_IMAGES} "
            "different ones, and gains from about ten of each class."
        )
    if settings.images_to_send(len(images)) < _LEAST_IMAGES:
        raise InputError(
            f"--query-budget {settings.query_budget} allows fewer than {_LEAST_IMAGES} of the "
            f"{len(images):,} images. Allow several for each class."
        )


def _training_rows(
    answers: list[Answers], is_labelled: np.ndarray, settings: AdaptSettings, recipe: Recipe
) -> np.ndarray:
    """All images or, of very many, a random sample: labelled ones first, then answered ones."""
    answered = np.logical_or.reduce([is_labelled, *(source.answered for source in answers)])
    if answers and answered.sum() < _LEAST_IMAGES:
        raise InputError("Only one image has an answer. Check the source with `bbda query`.")
    size = settings.sample_size or recipe.sample_size or len(answered)
    size = max(size, int(is_labelled.sum()))
    if size >= len(answered):
        return np.arange(len(answered))
    logger.info(f"Training on {size:,} of the {len(answered):,} images (--sample-size).")
    priority = (
        2 * is_labelled + answered + np.random.default_rng(settings.seed).random(len(answered))
    )
    return np.sort(np.argpartition(-priority, size)[:size])
