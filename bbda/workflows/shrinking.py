"""`bbda.shrink`: from a run to another whose model is small and fast."""

import hashlib
import json
import logging
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor
from torch.nn import functional

from bbda import runs
from bbda.errors import InputError
from bbda.evaluation.carrying import carry_acceptance, checked_digests
from bbda.evaluation.classifiers import found_by_content
from bbda.files.storage import default_cache_dir, user_path
from bbda.images import ImageSet
from bbda.methods import distillation
from bbda.models.embedder import Embedder
from bbda.models.encoder import Encoder, create_encoder
from bbda.models.model import Model, load_model
from bbda.models.pixels import load_pixels
from bbda.models.remembered import RememberedAnswers
from bbda.models.small_model import SmallEncoder
from bbda.predictions import UNLABELLED
from bbda.settings.shrinking import ShrinkSettings
from bbda.settings.training import TrainingSettings
from bbda.shipping.compact import round_convolutions
from bbda.training.checkpoints import Checkpoint
from bbda.training.loop import Trainer
from bbda.training.world import World, join_world
from bbda.version import __version__
from bbda.workflows.failures import explaining_failures
from bbda.workflows.run_folder import RunFolder, claiming

logger = logging.getLogger(__name__)

_LEAST_IMAGES = 20
_MOST_IMAGES = 20_000
_HELD_BACK_SHARE = 0.15
_LEAST_HELD_BACK = 5
_MOST_CHECKED_SHARE = 0.3
_LARGEST_SAFE_ERROR = 0.35
"""A label can change once a score is out by 0.5. The rest is room for rounding."""
_TIMED_IMAGES = 16
_INHERITED_KEYS = ("sources", "teachers", "labels")


@explaining_failures("a smaller --image-size or --backbone")
def shrink(
    run: runs.Run | str | Path | None = None, out: str | Path | None = None, **options: Any
) -> runs.Run:
    """Distil a run's model into a small network, and write it as a run of its own.

    The new run's `record["shrink"]` has its size, its speed, and its agreement with the large
    model on images that it did not train on.

    Args:
        run: By default the latest run. Its images must still be where they were.
        out: The new run's folder. Default: a new one under `runs/`.
        options: The fields of `ShrinkSettings`.
    """
    run, settings = runs.open_run(run), ShrinkSettings.from_options(options)
    folder = None if out is None else user_path(out)
    if folder is not None and folder.resolve() == run.folder.resolve():
        raise InputError("--out is the run to be shrunk, which would be lost. Name another folder.")
    if run.record["backbone"] is None:
        raise InputError(
            f"{run.folder} was adapted on embeddings, and a small network learns from the images "
            "themselves. Adapt on the folder of images."
        )
    world = join_world(settings.device)
    if world.size > 1:
        raise InputError("shrink runs in one process. Start it without torchrun.")
    name = f"{run.folder.resolve().name}-small"
    with ExitStack() as stack:
        stack.enter_context(
            torch.random.fork_rng([world.device] if world.device.type == "cuda" else [])
        )
        claimed = stack.enter_context(claiming(folder, name, run.target_dir, settings.force))
        small = _shrink(run, claimed, settings, world)
    if automation := carry_acceptance(run, small, settings.device, settings.cache_dir):
        level = logging.INFO if automation.acceptance else logging.WARNING
        logger.log(level, f"For the small model: {' '.join(automation.describe())}")
    return small


