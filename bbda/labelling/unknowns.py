"""Which images are of none of the classes.

No score has a fixed meaning: sources differ in calibration, and names in how well they can fit.
Each image is therefore compared with the most familiar images of the folder and of its own class.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bbda.labelling.centroids import centroid_cosines
from bbda.labelling.graph import Graph
from bbda.labelling.label_model import Weighing, level
from bbda.labelling.teachers import Teacher
from bbda.models.heads import certainty

_REFERENCE_QUANTILE = 0.9
_LABEL_POWER, _LABEL_POWER_WITH_NAMES = 3.5, 2.5
"""These bring the certainty of averaged bare labels to the scale of that of scores."""
_NEAR_PULL, _WIDE_PULL, _WIDE_STEPS = 0.5, 10.0, 25


def unknown_probability(
    weighing: Weighing,
    teachers: Sequence[Teacher],
    space: Tensor,
    graph: Graph,
    weights: Sequence[float],
) -> Tensor:
    """(n,) from a logistic model of the clues."""
    return torch.sigmoid(unknown_clues(weighing, teachers, space, graph) @ torch.tensor(weights))


def unknown_clues(
    weighing: Weighing, teachers: Sequence[Teacher], space: Tensor, graph: Graph
) -> Tensor:
    """(n, 8). The higher a clue, the likelier it is that the image is of a known class.

    0. A constant.
    1. The sources' log certainty in a wide region around the image, against its class's best.
    2. Their certainty about the image and its closest neighbours, against the folder's most
       familiar images. It tells more among many classes.
    3. How far the image lies from its class's centroid. An unknown class forms a cluster, which
       draws a centroid to it, whereas a hard image of a known class is an outlier.
    4. The sources' mean support for the folder's labels, since little is new where all is well. It
       counts as far as the names are not trusted, and the rest count as far as they are.
    5. A constant.
    6. The best name's match, against the folder's best.
    7. The match of the image's own class, against the best image of that class.
    """
    labels, class_count = weighing.scores.argmax(dim=1), weighing.scores.shape[1]
    graph = replace(graph, weights=graph.weights**0.3)  # an unknown class is a wide region

    def closely(values: Tensor) -> Tensor:
        return graph.smooth(values[:, None], _NEAR_PULL)[:, 0]

    def widely(values: Tensor) -> Tensor:
        pull = _WIDE_PULL * max(weighing.visibility, 0.1)
        return graph.smooth(values[:, None], pull, _WIDE_STEPS)[:, 0]

    def of_own_class(by_class: Tensor) -> Tensor:
        return by_class.gather(1, labels[:, None])[:, 0]

    def in_folder(values: Tensor) -> Tensor:
        return values - values.quantile(_REFERENCE_QUANTILE)

    def in_class(values: Tensor) -> Tensor:
        peaks = torch.full((class_count,), -torch.inf).scatter_reduce_(0, labels, values, "amax")
        return values - peaks[labels]

    answers, power = _levelled_answers(weighing, teachers, graph)
    sureness = certainty(answers).pow(power).clamp(min=1e-4)
    around = widely(sureness).log()
    close = in_folder(closely(sureness).log()) * math.log(class_count)
    cosines = of_own_class(centroid_cosines(space, (3 * weighing.scores).softmax(dim=1)))
    off_centre = -3 * weighing.structure * in_class(cosines)
    support = in_folder((widely(of_own_class(answers)) + 0.01).log()).mean()

    trust, ones = 0.0, torch.ones_like(sureness)
    best = own = torch.zeros_like(sureness)
    for teacher, class_weights in zip(teachers, weighing.class_weights, strict=True):
        if teacher.matches is not None:
            trust = min(1.0, 3 * class_weights.mean().item())
            best = in_folder(closely(teacher.matches.amax(dim=1)))
            # A meaningless name fits no image. Where the sources are sure, that is the cause.
            meaningless = (2 - 2 * teacher.class_trust[labels]).clamp(max=1)
            best *= 1 - meaningless * in_folder(around).exp().clamp(max=1)
            own = in_class(of_own_class(teacher.matches))
    clues = [ones, in_class(around), close, off_centre, (1 - trust) * support * ones]
    return torch.stack([*clues, trust * ones, trust * best, trust * own], dim=1)


def _levelled_answers(
    weighing: Weighing, teachers: Sequence[Teacher], graph: Graph
) -> tuple[Tensor, float]:
    """The sources' answers (n, K) without their bias for some classes, and the power that their
    certainty is raised to."""
    answers, power = weighing.answers, 1.0
    sources = [teacher for teacher in teachers if teacher.kind == "source"]
    if sources and all(source.is_label_only for source in sources):
        # Bare labels are all equally sure, so their doubt shows in disagreement.
        power = _LABEL_POWER if len(sources) == len(teachers) else _LABEL_POWER_WITH_NAMES
        answers = graph.smooth(functional.normalize(answers**4, p=1), _NEAR_PULL, steps=2)
    if weighing.given_target is None:
        factors = level(answers, torch.ones(answers.shape[1]), 0.6 * weighing.structure)
    else:
        factors = level(answers, weighing.given_target, 1.0)
    return functional.normalize(answers * factors, p=1, eps=1e-30), power
