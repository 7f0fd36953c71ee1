"""Better noisy labels for IterLNL, from the agreement of the answers with the features.

It is expectation-maximisation over two views of each image's class: what the black box said about
its neighbours, and how close it lies to each class's centroid. The class prior is re-estimated in
every iteration, so it follows the features' clusters in place of being assumed flat.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.alignment import find_neighbours
from bbda.methods.evidence import Evidence, balance, effective_class_count, normalise
from bbda.methods.graph import Graph
from bbda.methods.trust import with_own_answers

_CONFIDENCE = 0.55
_ITERATIONS = 14
_SETTLED = 0.002
_VOTE_REACH = 0.9
_POSTERIOR_REACH = 0.5

_CENTROID_WEIGHT = 20.0
_SHRINKAGE = 0.6
_OWN_SHARE_LEFT_OUT = 0.5

_BALANCE_STRENGTHS = (0.85, 0.7, 0.5, 0.3, 0.0)
_AGREEMENT_TOLERANCE = 0.03

_LEAST_CONFIDENCE = 0.55


class Refiner:
    """The answers, set among the neighbours that one set of features gives."""

    def __init__(self, features: Tensor, evidence: Evidence, without: Collection[str] = ()) -> None:
        """
        Args:
            features: (n, D), of any scale.
            without: Parts to leave out: "prior", "graph", "centroids", "trust".
        """
        self._evidence, self._without = evidence, without
        self._tempered = self._answers = evidence.tempered(_CONFIDENCE)
        self._neighbours = find_neighbours(features, evidence, self._tempered)
        if "prior" not in without:
            self._answers = _debiased(self._tempered, self._neighbours.among_asked.near)

    def refine(self, start: Tensor | None = None) -> Tensor:
        """Calibrated class probabilities (n, K) for every image, answered or not.

        `start` (n, K) holds an earlier student's probabilities, to go on from.
        """
        posterior, votes = self._iterate(start)
        if "trust" not in self._without:
            cosines = _centroid_cosines(self._neighbours.plain, posterior)
            graph = self._neighbours.graphs.wide
            posterior = with_own_answers(posterior, cosines, self._evidence, self._tempered, graph)
        return _calibrated(posterior, votes)

    def _iterate(self, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """The posterior, and the neighbours' votes that went into it; both (n, K)."""
        evidence, without, answers = self._evidence, self._without, self._answers
        space, graphs = self._neighbours.space, self._neighbours.graphs
        has_graph = "graph" not in without or not evidence.is_whole  # else most would have no vote
        vote_reach, posterior_reach = (_VOTE_REACH, _POSTERIOR_REACH) if has_graph else (0, 0)
        # With few answers for each class, a class that looks small was more likely overlooked.
        prior_weight = 0.2 - 2 * effective_class_count(self._tempered) / len(answers)

        iterations = _ITERATIONS if start is None else _ITERATIONS // 3
        if start is None:
            start = graphs.wide.smooth(evidence.in_place(answers), vote_reach, steps=20)
        posterior = functional.one_hot(start.argmax(dim=1), answers.shape[1]).float()
        for _ in range(iterations):
            prior = posterior.mean(dim=0) + 1e-6
            levelled = answers if "prior" in without else balance(answers, prior, steps=5)
            votes = normalise(graphs.wide.smooth(evidence.in_place(levelled), vote_reach, steps=8))
            scores = (votes + 1e-9).log_()
            if "centroids" not in without:
                scores.add_(_centroid_cosines(space, posterior), alpha=_CENTROID_WEIGHT)
                scores.add_(prior.log(), alpha=prior_weight)
            # The floor keeps the arithmetic out of subnormal numbers, which are very slow.
            sharpened = scores.log_softmax(dim=1).clamp_(min=-30).exp_()
            previous, posterior = posterior, graphs.near.smooth(sharpened, posterior_reach, steps=4)
            if torch.dist(posterior, previous, p=1) < _SETTLED * len(posterior):
                break
        return posterior, votes


def _debiased(answers: Tensor, graph: Graph) -> Tensor:
    """The answers, balanced as far as the features allow.

    Under domain shift a source favours some classes, and balancing undoes that. Where classes are
    truly rare or absent, it tears neighbours apart, which shows as a loss of agreement.
    """
    agreements = {
        strength: graph.agreement(balance(answers, strength=strength).argmax(dim=1))
        for strength in _BALANCE_STRENGTHS
    }
    # Among few answers the agreement is noisy, and a class is easily missed altogether.
    enough = max(agreements.values()) - _AGREEMENT_TOLERANCE - 4 / len(answers)
    return balance(answers, strength=max(s for s, value in agreements.items() if value >= enough))


def _centroid_cosines(space: Tensor, posterior: Tensor) -> Tensor:
    """Cosines (n, K) to the class centroids, after whitening the variation within classes."""
    sums = posterior.T @ space
    within = space.T @ space - (sums.T / (posterior.sum(dim=0) + 1e-6)) @ sums
    identity = torch.eye(len(within), device=within.device)
    within = (1 - _SHRINKAGE) * within + (_SHRINKAGE * within.diagonal().mean() + 1e-3) * identity
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(within), identity, upper=False)
    whitened = functional.normalize(space @ whitening.T)

    # An image's own part of a centroid is partly left out, or it would vouch for itself:
    # with s the sum and w the part, cos = (x·s - w) / sqrt(|s|² - 2w x·s + w²).
    sums = posterior.T @ whitened
    dots, own = whitened @ sums.T, _OWN_SHARE_LEFT_OUT * posterior
    lengths = torch.addcmul(sums.square().sum(dim=1), own, own - 2 * dots).clamp_(min=1e-6)
    return dots.sub_(own).mul_(lengths.rsqrt_())


def _calibrated(posterior: Tensor, votes: Tensor) -> Tensor:
    """The same labels, with a confidence that also doubts clusters that the source doubts.

    The posterior is sure of every tight cluster. One that is labelled wrongly gets fewer votes
    for that label than the rest of its class does.
    """
    top, labels = posterior.max(dim=1, keepdim=True)
    support = votes.gather(1, labels)
    members = torch.bincount(labels[:, 0], minlength=votes.shape[1]).clamp(min=1)
    usual = torch.zeros_like(votes[0]).index_add_(0, labels[:, 0], support[:, 0]) / members
    confidence = torch.sigmoid(0.5 * top.logit(1e-4) + 4 * (support - usual[labels]))
    confidence = confidence.clamp(min=_LEAST_CONFIDENCE)
    others = normalise((posterior + 0.1 * votes + 1e-9).scatter_(1, labels, 0))
    return others.mul_(1 - confidence).scatter_(1, labels, confidence)
