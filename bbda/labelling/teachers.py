"""Teachers: those that have an opinion on some of the images and some of the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bbda.labelling.constants import CONSTANTS, Constants
from bbda.models.heads import sharpness_for
from bbda.sources import Answers
from bbda.sources.fusion import average, class_columns

_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class Teacher:
    """One teacher's opinions on the n images that are trained on.

    Attributes:
        opinions: (n, K) probabilities. Rows without an opinion are zero.
        image_count: How many of the images the teacher really saw.
        class_trust: (K,) from 0, for a class that the teacher has no say on, to 1.
        weight: Its weight before the label model has looked at it.
        is_label_only: It names a class and gives no scores.
        matches: (n, K) for the names: by what logit each beats a caption that says nothing.
    """

    name: str
    kind: Literal["source", "names"]
    opinions: Tensor
    image_count: int
    class_trust: Tensor
    weight: float = 1.0
    is_label_only: bool = False
    matches: Tensor | None = None

    @property
    def has_opinion(self) -> Tensor:
        return self.opinions.sum(dim=1) > 0


def source_teachers(
    answers: Sequence[Answers],
    classes: Sequence[str],
    rows: np.ndarray,
    constants: Constants = CONSTANTS,
    *,
    beside_names: bool = False,
) -> list[Teacher]:
    """A teacher for each black box that answered any of the images at `rows`."""
    answers = [source for source in answers if source.answered[rows].any()]
    teachers = []
    for source in answers:
        answered = np.flatnonzero(source.answered[rows])
        columns = class_columns(source, classes)
        given = torch.from_numpy(source.probabilities()[rows[answered]][:, columns >= 0])
        own_classes = torch.from_numpy(columns[columns >= 0])
        opinions = torch.zeros(len(rows), len(classes))
        opinions[torch.from_numpy(answered)[:, None], own_classes] = temper(
            given, constants.source_confidence
        )
        repeats_names = beside_names and "labels_mapped" in source.description
        teachers.append(
            Teacher(
                name=source.description["name"],
                kind="source",
                opinions=opinions,
                image_count=len(answered),
                class_trust=torch.zeros(len(classes)).index_fill_(0, own_classes, 1),
                weight=(constants.label_map_weight if repeats_names else 1) / len(answers),
                is_label_only=source.label_only,
            )
        )
    return teachers


def names_teacher(
    matches: Tensor,
    image_count: int,
    sources: Sequence[Teacher],
    constants: Constants = CONSTANTS,
    *,
    finds_unknown: bool = False,
) -> Teacher:
    """The class names, with the weight that they earn.

    A name that means nothing to the model still gives similar images similar scores, so
    consistency cannot vouch for it. Two things can: the best name must fit the images better than
    a caption that says nothing, and the names' scores must rise and fall with the sources'.
    With `finds_unknown` only the half of the images that fit best are the judges, since no name
    should fit the unknown ones.
    """
    weight, class_trust = 1.0, torch.ones(matches.shape[1])
    if sources:
        answers = mean_opinion(sources)
        judges, best = answers.sum(dim=1) > 0, matches.amax(dim=1)
        if finds_unknown:
            judges &= best >= best[judges].median()
        pair = [_centred(scores[judges], dim=1) for scores in (matches, log_of(answers))]
        # A source's bias for some classes hides the agreement, unless each class is centred too.
        # In a folder of one class, centring would remove all of it.
        overall = _correlation(*pair)
        agreement = max(overall, _correlation(*(_centred(scores, dim=0) for scores in pair)))
        by_class = functional.cosine_similarity(pair[0], pair[1], dim=0) / max(overall, 0.01)
        class_trust = ((1 + by_class) / 2).clamp(0, 1)  # halfway to the mean, as it is noisy
        is_untested = torch.stack([source.class_trust for source in sources]).amax(dim=0) == 0
        class_trust[is_untested] = 1
        weight = (
            constants.names_weight
            * _ramp(agreement / constants.names_agreement) ** 2
            * _ramp(best[judges].mean().item() / constants.names_match)
        )
    return Teacher(
        name="the class names",
        kind="names",
        opinions=matches.softmax(dim=1),
        image_count=image_count,
        class_trust=class_trust,
        weight=weight,
        matches=matches,
    )


def mean_opinion(teachers: Sequence[Teacher]) -> Tensor:
    """(n, K): each class's mean over the teachers that have a say on it and on the image."""
    if len(teachers) == 1:
        return teachers[0].opinions
    return average([each.opinions for each in teachers], [each.class_trust for each in teachers])


def temper(probabilities: Tensor, confidence: float) -> Tensor:
    """Rescale the logits so that the mean top probability lies `confidence` of the way from
    chance to 1. Doubling or halving a source's logits therefore changes nothing."""
    logits, chance = log_of(probabilities), 1 / probabilities.shape[1]
    sharpness = sharpness_for(logits, chance + confidence * (1 - chance))
    return (logits * sharpness).softmax(dim=1).clamp_(min=_LEAST_PROBABILITY)


def log_of(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=_LEAST_PROBABILITY).log()


def _centred(scores: Tensor, dim: int) -> Tensor:
    return scores - scores.mean(dim=dim, keepdim=True)


def _correlation(first: Tensor, second: Tensor) -> float:
    return functional.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-3).item()


def _ramp(value: float) -> float:
    return min(max(value, 0.0), 1.0)