def _shrink(run: runs.Run, folder: RunFolder, settings: ShrinkSettings, world: World) -> runs.Run:
    started, cache_dir = time.perf_counter(), settings.cache_dir or default_cache_dir()
    large = load_model(run.folder / runs.MODEL_FILE, settings.device)
    encoder = _small_encoder(settings, large)
    random = np.random.default_rng(settings.seed)
    sample, pixels = _training_images(run, encoder, random, cache_dir)
    sample, features = large.features_of(sample, cache_dir)
    if len(sample) != len(pixels):
        raise InputError(f"Images in {run.target_dir} changed just now. Repeat the command.")
    labels = run.given_labels[_rows_in(run, sample.digests)]
    answers = distillation.LargeAnswers(
        *_with_labels(*_outputs(large, features), labels, large.unknown_threshold),
        features,
        large.unknown_threshold,
    )
    is_drawn = _drawn_to_hold_back(labels, random)
    # The labels behind an acceptance threshold can vouch only for images that were not trained on.
    is_checked = np.isin(sample.digests, list(checked_digests(run)))
    is_held_back = is_drawn | (is_checked & (is_checked.mean() <= _MOST_CHECKED_SHARE))

    schedule = distillation.schedule_for(settings.epochs, large.preprocessing.size)
    trainer = _trainer(folder, settings, world, answers, is_held_back)
    head, is_tuned = distillation.distil(encoder, pixels, answers, is_held_back, schedule, trainer)
    round_convolutions(encoder)
    small = Model(encoder, head.to(world.device), run.classes, large.unknown_threshold)

    images, small_features = small.features_of(run.images, cache_dir)
    drawn = sample.subset(np.flatnonzero(is_drawn)).digests  # a review's images are not typical
    large_labels = large.predict_features(features, drawn, np.flatnonzero(is_drawn))
    rows = np.searchsorted(images.digests, drawn)
    small_labels = small.predict_features(small_features, drawn, rows)
    agreement = binomtest(
        int(sum(large_labels.class_indices == small_labels.class_indices)), len(drawn)
    )
    _remember_labels(small, small_features, run.given_labels[_rows_in(run, images.digests)])
    resolved = asdict(settings) | {"device": str(world.device), "cache_dir": cache_dir}
    record = {key: run.record[key] for key in _INHERITED_KEYS if key in run.record} | {
        "method": "shrink",
        "settings": json.loads(json.dumps(resolved, default=lambda path: str(path.absolute()))),
        "schedule": asdict(schedule) | {"images": int((~is_held_back).sum())},
        "history": trainer.history,
        "timings": {"shrinking": round(time.perf_counter() - started, 2)},
        "shrink": {
            "from": str(run.folder.absolute()),
            "fine_tuned": is_tuned,
            "held_back": len(drawn),
            "agreement": float(agreement.statistic),
            "agreement_interval": list(map(float, agreement.proportion_ci())),
            "large": _size_and_speed(large),
            "small": _size_and_speed(small),
        },
    }
    digests = [images.digests[row] for row in images.rows.tolist()]
    source = found_by_content(run.source_predictions, run.digests, digests, images.paths)
    given_labels = run.given_labels[_rows_in(run, digests)]
    is_unseen = ~np.isin(images.digests, np.array(sample.digests)[~is_held_back])[images.rows]
    folder.write_predictions(small, images, small_features, source, record, given_labels, is_unseen)
    return folder.finish(record)


def _small_encoder(settings: ShrinkSettings, large: Model) -> SmallEncoder:
    encoder = create_encoder(settings.backbone, settings.weights, settings.image_size)
    if not encoder.is_pretrained:
        raise InputError(f"{settings.backbone} has no pretrained weights to start from.")
    encoder.preprocessing = replace(encoder.preprocessing, window=large.preprocessing.window)
    return SmallEncoder(encoder)


def _training_images(
    run: runs.Run, encoder: Encoder, random: np.random.Generator, cache_dir: Path
) -> tuple[ImageSet, np.ndarray]:
    """The run's images that can still be read, or a sample of very many, and their pixels."""
    images = run.images
    if len(images) > _MOST_IMAGES:
        logger.info(f"Training on {_MOST_IMAGES:,} of the {len(images):,} images.")
        is_taught = np.isin(images.digests, list(run.taught_digests))
        images = images.subset(np.argsort(random.random(len(images)) - is_taught)[:_MOST_IMAGES])
    pixels, failures = load_pixels(images, encoder.preprocessing, cache_dir)
    if failures:
        logger.warning(f"{len(failures):,} of the run's images are gone or changed, and not used.")
        images, pixels = images.without(failures), np.delete(pixels, list(failures), axis=0)
    if len(images) < _LEAST_IMAGES:
        raise InputError(
            f"shrink needs at least {_LEAST_IMAGES} of the run's images, and {run.target_dir} "
            f"holds {len(images)}. Put them back if they have moved, or adapt on more."
        )
    return images, pixels


