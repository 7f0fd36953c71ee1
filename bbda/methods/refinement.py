"""Better noisy labels for IterLNL, from the agreement of the answers with the features.

It is expectation-maximisation over two views of each image's class: what the black box said about
its neighbours, and how close it lies to each class's centroid. The class prior is re-estimated in
every iteration, so it follows the features' clusters in place of being assumed flat.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.evidence import Evidence, balance, effective_class_count, normalise
from bbda.methods.graph import Graph, Neighbourhoods
from bbda.models.heads import principal_features

_FEATURE_SIZE = 128
_CONFIDENCE = 0.55
_ITERATIONS = 14
_SPREAD = 0.9
_POSTERIOR_SPREAD = 0.5

_VOTE_WEIGHT = 1.0
_CENTROID_WEIGHT = 20.0
_SHRINKAGE = 0.6
_OWN_SHARE_LEFT_OUT = 0.5

_BALANCE_STRENGTHS = (0.85, 0.7, 0.5, 0.3, 0.0)
_AGREEMENT_TOLERANCE = 0.03
_FEW_IMAGES_A_CLASS = 5.0
A0, AF, PP, PB, TAU, PW, DF, RG, ANN, RAW = 0, 0.002, 0.2, 2.0, 1.0, 3, 0, -1, 0, 0


def refine(
    features: Tensor, evidence: Evidence, without: Collection[str] = (), start: Tensor | None = None
) -> Tensor:
    """Class probabilities (n, K) for every image, answered or not.

    Args:
        features: (n, D), of any scale.
        without: Parts to leave out: "prior", "graph", "centroids", "trust".
        start: (n, K) an earlier student's probabilities, to go on from.
    """
    features = principal_features(features, _FEATURE_SIZE)
    answers = evidence.tempered(_CONFIDENCE)
    class_count = effective_class_count(answers)
    graphs = Neighbourhoods(features, class_count)
    is_whole = len(answers) == len(features)
    among_answered = (
        graphs if is_whole else Neighbourhoods(features[evidence.answered], class_count)
    )
    tempered, answers = answers, debias(answers, among_answered.near, "prior" not in without)
    spread = 0 if "graph" in without and is_whole else _SPREAD

    if start is None:
        start = graphs.wide.smooth(evidence.in_place(answers), spread, steps=20)
    posterior = functional.one_hot(start.argmax(dim=1), answers.shape[1]).float()
    prior_weight = PP - PB * class_count / len(answers)
    cf = functional.normalize(graphs.near.smooth(features, DF, 3)) if DF else features
    for it in range(_ITERATIONS):
        prior = posterior.mean(dim=0) + 1e-6
        levelled = answers if "prior" in without else balance(answers, prior, steps=5)
        votes = normalise(graphs.wide.smooth(evidence.in_place(levelled), spread, steps=8))
        scores = votes.add_(1e-9).log_().mul_(_VOTE_WEIGHT)
        if "centroids" not in without:
            cosines, whitened = _centroid_cosines(cf, posterior)
            scores.add_(cosines, alpha=_CENTROID_WEIGHT * (1 - ANN * (1 - it / _ITERATIONS))).add_(
                prior.log(), alpha=prior_weight
            )
            if it == RG:
                graphs = Neighbourhoods(whitened, class_count)
        posterior = graphs.near.smooth(scores.softmax(dim=1), spread and _POSTERIOR_SPREAD, steps=4)

    if "trust" in without:
        return posterior
    # Features may not overrule a source that they confirm almost everywhere, nor any source when
    # classes have too few images to show their shape.
    labels = posterior.argmax(dim=1)[evidence.answered]
    confirmed, answers = max(
        (((a.argmax(dim=1) == labels).float().mean().item(), a) for a in (tempered, answers)),
        key=lambda p: p[0],
    )
    trust = (
        AF * (confirmed / (1.01 - confirmed)) ** PW
        + (_FEW_IMAGES_A_CLASS * class_count / len(features)) ** 2
    )
    scores = scores.log_softmax(dim=1) * RAW + (1 - RAW) * (posterior + 1e-6).log()
    return ((scores + (trust + A0) * evidence.in_place((answers + 1e-3).log())) * TAU).softmax(
        dim=1
    )


def debias(answers: Tensor, graph: Graph, may_balance: bool = True) -> Tensor:
    """Balance the classes as far as the features allow; also return the agreement reached.

    Under domain shift a source favours some classes, and balancing undoes that. Where classes are
    truly rare or absent, it tears neighbours apart, which shows as a loss of agreement.
    """
    strengths = _BALANCE_STRENGTHS if may_balance else (0.0,)
    agreements = [graph.agreement(balance(answers, strength=s).argmax(dim=1)) for s in strengths]
    # Among few answers the agreement is noisy, and a class is easily missed altogether.
    enough = max(agreements) - _AGREEMENT_TOLERANCE - 4 / len(answers)
    strength, agreement = next(
        pair for pair in zip(strengths, agreements, strict=True) if pair[1] >= enough
    )
    return balance(answers, strength=strength)


def _centroid_cosines(features: Tensor, posterior: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines (n, K) to the class centroids, after whitening the variation within classes.

    Also each image's typicality (n, 1) in 0..1: its best cosine, over the median image's.
    """
    sums = posterior.T @ features
    within = features.T @ features - (sums.T / (posterior.sum(dim=0) + 1e-6)) @ sums
    identity = torch.eye(len(within), device=within.device)
    within = (1 - _SHRINKAGE) * within + (_SHRINKAGE * within.diagonal().mean() + 1e-3) * identity
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(within), identity, upper=False)
    whitened = functional.normalize(features @ whitening.T)

    # An image's own part of a centroid is partly left out, or it would vouch for itself:
    # with s the sum and w the part, cos = (x·s - w) / sqrt(|s|² - 2w x·s + w²).
    sums = posterior.T @ whitened
    dots, own = whitened @ sums.T, _OWN_SHARE_LEFT_OUT * posterior
    lengths = torch.addcmul(sums.square().sum(dim=1), own, own - 2 * dots).clamp_(min=1e-6)
    cosines = dots.sub_(own).mul_(lengths.rsqrt_())
    return cosines, whitened
