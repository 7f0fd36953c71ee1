"""Who is right where the black box and the features disagree. No label is needed to tell."""

import torch
from torch import Tensor

from bbda.methods.evidence import Evidence, balance, log_of, normalise
from bbda.methods.graph import Graph

_EVEN_ODDS = 4.3
"""Confirmed answers for each refuted one, at which an image's own answer weighs as the rest do."""
_EVEN_CLARITY = 0.82
"""The source's clarity over the features', at which the same holds."""
_FEW_IMAGES_A_CLASS = 5.0
_LOCAL_REACH = 0.6
_MOST_BLUNT_ANSWERS = 0.1
_MOST_CLARITY = 10.0


def with_own_answers(
    posterior: Tensor,
    cosines: Tensor,
    evidence: Evidence,
    answers: Tensor,
    graph: Graph,
    class_count: float,
) -> Tensor:
    """The `posterior` (n, K), with each image's own answer weighed in.

    Features may not overrule a source that they confirm almost everywhere, nor one that separates
    the classes more clearly than they do, nor any when classes have too few images to show their
    shape.

    Args:
        cosines: (n, K) to the class centroids: the features' own opinion.
        answers: (answered rows, K), not balanced: a source that is only confirmed after balancing
            is not one that is already right.
    """
    labels = posterior.argmax(dim=1)[evidence.answered]
    confirmed = (answers.argmax(dim=1) == labels).float().mean().item()
    odds, by_clarity = confirmed / (1.01 - confirmed), 0.0
    if _shows_margins(answers):
        # A source that favours one class has wide margins for it, which balancing takes away.
        balanced = balance(answers, posterior.mean(dim=0) + 1e-6, steps=5)
        ratio = min(_clarity(log_of(answers)), _clarity(log_of(balanced)))
        ratio /= _clarity(cosines[evidence.answered])
        odds, by_clarity = odds * ratio, (ratio / _EVEN_CLARITY) ** 10
    scarcity = (_FEW_IMAGES_A_CLASS * class_count / len(posterior)) ** 2

    # A good source's stray errors are still put right by the closest images.
    own = evidence.in_place(answers)
    local = normalise(graph.smooth(own, min(_LOCAL_REACH, 6 * (1 - confirmed)), steps=2))
    logits = (odds / _EVEN_ODDS) ** 5 * (local + 1e-3).log_()
    logits.add_((own + 1e-3).log_(), alpha=by_clarity + scarcity)
    return logits.mul_(evidence.answered[:, None]).add_((posterior + 1e-6).log_()).softmax(dim=1)


def _clarity(scores: Tensor) -> float:
    """The mean margin between the two best `scores` (n, K), in standard deviations.

    Errors lie near the boundaries, so a classifier errs rarely if its margins keep away from zero.
    The scale of the scores plays no part, so that logits and cosines can be compared.
    """
    first, second = scores.topk(2, dim=1).values.unbind(dim=1)
    spread, mean = torch.std_mean(first - second, correction=0)
    return (mean / (spread + 1e-9)).clamp(1 / _MOST_CLARITY, _MOST_CLARITY).item()


def _shows_margins(answers: Tensor) -> bool:
    """Bare labels, a lone top score, and rounded or stock scores would all look perfectly clear."""
    best = log_of(answers).topk(min(3, answers.shape[1]), dim=1).values
    gaps = (best[:, :-1] - best[:, 1:]).round(decimals=3)
    alike = gaps[:, 0].unique(return_counts=True)[1].max()
    without_runner_up = (gaps[:, 1:] == 0).sum()
    return bool(max(alike, without_runner_up) <= _MOST_BLUNT_ANSWERS * len(answers))
