"""A trained model: predicting with it, and its one self-describing weights file."""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from bbda import progress
from bbda.errors import InputError
from bbda.files.storage import check_format_version, default_cache_dir, replacing, user_path
from bbda.images import ImageSet, Preprocessing, Skipped
from bbda.images.gathering import decoded_batches, named_files
from bbda.images.in_memory import Images, as_array, is_path
from bbda.models.devices import resolve_device
from bbda.models.embedder import Embedder
from bbda.models.embedding import embed
from bbda.models.embeddings_file import check_made_by, is_embeddings_file
from bbda.models.encoder import Encoder, restore_encoder
from bbda.models.familiarity import FAR_SHARE, LEAST_IMAGES, SeenImages
from bbda.models.heads import Head, HeadShape
from bbda.models.inputs import drop_failures, open_inputs, report_skipped, sole_path
from bbda.models.small_model import SmallEncoder, SmallHead
from bbda.predictions import MOST_PROBABILITIES, UNANSWERED, AcceptanceRule, Predictions

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_ROWS_A_CHUNK = 8192
_LEAST_BATCH = 16
_FAMILIARITY_SAMPLE = 4096
"""So many images show as well as any more whether a batch is like the run's."""


class Model(nn.Module):
    """An encoder and a head. A model adapted on precomputed embeddings has no encoder.

    Attributes:
        seen: What the run's images were like; None if they were few, or in format 1.
        acceptance: Which predictions to accept. It comes from the run folder, and is not saved.
    """

    def __init__(
        self,
        encoder: Encoder | None,
        head: Head,
        classes: Sequence[str],
        unknown_threshold: float | None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.classes = list(classes)
        self.unknown_threshold = unknown_threshold
        self.seen: SeenImages | None = None
        self.acceptance: AcceptanceRule | None = None
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    @property
    def image_encoder(self) -> Encoder:
        """The encoder, for uses that need images as input."""
        if self.encoder is None:
            raise InputError(
                "This model was adapted on precomputed embeddings, so it takes no images. "
                "Give it a file of embeddings made in the same way."
            )
        return self.encoder

    @property
    def preprocessing(self) -> Preprocessing:
        return self.image_encoder.preprocessing

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Plain float32 path: pixels (B, S, S, 3) to probabilities (B, K), unknown scores (B,)."""
        return self.head(self.image_encoder(pixels))

    @torch.no_grad()
    def score_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Like `forward` for uint8 pixels, on the fast path that `predict` uses."""
        return self.head(self._embedder(pixels))

    def note_seen_images(self, features: Tensor) -> None:
        """Keep what the run's distinct images, with these features (n, D), are like."""
        self.seen = SeenImages.fit(features) if len(features) >= LEAST_IMAGES else None

    def predict(
        self,
        images: Images,
        *,
        unknown_threshold: float | None = None,
        cache_dir: str | Path | None = None,
    ) -> Predictions:
        """Label a folder, embeddings, or images given one by one, in files or in memory.

        A folder's unreadable images are left out. Images given one by one each keep their row,
        in the order given, and an unreadable one has an empty label.
        """
        path, matrix = sole_path(images), as_array(images)
        if path is not None and (not path.is_file() or is_embeddings_file(path)):
            predictions, found = self.predict_images(path, unknown_threshold, cache_dir)
            report_skipped(found.skipped)
            return predictions
        if matrix is not None and self._is_embeddings(matrix):
            features = torch.tensor(matrix, dtype=torch.float32)
            names = list(map(str, range(len(features))))
        else:
            features, names = self._embed_in_order(images, _cache_folder(cache_dir))
        return self._predict_new(features, names, np.arange(len(names)), unknown_threshold)

    def predict_images(
        self,
        images: Images,
        unknown_threshold: float | None = None,
        cache_dir: str | Path | None = None,
    ) -> tuple[Predictions, ImageSet]:
        """Predictions for whatever `open_inputs` takes, and the images that they are about."""
        found, features = self.features_of(images, cache_dir)
        return self._predict_new(features, found.paths, found.rows, unknown_threshold), found

    def features_of(
        self, images: Images, cache_dir: str | Path | None = None
    ) -> tuple[ImageSet, Tensor]:
        """The readable ones of `images`, and the features (n, D) that the head takes for them."""
        cache = _cache_folder(cache_dir)
        found, features = open_inputs(images, cache)
        if features is None:
            return drop_failures(found, *embed(self.image_encoder, found, self.device, cache))
        if self.encoder is not None:
            check_made_by(self.encoder, found.root)
        return found, features

    @torch.no_grad()
    def predict_features(
        self, features: Tensor, paths: Sequence[str], rows: np.ndarray
    ) -> Predictions:
        """Label `paths`, the i-th of which has the features `features[rows[i]]`."""
        if features.shape[1] != self.head.shape.feature_size:
            raise InputError(
                f"The model takes embeddings of {self.head.shape.feature_size} dimensions, "
                f"not {features.shape[1]}."
            )
        keeps_all = len(paths) * len(self.classes) <= MOST_PROBABILITIES
        best, top, unknown, every = [], [], [], []
        for chunk in features.split(_ROWS_A_CHUNK):
            probabilities, unknown_scores = self.head(chunk.to(self.device, torch.float32))
            top_probabilities, best_classes = probabilities.max(dim=1)
            best.append(best_classes)
            top.append(top_probabilities)
            unknown.append(unknown_scores)
            if keeps_all:
                every.append(probabilities)

        def by_path(chunks: list[Tensor]) -> np.ndarray:
            return torch.cat(chunks).cpu().numpy()[rows]

        return Predictions(
            paths,
            self.classes,
            by_path(best),
            by_path(top),
            by_path(unknown),
            self.unknown_threshold,
            probabilities=by_path(every) if keeps_all else None,
            acceptance=self.acceptance,
        )

    def save(self, file: Path) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "unknown_threshold": self.unknown_threshold,
            "head": asdict(self.head.shape),
            "shrunk": isinstance(self.head, SmallHead),
            "allows_int8": self.encoder is not None and self.encoder.allows_int8,
            **self.describe_encoder(),
        }
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        with replacing(file) as scratch:
            # Not `save_file`, which makes a file that only its owner can read.
            scratch.write_bytes(save(weights, {"bbda": json.dumps(description)}))

    def describe_encoder(self) -> dict[str, object]:
        if self.encoder is None:
            return {"backbone": None, "preprocessing": None}
        return {"backbone": self.encoder.backbone, "preprocessing": asdict(self.preprocessing)}

    def _is_embeddings(self, array: np.ndarray) -> bool:
        """A matrix is one grey image, unless it has the form of this model's features."""
        if array.ndim != 2 or not array.size:
            return False
        has_form = array.dtype.kind == "f" and array.shape[1] == self.head.shape.feature_size
        return self.encoder is None or has_form

    def _embed_in_order(self, images: Images, cache_dir: Path) -> tuple[Tensor, list[str]]:
        """Each image's features, NaN if it is unreadable, and its name. Nothing is written."""
        preprocessing, names, parts = self.preprocessing, list[str](), []
        skipped: list[Skipped] = []
        files: Iterable[tuple[str, Path | bytes]] = named_files(images, cache_dir, skipped)
        count = 0  # unknown
        if isinstance(images, list | tuple) and all(map(is_path, images)):
            count = len(files := list(files))  # which also finds a missing file before any work
        batch_size = max(_LEAST_BATCH, self._embedder.images_per_pass * torch.get_num_threads())
        batches = decoded_batches(files, preprocessing, batch_size, skipped)
        with closing(batches), progress.track("Embedding", count) as advance:
            for batch_names, pixels, is_readable in batches:
                features = torch.full((len(batch_names), self.head.shape.feature_size), torch.nan)
                features[is_readable] = self._embedder(torch.from_numpy(pixels)).cpu()
                names += batch_names
                parts.append(features)
                advance(len(features))
        report_skipped(skipped)
        return torch.cat(parts), names

    def _predict_new(
        self,
        features: Tensor,
        paths: Sequence[str],
        rows: np.ndarray,
        unknown_threshold: float | None,
    ) -> Predictions:
        """`predict_features` with its warnings. Features that are not finite get no answer."""
        predictions = self.predict_features(features, paths, rows).with_threshold(unknown_threshold)
        is_usable = features.sum(dim=1).isfinite()
        unusable = ~is_usable.numpy()[rows]
        predictions.best_class[unusable] = UNANSWERED
        predictions.class_probability[unusable] = predictions.unknown_score[unusable] = 0
        if predictions.probabilities is not None:
            predictions.probabilities[unusable] = 0

        warnings = []
        if self.acceptance is not None and predictions.accepted is None:
            warnings.append(self.acceptance.why_void())
        if self.seen is not None and is_usable.any():
            warnings += _unfamiliar_warnings(self.seen, features, is_usable, paths, rows)
        for warning in warnings:
            logger.warning(warning)
        return replace(predictions, warnings=warnings)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.image_encoder, self.device)


