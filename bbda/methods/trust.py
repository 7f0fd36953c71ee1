"""Who is right where the black box and the features disagree. No label is needed to tell."""

import torch
from torch import Tensor

from bbda.methods.evidence import Evidence, balance, effective_class_count, log_of, normalise
from bbda.methods.graph import Graph

_EVEN_ODDS = 4.3
"""Confirmed answers for each refuted one, at which an image's own answer weighs as the rest do."""
_EVEN_CLARITY = 0.82
"""The source's clarity over the features', at which the same holds."""
_FEW_IMAGES_A_CLASS = 5.0
_LOCAL_REACH = 0.6
_LEAST_EXACT_SHARE, _LEAST_EXACT_COUNT = 0.4, 10
_MOST_BLUNT_SHARE = 0.1
_MOST_CLARITY = 10.0


def with_own_answers(
    posterior: Tensor, cosines: Tensor, evidence: Evidence, answers: Tensor, graph: Graph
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
    exact = _exact_margin_count(answers)
    if exact >= max(_LEAST_EXACT_SHARE * len(answers), _LEAST_EXACT_COUNT):
        # A source that favours one class has wide margins for it, which balancing takes away.
        balanced = balance(answers, posterior.mean(dim=0) + 1e-6, steps=5)
        ratio = min(_clarity(log_of(each), exact) for each in (answers, balanced))
        ratio /= _clarity(cosines[evidence.answered], exact)
        odds *= ratio
        # The fewer margins are read, the more alike any two classifiers look.
        by_clarity = (ratio / _EVEN_CLARITY) ** 10 * (exact / len(answers)) ** 6
    scarcity = (_FEW_IMAGES_A_CLASS * effective_class_count(answers) / len(posterior)) ** 2

    # A good source's stray errors are still put right by the closest images.
    own = evidence.in_place(answers)
    local = normalise(graph.smooth(own, min(_LOCAL_REACH, 6 * (1 - confirmed)), steps=2))
    logits = (odds / _EVEN_ODDS) ** 5 * (local + 1e-3).log_()
    logits.add_((own + 1e-3).log_(), alpha=by_clarity + scarcity)
    return logits.mul_(evidence.answered[:, None]).add_((posterior + 1e-6).log_()).softmax(dim=1)


def _clarity(scores: Tensor, count: int) -> float:
    """The mean margin between the two best `scores` (n, K), in standard deviations.

    Errors lie near the boundaries, so a classifier errs rarely if its margins keep away from zero.
    The scale of the scores plays no part, so that logits and cosines can be compared. Only the
    `count` narrowest margins are read: mean and deviation are those of their normal plot's line.
    """
    first, second = scores.topk(2, dim=1).values.unbind(dim=1)
    margins = (first - second).sort().values[:count]
    expected = torch.special.ndtri((torch.arange(count, device=scores.device) + 0.5) / len(scores))
    deviation = torch.stack([margins, expected]).cov()[0, 1] / expected.var()
    clarity = margins.mean() / (deviation.abs() + 1e-9) - expected.mean()
    return clarity.clamp(1 / _MOST_CLARITY, _MOST_CLARITY).item()


def _exact_margin_count(answers: Tensor) -> int:
    """How many of the narrowest margins the answers show.

    Rounding and saturation blunt the widest ones. Bare labels, a lone top score and stock scores
    blunt them all, and would look perfectly clear.
    """
    best = log_of(answers).topk(min(3, answers.shape[1]), dim=1).values
    gaps = (best[:, :-1] - best[:, 1:]).round(decimals=3)
    _, value, repeats = gaps[:, 0].unique(return_inverse=True, return_counts=True)
    is_blunt = (repeats[value] > 2 + 0.02 * len(answers)) | (gaps[:, 1:] == 0).any(dim=1)
    counts = torch.arange(1, len(answers) + 1, device=answers.device)
    is_exact = is_blunt[gaps[:, 0].argsort(stable=True)].cumsum(dim=0) <= _MOST_BLUNT_SHARE * counts
    return int((counts * is_exact).max())
