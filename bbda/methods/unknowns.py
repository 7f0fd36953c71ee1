"""Better targets for UB²DA: which images are of unknown classes, decided cluster by cluster.

Only ratios of the source's certainty are used, so the decision holds for any calibration, any
number of classes, and when nothing is unknown.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.alignment import find_neighbours
from bbda.methods.evidence import Evidence, balance, effective_class_count, normalise
from bbda.methods.search import k_means
from bbda.models.heads import certainty

_CONFIDENCE = 0.5
_BALANCE_STRENGTH = 0.6
_REACH, _SHORT_REACH = 0.95, 0.6
_CLUSTERS_A_CLASS = (1.2, 1.4, 1.6, 1.8, 2, 2.4, 2.8, 3.2, 3.6)
_CLUSTER_WEIGHT = 0.9
_UNKNOWN_RATIO = 0.48
_SUREST_QUANTILE = 0.8
_STEEPNESS = 10.0
_SPARE_CLASSES = 5


def separate(
    features: Tensor, evidence: Evidence, without: Collection[str] = (), seed: int = 0
) -> Tensor:
    """Distillation targets (n, K): peaked for images of known classes, uniform for unknown ones.

    Args:
        features: (n, D), of any scale.
        without: Parts to leave out: "prior", "graph", "clusters", "threshold".
    """
    answers = evidence.tempered(_CONFIDENCE)
    space, graphs, *_ = find_neighbours(features, evidence, answers)
    answers = balance(answers, strength=0 if "prior" in without else _BALANCE_STRENGTH)
    class_count, graph = effective_class_count(answers), graphs.wide

    # Columns: the answer, its certainty, and 1 to measure how much of a mean was answered.
    columns = [answers, certainty(answers)[:, None], torch.ones_like(answers[:, :1])]
    pooled = own = evidence.in_place(torch.cat(columns, dim=1))
    if "graph" not in without:
        # Bare labels are judged by their disagreement, which a long reach would itself create.
        pooled = graph.smooth(pooled, _SHORT_REACH if evidence.label_only else _REACH, steps=20)
    if "clusters" not in without:
        tightened = functional.normalize(graph.smooth(space, 0.8, steps=10))
        pooled = pooled.lerp(_cluster_means(pooled, tightened, class_count, seed), _CLUSTER_WEIGHT)
    # With under six images a class, neighbours and clusters mix classes, so own answers count.
    own_weight = min(max(1.5 - len(space) / class_count / 4, 0), 1)
    pooled = pooled.lerp(own, own_weight * own[:, -1:])
    votes = normalise(pooled[:, :-2])
    if "threshold" in without:  # the paper's own rule then acts on the pooled answers
        return (votes + 1e-9).log().mul(2).softmax(dim=1)

    # An unknown class shows in answers that are unsure or, with bare labels, that disagree.
    sureness = pooled[:, -2] / pooled[:, -1].clamp(min=1e-9)
    familiarity = certainty(votes) if evidence.label_only else sureness
    # An unknown class that resembles a known one still falls short of that class's own images.
    labels = votes.argmax(dim=1)
    peaks = torch.zeros_like(votes[0]).scatter_reduce_(0, labels, familiarity, "amax")
    familiarity = familiarity * (familiarity / peaks[labels].clamp(min=1e-9)).sqrt()
    # The spread among the surest images says nothing about where the unknown ones end.
    familiarity = familiarity.clamp(1e-6, familiarity.quantile(_SUREST_QUANTILE).item() + 1e-6)
    known = torch.sigmoid(_STEEPNESS * (familiarity / _threshold(familiarity)).log())
    return _softened(votes, known)


def _cluster_means(values: Tensor, features: Tensor, class_count: float, seed: int) -> Tensor:
    """Each row's cluster mean of `values`, averaged over clusterings of several sizes, since the
    number of unknown classes is itself unknown."""
    total = torch.zeros_like(values)
    for draw, per_class in enumerate(_CLUSTERS_A_CLASS, start=seed * len(_CLUSTERS_A_CLASS)):
        count = min(round(per_class * (class_count + _SPARE_CLASSES)), math.ceil(len(values) / 2))
        _, cluster = k_means(features, count, draw)
        sums = values.new_zeros(count, values.shape[1]).index_add_(0, cluster, values)
        total += (sums / torch.bincount(cluster, minlength=count).clamp(min=1)[:, None])[cluster]
    return total / len(_CLUSTERS_A_CLASS)


def _threshold(familiarity: Tensor) -> float:
    """The highest cut, up to Otsu's, that leaves the images below it far less familiar on average
    than those above. Otsu's rule alone would split a target that has no unknown class in half."""
    ordered = familiarity.double().sort().values
    below = torch.arange(1, len(ordered), device=ordered.device)
    above = len(ordered) - below
    sums = ordered.cumsum(dim=0)[:-1]
    low, high = sums / below, (ordered.sum() - sums) / above
    otsu = (below * above * (high - low) ** 2).argmax()
    cuts = ((low <= _UNKNOWN_RATIO * high) & (below <= otsu + 1)).nonzero()
    if len(cuts) == 0:
        return _UNKNOWN_RATIO * ordered.mean().item()
    return ordered[int(cuts[-1]) : int(cuts[-1]) + 2].mean().item()


def _softened(votes: Tensor, wanted: Tensor) -> Tensor:
    """Sharpened `votes`, mixed with the uniform answer until they have the `wanted` certainty."""
    class_count = votes.shape[1]
    shares = torch.linspace(0, 1, 257, device=votes.device)[:, None]
    reached = certainty(
        shares * (torch.arange(class_count, device=votes.device) == 0) + (1 - shares) / class_count
    )
    share = shares[torch.searchsorted(reached, wanted).clamp(max=256)]
    sharpened = normalise((votes / votes.amax(dim=1, keepdim=True)) ** 12)
    return share * sharpened + (1 - share) / class_count