def _cache_folder(cache_dir: str | Path | None) -> Path:
    return user_path(cache_dir or default_cache_dir())


def _unfamiliar_warnings(
    seen: SeenImages, features: Tensor, is_usable: Tensor, paths: Sequence[str], rows: np.ndarray
) -> list[str]:
    """One warning, if the usable ones of `features` are unlike the images `seen`, or none."""
    usable = is_usable.nonzero()[:, 0]
    sample = usable[:: max(1, len(usable) // _FAMILIARITY_SAMPLE)]
    if (far_share := seen.far_share_if_unfamiliar(seen.distances(features[sample]))) is None:
        return []
    farthest = paths[int(np.nanargmax(seen.distances(features).numpy()[rows]))]
    finding = (
        f"The image {farthest} is unlike those that the run saw."
        if len(usable) == 1
        else f"These images are unlike those that the run saw: {far_share:.0%} are far from all of "
        f"them, where {FAR_SHARE:.0%} is usual. The farthest is {farthest}."
    )
    return [
        f"{finding} The measured accuracy and the acceptance threshold may not hold here. "
        "Check some of the labels, or adapt again with such images included."
    ]


def load_model(file: Path, device: str = "auto") -> Model:
    """Load the file that `Model.save` wrote, in this or an earlier format."""
    try:
        with safe_open(file, framework="pt") as stored:
            description = json.loads((stored.metadata() or {})["bbda"])
            check_format_version(description["format_version"], FORMAT_VERSION, file)
            weights = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        model = _rebuilt(description, weights)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{file} is missing, damaged or not a bbda model.") from error
    return model.to(resolve_device(device))


def _rebuilt(description: dict[str, Any], weights: dict[str, Tensor]) -> Model:
    parts: dict[str, dict[str, Tensor]] = {"encoder": {}, "head": {}, "seen": {}}
    for name, value in weights.items():
        part, _, rest = name.partition(".")
        parts[part][rest] = value
    encoder, is_shrunk = None, description.get("shrunk", False)
    if description["backbone"] is not None:
        size = description["preprocessing"]["size"]
        encoder = restore_encoder(
            description["backbone"], size, parts["encoder"], description.get("allows_int8", False)
        )
        window = description["preprocessing"].get("window")
        encoder.preprocessing = replace(encoder.preprocessing, window=window)
        encoder = SmallEncoder(encoder) if is_shrunk else encoder
    head = (SmallHead if is_shrunk else Head)(HeadShape(**description["head"]))
    head.load_state_dict(parts["head"])
    model = Model(encoder, head, description["classes"], description["unknown_threshold"])
    model.seen = SeenImages(**parts["seen"]) if parts["seen"] else None
    return model