def _rows_in(run: runs.Run, digests: list[str]) -> np.ndarray:
    row_by_digest = {digest: row for row, digest in enumerate(run.digests)}
    return np.array([row_by_digest[digest] for digest in digests])


@torch.no_grad()
def _outputs(model: Model, features: Tensor) -> tuple[Tensor, Tensor]:
    """Class probabilities (n, K) and unknown scores (n,), on the CPU."""
    probabilities, unknown_scores = model.head(features.to(model.device))
    return probabilities.cpu(), unknown_scores.cpu()


def _with_labels(
    probabilities: Tensor, unknown_scores: Tensor, labels: np.ndarray, threshold: float | None
) -> tuple[Tensor, Tensor]:
    """A model's outputs, made certain of the `labels` (n,) that the user gave."""
    given, class_count = torch.from_numpy(labels).long(), probabilities.shape[1]
    is_given, is_unknown = given != UNLABELLED, given == class_count
    certain = functional.one_hot(given.clamp(0, class_count - 1), class_count).float()
    probabilities = certain.where((is_given & ~is_unknown)[:, None], probabilities)
    if threshold is not None:
        unknown_scores = is_unknown.float().where(is_given, unknown_scores)
    return probabilities, unknown_scores


def _remember_labels(small: Model, features: Tensor, labels: np.ndarray) -> None:
    """Make `small` give the user's `labels` (n,) to the images with `features` (n, D).

    Each remembered image makes the model larger, so those that it is sure of are left out.
    """
    rows = np.flatnonzero(labels != UNLABELLED)
    own = _outputs(small, features[rows])
    probabilities, unknown_scores = _with_labels(*own, labels[rows], small.unknown_threshold)
    errors = torch.maximum((probabilities - own[0]).amax(dim=1), (unknown_scores - own[1]).abs())
    if (is_unsure := errors > _LARGEST_SAFE_ERROR).any():
        kept = torch.from_numpy(rows)[is_unsure]
        small.head.exceptions = RememberedAnswers.of(
            features, kept, probabilities[is_unsure], unknown_scores[is_unsure]
        ).to(small.device)
        small.head.shape = replace(small.head.shape, exception_count=len(kept))


def _drawn_to_hold_back(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(n,) bool: a random sample, of images that did not teach the large model if there are any."""
    count = max(_LEAST_HELD_BACK, round(_HELD_BACK_SHARE * len(labels)))
    is_drawn = np.zeros(len(labels), bool)
    is_drawn[np.argsort(random.random(len(labels)) + (labels != UNLABELLED))[:count]] = True
    return is_drawn


def _trainer(
    folder: RunFolder,
    settings: ShrinkSettings,
    world: World,
    answers: distillation.LargeAnswers,
    is_held_back: np.ndarray,
) -> Trainer:
    """A trainer that resumes if the settings, the large model and the images are what they were."""
    facts = [__version__, world.device.type, asdict(replace(settings, force=False))]
    fingerprint = hashlib.sha256(json.dumps(facts, default=str).encode())
    for values in (answers.features, answers.probabilities, answers.unknown_scores, is_held_back):
        fingerprint.update(np.asarray(values).tobytes())
    seconds = TrainingSettings.checkpoint_seconds
    checkpoint = Checkpoint(folder.checkpoint_file, fingerprint.hexdigest(), seconds, world)
    return Trainer(world, settings.seed, checkpoint)


def _size_and_speed(model: Model) -> dict[str, float]:
    """The speed is the network's alone, as `predict` runs it on this machine."""
    embedder, size = Embedder(model.image_encoder, model.device), model.preprocessing.size
    count = max(_TIMED_IMAGES, embedder.images_per_pass * torch.get_num_threads())
    pixels, seconds = torch.randint(256, (count, size, size, 3), dtype=torch.uint8), []
    for _ in range(3):
        started = time.perf_counter()
        embedder(pixels).cpu()
        seconds.append(time.perf_counter() - started)
    parameters = sum(weights.numel() for weights in model.parameters())
    return {"parameters": parameters, "images_per_second": round(count / min(seconds), 1)}
