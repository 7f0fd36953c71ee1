"""The steps that `adapt` and `train-source` share, from opening the images to the finished run."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbda.errors import InputError
from bbda.files.storage import default_cache_dir, user_path
from bbda.images import ImageSet
from bbda.images.in_memory import Images
from bbda.methods.target import Target
from bbda.models.embedding import embed
from bbda.models.encoder import Encoder, create_encoder
from bbda.models.inputs import drop_failures, open_inputs
from bbda.models.model import Model
from bbda.models.pixels import load_pixels
from bbda.models.strokes import stroke_features
from bbda.predictions import Predictions
from bbda.runs import Run
from bbda.settings.querying import QuerySettings
from bbda.settings.training import TrainingSettings
from bbda.training.checkpoints import Checkpoint
from bbda.training.loop import Trainer
from bbda.training.students import Pixels, Student
from bbda.training.world import World, join_world, json_tensor, json_value
from bbda.version import __version__
from bbda.workflows.failures import explaining_failures
from bbda.workflows.record import request_record
from bbda.workflows.run_folder import RunFolder, claiming

logger = logging.getLogger(__name__)

_LESS_MEMORY = "a smaller --batch-size, --sample-size, --image-size or --backbone"
_NO_BEARING_ON_TRAINING = {"force", "checkpoint_seconds", "labels", *asdict(QuerySettings())}


class Job:
    """One run in the making. Every rank has one; the leader's alone has a folder.

    Attributes:
        images: All that were found and, after `prepare`, the readable ones.
        features: (len(images), D), after `prepare`.
    """

    features: Tensor

    def __init__(
        self, method: str, settings: TrainingSettings, images: Images, world: World
    ) -> None:
        self.method, self.settings, self.world = method, settings, world
        self.folder: RunFolder | None = None
        self._timings: dict[str, float] = {}
        self._lap_start = time.perf_counter()
        self.cache_dir = settings.cache_dir or default_cache_dir()
        self.images, embeddings = open_inputs(images, self.cache_dir)
        self._has_images = embeddings is None
        if embeddings is not None:
            self.features = embeddings
            if settings.tune == "full":
                raise InputError("--tune full needs images, not embeddings. Use --tune head.")
        self.encoder: Encoder | None = None
        self._pixels: tuple[np.ndarray, np.ndarray] | None = None

    def lap(self, stage: str) -> None:
        """Note that `stage`, which began when the last one ended, is over."""
        started, self._lap_start = self._lap_start, time.perf_counter()
        self._timings[stage] = round(self._lap_start - started, 2)

    def open_encoder(self) -> None:
        if not self._has_images:
            return
        settings = self.settings
        torch.manual_seed(settings.seed)
        self.encoder = create_encoder(settings.backbone, settings.weights, settings.image_size)
        self.encoder.preprocessing = replace(self.encoder.preprocessing, window=settings.levels)
        if settings.tune == "head" and not self.encoder.is_pretrained:
            raise InputError(f"{settings.backbone} has no pretrained weights. Use --tune full.")

    def prepare(self) -> np.ndarray:
        """Compute features and pixels. Returns the former indices of the images that remain."""
        encoder, pixels = self.encoder, None
        failures: dict[int, str] = {}
        if encoder is not None and encoder.is_pretrained:
            self.features, failures = self.embed(encoder, self.images)
        if encoder is not None and (self.settings.tune == "full" or not encoder.is_pretrained):
            pixels, more_failures = load_pixels(self.images, encoder.preprocessing, self.cache_dir)
            failures |= more_failures
            if not encoder.is_pretrained:
                self.features = stroke_features(pixels)
        readable = np.delete(np.arange(len(self.images)), list(failures))
        self._pixels = None if pixels is None else (pixels, readable)
        self.images, self.features = drop_failures(self.images, self.features, failures)
        return readable

    def target(self, rows: np.ndarray, class_count: int) -> Target:
        """The images at the sorted `rows`, to train on."""
        device, pixels = self.world.device, None
        features = self.features if len(rows) == len(self.features) else self.features[rows]
        if self._pixels is not None:
            cached, readable = self._pixels
            pixels = Pixels(cached, readable[rows], device)
        return Target(features.to(device), class_count, self.world, self.encoder, pixels)

    def trainer(self, *supervision: Tensor | None) -> Trainer:
        """A trainer that resumes if the settings, images and `supervision` are what they were."""
        settings = {
            k: v for k, v in asdict(self.settings).items() if k not in _NO_BEARING_ON_TRAINING
        }
        facts = [__version__, self.world.device.type, self.method, settings]
        fingerprint = hashlib.sha256(json.dumps(facts, default=str).encode())
        for tensor in (self.features, *supervision):
            if tensor is not None:
                fingerprint.update(tensor.cpu().contiguous().numpy().data)
        file = self.folder.checkpoint_file if self.folder else None
        seconds = self.settings.checkpoint_seconds
        checkpoint = Checkpoint(file, fingerprint.hexdigest(), seconds, self.world)
        return Trainer(self.world, self.settings.seed, checkpoint)

    def model(
        self, student: Student, classes: list[str], unknown_threshold: float | None
    ) -> tuple[Model, Tensor]:
        """The trained model, and every image's features just as `predict` would compute them."""
        self.lap("training")
        model = Model(student.encoder or self.encoder, student.head, classes, unknown_threshold)
        if student.encoder is None:
            return model, self.features
        return model, self.embed(student.encoder, self.images)[0]

    def finish(
        self,
        model: Model,
        features: Tensor,
        source: Predictions,
        record: dict[str, Any],
        given_labels: np.ndarray | None = None,
    ) -> Run:
        """Label every image, and write the run. Every rank returns it."""
        written = None
        if self.folder is not None:
            request = request_record(
                self.method,
                self.settings,
                self._timings,
                tune="head" if self._pixels is None else "full",
                device=str(self.world.device),
                cache_dir=self.cache_dir,
            )
            record = request | record
            self.folder.write_predictions(
                model, self.images, features, source, record, given_labels
            )
            self.lap("predicting")
            run = self.folder.finish(record)
            written = str(run.folder), run.record
        folder, record = json_value(self.world.broadcast({"run": json_tensor(written)})["run"])
        return Run(Path(folder), record)

    def embed(self, encoder: Encoder, images: ImageSet) -> tuple[Tensor, dict[int, str]]:
        """Each rank embeds its share of the images, and all get the whole."""
        world = self.world
        if world.size == 1:
            return embed(encoder, images, world.device, self.cache_dir)
        share = world.share(torch.arange(len(images))).tolist()
        features, failures = embed(encoder, images.subset(share), world.device, self.cache_dir)
        reasons = [(share[index], reason) for index, reason in failures.items()]
        own = {"features": features, "failures": json_tensor(reasons)}
        parts = [world.broadcast(own, sender) for sender in range(world.size)]
        failed = [pair for part in parts for pair in json_value(part["failures"])]
        return torch.cat([part["features"] for part in parts]), dict(failed)


@contextmanager
def starting(
    method: str, settings: TrainingSettings, images: Images, out: str | Path | None
) -> Iterator[Job]:
    """Check everything that can be checked free of charge, and hold the run folder."""
    with ExitStack() as stack:
        stack.enter_context(explaining_failures(_LESS_MEMORY))
        world = join_world(settings.device)
        # The caller's random state and gradient mode are theirs.
        stack.enter_context(
            torch.random.fork_rng([world.device] if world.device.type == "cuda" else [])
        )
        stack.enter_context(torch.enable_grad())
        job = Job(method, settings, images, world)
        if world.is_leader:
            folder = None if out is None else user_path(out)
            images_dir = job.images.root
            images_name = images_dir.stem.strip(".") or images_dir.resolve().stem
            name = f"{method}-{images_name}"
            job.folder = stack.enter_context(claiming(folder, name, images_dir, settings.force))
        job.open_encoder()
        job.lap("starting")
        yield job
