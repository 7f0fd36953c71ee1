"""A task as the label model sees it, for running that model alone and the baselines beside it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from bbda.files.storage import default_cache_dir
from bbda.images import scan
from bbda.labelling.constants import CONSTANTS, Constants
from bbda.labelling.graph import Graph
from bbda.labelling.label_model import Weighing, weigh
from bbda.labelling.names import Reading, images_to_read
from bbda.labelling.opinions import joint_space
from bbda.labelling.teachers import Teacher, names_teacher, temper
from bbda.models import siglip
from bbda.models.embedding import embed
from bbda.models.encoder import create_encoder
from bbda.ops.search import nearest_neighbours
from bbda.settings.training import DEFAULT_BACKBONE
from benchmarks.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """A way to compute a task's features. `image_size` is the backbone's alone."""

    int8: bool = True
    image_size: int | None = None

    def by_backbone(self, task: Task) -> Tensor:
        return _features(task, DEFAULT_BACKBONE, self)

    def by_siglip(self, task: Task) -> Tensor:
        return _features(task, siglip.NAME, Embedding(int8=self.int8))


DEFAULT = Embedding()


@dataclass(frozen=True, eq=False)
class Case:
    """`truth` (n,) has the index K for an unknown image. `matches` is None without the names."""

    answers: Tensor
    truth: Tensor
    space: Tensor
    matches: Tensor | None

    @classmethod
    def of(cls, task: Task, names: bool = True, embedding: Embedding = DEFAULT) -> Self:
        features, matches = [embedding.by_backbone(task)], None
        if names:
            seen = images_to_read(features[0])
            reading = Reading.extended(embedding.by_siglip(task)[seen], seen, features[0])
            features.append(reading.features)
            matches = reading.matches(task.classes, {}, default_cache_dir())
        answers = torch.from_numpy(task.answers[0]).float()
        return cls(answers, truth_of(task), joint_space(features, len(task.classes)), matches)

    def weigh(
        self, constants: Constants = CONSTANTS, finds_unknown: bool = False
    ) -> tuple[Weighing, list[Teacher], Graph]:
        image_count, class_count = self.answers.shape
        source = Teacher(
            name="source",
            kind="source",
            opinions=temper(self.answers, constants.source_confidence),
            image_count=image_count,
            class_trust=torch.ones(class_count),
        )
        teachers = [source]
        if self.matches is not None:
            teachers.append(
                names_teacher(
                    self.matches, image_count, [source], constants, finds_unknown=finds_unknown
                )
            )
        graph = Graph.of(self.space, constants.edge_falloff)
        return weigh(teachers, self.space, graph, constants=constants), teachers, graph

    def accuracy(self, scores: Tensor) -> float:
        return 100 * (scores.argmax(dim=1) == self.truth).float().mean().item()


def truth_of(task: Task) -> Tensor:
    index_of = {name: index for index, name in enumerate(task.classes)}
    return torch.tensor([index_of.get(name, len(task.classes)) for name in task.truth])


def baselines(task: Task, names: bool = True) -> dict[str, float]:
    """Accuracies, in points, of what a user might try in place of bbda."""
    answers, features = (
        torch.from_numpy(task.answers[0]).float(),
        DEFAULT.by_backbone(task),
    )
    labels = answers.argmax(dim=1)
    found = {
        "Source": labels,
        "Logistic regression": logistic_regression(features, labels, features),
    }
    _, neighbours = nearest_neighbours(joint_space([features], 0), min(5, len(labels) - 1))
    averaged = answers
    for _ in range(10):
        averaged = 0.4 * answers + 0.6 * averaged[neighbours].mean(dim=1)
    found["Neighbour averaging"] = averaged.argmax(dim=1)
    if names:
        reading = Reading(functional.normalize(DEFAULT.by_siglip(task)), len(labels))
        found["Names alone"] = reading.matches(task.classes, {}, default_cache_dir()).argmax(dim=1)
    truth = truth_of(task)
    return {name: 100 * (each == truth).float().mean().item() for name, each in found.items()}


def logistic_regression(features: Tensor, labels: Tensor, new_features: Tensor) -> Tensor:
    if len(labels.unique()) == 1:
        return labels[:1].repeat(len(new_features))
    model = LogisticRegression(C=100, max_iter=300).fit(functional.normalize(features), labels)
    return torch.from_numpy(model.predict(functional.normalize(new_features)))


def _features(task: Task, network: str, embedding: Embedding) -> Tensor:
    files = [task.file(path) for path in task.paths]
    by_file = _embedded(files[0].parents[1], network, embedding)
    return torch.stack([by_file[file] for file in files])


@cache
def _embedded(folder: Path, network: str, embedding: Embedding) -> dict[Path, Tensor]:
    if network == siglip.NAME:
        encoder = siglip.image_encoder()
    else:
        encoder = create_encoder(network, image_size=embedding.image_size)
    encoder.allows_int8 = embedding.int8
    images = scan(folder, default_cache_dir())
    features, _ = embed(encoder, images, torch.device("cpu"), default_cache_dir())
    return {
        folder / path: features[row] for path, row in zip(images.paths, images.rows, strict=True)
    }
