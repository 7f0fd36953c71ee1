"""What the teachers make of the images before any label is given, and its file in a run folder."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional

from bbda.errors import InputError
from bbda.files.storage import replacing
from bbda.labelling.confidence import probabilities
from bbda.labelling.constants import CONSTANTS, Constants
from bbda.labelling.graph import Graph
from bbda.labelling.label_model import effective_class_count, weigh
from bbda.labelling.teachers import Teacher
from bbda.labelling.unknowns import unknown_probability
from bbda.models.projection import principal_features

_LEAST_SIZE, _MOST_SIZE = 128, 256
_SCATTERED_AGREEMENT = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class Opinions:
    """One row an image.

    Attributes:
        space: (n, d) unit rows, in which similar images are near.
        probabilities: (n, K) for an image of a known class.
        unknown: (n,) the probability of being of none of the classes, if that is possible.
        votes: (n, K) for each of `teachers`.
        teachers: What run.json says of each.
        may_be_biased: The answers are uneven and unsteady, and nothing could tell why.
    """

    classes: list[str]
    space: Tensor
    probabilities: Tensor
    unknown: Tensor | None = None
    votes: Sequence[Tensor] = ()
    teachers: Sequence[dict[str, Any]] = ()
    may_be_biased: bool = False

    def of_rows(self, rows: Tensor) -> Self:
        return replace(
            self,
            space=self.space[rows],
            probabilities=self.probabilities[rows],
            unknown=None if self.unknown is None else self.unknown[rows],
            votes=[votes[rows] for votes in self.votes],
        )

    def save(self, file: Path, digests: Sequence[str]) -> None:
        """`digests` are the rows' content hashes."""
        tensors = {"space": self.space, "probabilities": self.probabilities}
        tensors |= {} if self.unknown is None else {"unknown": self.unknown}
        tensors |= {f"votes.{index}": votes for index, votes in enumerate(self.votes)}
        facts = {"classes": self.classes, "teachers": self.teachers, "digests": digests}
        halves = {name: value.half().contiguous() for name, value in tensors.items()}
        with replacing(file) as scratch:
            scratch.write_bytes(save(halves, {"bbda": json.dumps(facts)}))

    @classmethod
    def load(cls, file: Path) -> tuple[Self, list[str]]:
        """The opinions and the digests that `save` wrote."""
        try:
            with safe_open(file, framework="pt") as stored:
                facts = json.loads(stored.metadata()["bbda"])
                tensors = {name: stored.get_tensor(name).float() for name in stored.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{file} is damaged. Copy the run folder whole.") from error
        opinions = cls(
            classes=facts["classes"],
            space=functional.normalize(tensors["space"]),
            probabilities=tensors["probabilities"],
            unknown=tensors.get("unknown"),
            votes=[tensors[f"votes.{index}"] for index in range(len(facts["teachers"]))],
            teachers=facts["teachers"],
        )
        return opinions, facts["digests"]


def joint_space(feature_sets: Sequence[Tensor], class_count: int) -> Tensor:
    """(n, d) unit rows: the leading principal components of one or more networks' features."""
    size = min(max(_LEAST_SIZE, class_count), _MOST_SIZE)
    spaces = [principal_features(features, size) for features in feature_sets]
    return spaces[0] if len(spaces) == 1 else principal_features(torch.cat(spaces, dim=1), size)


def gather_opinions(
    teachers: Sequence[Teacher],
    classes: Sequence[str],
    space: Tensor,
    *,
    finds_unknown: bool,
    shares: Tensor | None = None,
    start: Tensor | None = None,
    without: Collection[str] = (),
    constants: Constants = CONSTANTS,
) -> Opinions:
    """Run the label model. `space` may be on any device; see `weigh` for the rest."""
    if not teachers:  # only labels will teach
        flat = torch.full((len(space), len(classes)), 1 / len(classes))
        nothing = torch.zeros(len(space)) if finds_unknown else None
        return Opinions(
            classes=list(classes), space=space.cpu(), probabilities=flat, unknown=nothing
        )
    graph, space = Graph.of(space, constants.edge_falloff), space.cpu()
    weighing = weigh(
        teachers, space, graph, shares=shares, start=start, without=without, constants=constants
    )
    unknown = None
    if finds_unknown:
        unknown = unknown_probability(weighing, teachers, space, graph, constants.unknown)

    total = torch.stack(weighing.class_weights).sum(dim=0).clamp(min=1e-9)
    described: list[dict[str, Any]] = []
    for teacher, class_weights in zip(teachers, weighing.class_weights, strict=True):
        by_class = [round(share, 3) for share in (class_weights / total).tolist()]
        described.append(
            {
                "name": teacher.name,
                "kind": teacher.kind,
                "images": teacher.image_count,
                "weight": round(sum(by_class) / len(classes), 3),
                "by_class": dict(zip(classes, by_class, strict=True)),
            }
        )
    labels = weighing.answers.argmax(dim=1)
    return Opinions(
        classes=list(classes),
        space=space,
        probabilities=probabilities(weighing, graph, constants.sharpness),
        unknown=unknown,
        votes=weighing.votes,
        teachers=described,
        may_be_biased=(
            shares is None
            and weighing.structure < 0.5
            and max(teacher["weight"] for teacher in described) > 0.9
            and effective_class_count(labels.bincount().float()) < 0.8 * len(classes)
            and graph.agreement_beyond_chance(labels) < _SCATTERED_AGREEMENT
        ),
    )
